"""Judging policies from logs alone, and choosing among them."""

import json
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import QUICK_OFFLINE, SHARED, corridor, counting, needs_shared
from stored import arrays

import reverie
from reverie import ReverieError, Verdict
from reverie.api.judging import logs_for
from reverie.api.offline import rules_for
from reverie.cli import main
from reverie.data.config import DataConfig
from reverie.data.dataset import take
from reverie.offline.baseline import Baseline
from reverie.offline.examples import Encoded
from reverie.offline.history import chosen_history
from reverie.runs.verdicts import BETTER, NOT_BETTER, UNKNOWN

JUDGES = {"judges": 3, "model_width": 16, "model_depth": 2, "model_updates": 600, "model_batch_size": 64}
ACTIONS = gym.spaces.Box(-1, 1)


def leaky(reach, episodes=100, length=20):
    """x' = 0.8 x + a/4 from near 0, with random actions within `reach`. Each step pays x'."""
    rng = np.random.default_rng(0)
    actions, x = rng.uniform(-reach, reach, (episodes, length)), np.zeros((episodes, length + 1))
    x[:, 0] = rng.uniform(-0.1, 0.1, episodes)
    for step in range(length):
        x[:, step + 1] = 0.8 * x[:, step] + actions[:, step] / 4
    columns = {"observations": x[:, :-1], "actions": actions, "next_observations": x[:, 1:]}
    ends = np.arange(episodes * length) % length == length - 1
    return {name: x.reshape(-1, 1) for name, x in columns.items()} | {"rewards": x[:, 1:].ravel(), "truncations": ends}


def constant(action):
    return lambda _: np.float32([action])


@pytest.mark.slow
def test_three_policies_are_ranked_with_intervals_around_their_true_returns():
    logs, conclusions = leaky(1), []
    for action in (-0.3, 0.1, 0.4):
        verdict = reverie.evaluate(constant(action), data=logs, **JUDGES)
        truth = action / 4 * np.cumsum(0.8 ** np.arange(20)).sum()
        assert verdict.low < truth < verdict.high < verdict.low + 2
        assert verdict.logged_return == pytest.approx(logs["rewards"].sum() / 100, abs=1e-4)
        conclusions.append(verdict.conclusion)
    assert conclusions == [NOT_BETTER, BETTER, BETTER]


@pytest.mark.parametrize("space", [None, pytest.param(ACTIONS, marks=pytest.mark.slow)])
def test_actions_that_the_logs_never_show_are_unsupported(space):
    """Whether or not the bounds are known to be wider than the logged actions."""
    verdict = reverie.evaluate(constant(1), data=leaky(0.2), action_space=space, **JUDGES)
    assert (verdict.unsupported, verdict.conclusion) == (1, UNKNOWN)
    assert verdict.low < verdict.logged_return < verdict.high


@pytest.mark.slow
def test_a_discrete_action_that_was_never_logged_is_unsupported():
    logs = leaky(1)
    verdict = reverie.evaluate(lambda _: 2, data=logs | {"actions": (logs["actions"][:, 0] > 0) * 1}, **JUDGES)
    assert (verdict.unsupported, verdict.conclusion) == (1, UNKNOWN)


@pytest.mark.slow
def test_a_policy_is_judged_in_its_own_units_and_on_its_own_task(tmp_path):
    def reward(observation, action, next_observation):
        return next_observation[0]

    options = QUICK_OFFLINE | {"model_updates": 600, "steps": 20_000, "learning_rate": 0.01}
    policy = reverie.train_offline(leaky(0.2), reward_fn=reward, out=tmp_path, **options).policy
    with pytest.raises(ReverieError, match="Give it again with --reward-fn"):
        reverie.evaluate(policy, data=leaky(1))
    verdict = reverie.evaluate(policy, data=leaky(1), reward_fn=reward, greedy=True, **JUDGES)
    assert 2 < verdict.estimated_return < 0.2 / 4 * np.cumsum(0.8 ** np.arange(20)).sum() + 0.2


def test_a_policy_with_nested_actions_does_not_clip_the_logs():
    logs = leaky(1)
    logs["actions"] = {"push": logs["actions"], "gear": np.arange(2000) % 2}
    space = gym.spaces.Dict(push=gym.spaces.Box(-0.2, 0.2), gear=gym.spaces.Discrete(3))
    policy = SimpleNamespace(observation_space=gym.spaces.Box(-np.inf, np.inf), action_space=space)
    read = logs_for(policy, logs, DataConfig()).action_space
    assert read["gear"] == space["gear"] and read["push"].low < -0.99 and read["push"].high > 0.99


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return reverie.train_offline(corridor(), out=tmp_path_factory.mktemp("run"), **QUICK_OFFLINE)


def test_the_best_candidate_is_delivered(run):
    candidates = run.candidates
    assert [candidate["step"] for candidate in candidates] == [0, 0, *range(64, 641, 64)]
    best = max(reversed(candidates), key=lambda candidate: candidate["score"])
    np.testing.assert_equal(arrays(run.path / "policy.npz"), arrays(best["path"]))
    assert len({candidate["score"] for candidate in candidates}) > 6
    assert run.summary()["verdict"]["logged_return"] == pytest.approx(run.data["mean_return"])


def test_a_run_that_is_stopped_early_has_its_last_policy_judged(tmp_path):
    options = QUICK_OFFLINE | {"candidates": 1, "deliver": "last", "callbacks": [lambda row: row["step"] >= 128]}
    run = reverie.train_offline(corridor(), out=tmp_path, **options)
    assert [candidate["step"] for candidate in run.candidates] == [0, 0, 128]
    np.testing.assert_equal(arrays(run.path / "policy.npz"), arrays(run.candidates[-1]["path"]))
    assert run.verdict.low < run.verdict.estimated_return < run.verdict.high
    assert Verdict.latest([*run.metrics, {"step": 192}]) is None


def test_a_saved_policy_from_the_command_line(run, tmp_path, capsys):
    np.savez(path := tmp_path / "logs.npz", **corridor(seed=1))
    sizes = "--judges=2", "--model-width=16", "--model-depth=1", "--model-updates=60"
    assert main(["evaluate", str(run.path), "--data", str(path), "--horizon=10", *sizes, "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)["verdict"]
    assert verdict["horizon"] == 10 and verdict["low"] < verdict["estimated_return"] < verdict["high"]
    assert 8 < verdict["logged_return"] < 11


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": corridor(), "env": "CartPole-v1"}, "env is for a real environment"),
        ({"data": corridor(), "epochs": 2}, "no option epochs"),
        ({"data": corridor() | {"observations": np.ones((len(corridor()["rewards"]), 2))}}, "observation"),
        ({"env": "CartPole-v1", "horizon": 5}, "judge from logs with --data"),
    ],
)
def test_mistakes(run, arguments, message):
    with pytest.raises(ReverieError, match=message):
        reverie.evaluate(run, **arguments)


def test_the_conclusion_needs_support_and_a_margin():
    verdict = Verdict(12, 11, 13, 0.0, 10, 0.1, 100)
    changes = {}, {"logged_margin": 4}, {"unsupported": 0.9}, {"logged_return": 14}, {"logged_margin": None}
    conclusions = [replace(verdict, **change).conclusion for change in changes]
    assert conclusions == [BETTER, UNKNOWN, UNKNOWN, NOT_BETTER, UNKNOWN]


def baseline(lengths, terminal, horizon, **functions):
    """Step t of an episode pays t."""
    logs = counting(lengths, terminal) | {"rewards": np.concatenate([np.arange(1.0, n + 1) for n in lengths])}
    data = reverie.load_dataset(logs)
    return Baseline.of(data, rules_for(data.observation_space, data.action_space, functions), horizon)


def test_the_baseline_is_measured_on_the_task_that_is_judged():
    lengths, terminal = [4, 10, 10], [True, False, False]
    assert baseline(lengths, terminal, 20)[:2] == (10, (10 + 55 + 55) / 3)
    assert baseline(lengths, terminal, 6)[:2] == (6, (10 + 21 + 21) / 3)
    assert baseline(lengths, terminal, 10, termination_fn=lambda before, action, after: after[0] > -9)[:3] == (10, 1, 0)
    assert baseline([10], [False], 10)[1:3] == (55, None)
    long = baseline([2, 11], [True, False], 5)
    assert (long.mean, long.starts_anywhere) == (pytest.approx((3 + 15 + 40) / 3), True)


@pytest.mark.slow
def test_shuffled_steps_have_no_logged_return(tmp_path):
    logs = corridor()
    order = np.random.default_rng(0).permutation(len(logs["rewards"]))
    run = reverie.train_offline(take(logs, order), out=tmp_path, **QUICK_OFFLINE | {"horizon": 20, "steps": 64})
    assert (run.verdict.logged_return, run.verdict.conclusion) == (None, UNKNOWN)
    assert "NaN" not in json.dumps(run.summary()) and "logged return is not known" in str(run.verdict)


@given(st.lists(st.integers(2, 9), min_size=1, max_size=5), st.integers(2, 5))
def test_the_past_stops_at_the_start_of_an_episode(lengths, history):
    lengths = [25, *lengths]
    elapsed = np.concatenate([np.arange(length) for length in lengths])
    logs = {"observations": elapsed[:, None] ** 2.0, "next_observations": (elapsed[:, None] + 1.0) ** 2}
    logs |= {"actions": np.ones((len(elapsed), 1)), "rewards": elapsed, "truncations": np.roll(elapsed == 0, -1)}
    inputs = Encoded(reverie.load_dataset(logs, action_space=ACTIONS), history).examples(np.s_[:]).inputs
    for back in range(1, history):
        known = elapsed >= back
        np.testing.assert_array_equal(inputs[:, 2 * back :][:, :2].T, [known * (2 * (elapsed - back) + 1), known])


def spring(seen):
    """A damped mass on a spring, under random forces. `seen` picks from its position and velocity."""
    rng, states = np.random.default_rng(0), [np.zeros(2)]
    for force in (forces := rng.uniform(-1, 1, 3000))[:-1]:
        x, v = states[-1]
        states.append(np.array([x + v / 4, 0.9 * v + (force - x) / 4]))
    return {"observations": np.array(states)[:, seen], "actions": forces, "rewards": forces}


def test_history_is_chosen_only_where_the_state_is_hidden():
    assert chosen_history(reverie.load_dataset(spring([0, 1])), 0) == 1
    assert chosen_history(reverie.load_dataset(spring([0])), 0) == 2


def test_models_with_a_history_predict_from_positions_alone(tmp_path):
    options = QUICK_OFFLINE | {"model_updates": 600, "steps": 64, "horizon": 20, "noise": "none"}
    run, logs = reverie.train_offline(spring([0]), out=tmp_path, **options), spring([0])
    seen, forces = logs["observations"][100:108], logs["actions"][100:107, None]
    predicted = reverie.load_world_model(run).predict(seen[:2], forces[1:], context_actions=forces[:1])
    assert np.abs(predicted.observations - seen[2:]).max() < 0.1 * np.ptp(seen)


@needs_shared
def test_the_soft_robot_needs_a_history():
    assert chosen_history(reverie.load_dataset(SHARED / "sorolex/Step_control_17_10_12_20.csv"), 0) > 1
