"""Whole runs through the Python interface, at the smallest size."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from stored import arrays, decisions, logged
from tasks import Counter, Gate, Nested
from tensorboardX.proto.event_pb2 import Event
from tiny import QUICK, SILENT, TINY, TINY_STORM, task_for

import reverie
from reverie import ReverieError
from reverie.api.agents import build_agent
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.online.presets import resolve


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return reverie.train("CartPole-v1", out=tmp_path_factory.mktemp("run"), steps=301, eval_every=100, **QUICK)


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished.path, tmp_path / "copy"))


def test_the_run_folder(finished):
    names = {path.name for path in finished.path.iterdir() if not path.name.startswith(".")}
    assert names == {"config.json", "metrics.jsonl", "tensorboard", "checkpoint.npz", "policy.npz", "replay"}
    config = json.loads((finished.path / "config.json").read_text())
    assert (config["format"], config["versions"]["jax"]) == (1, jax.__version__)
    assert decisions(finished.path) == finished.summary()["steps"] == 301
    assert [step // 100 for step, _ in logged(finished, "eval/return")] in ([1, 2, 3], [1, 2, 3, 3])
    for name in (
        "optimism/bonus",
        "model/prior_kl",
        "time/update",
        "time/sample",
        "time/env",
    ):
        assert logged(finished, name)[-1][1] != 0


def test_exploration_is_over_when_the_run_ends(tmp_path):
    run = reverie.train("CartPole-v1", out=tmp_path, steps=200, **QUICK | {"log_every": 10})
    (_, first), *_, (_, last) = logged(run, "optimism/beta")
    assert first > 0 and last == 0


def test_tensorboard_holds_the_same_values(finished):
    (path,) = (finished.path / "tensorboard").iterdir()
    data, events = path.read_bytes(), []
    while data:  # records are a length, its checksum, the event and its checksum
        size = int.from_bytes(data[:8], "little")
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    values = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "episode/return"]
    assert values == logged(finished, "episode/return")


def test_updates_follow_the_train_ratio(finished):
    counters = {name: int(value) for name, value in arrays(finished.path / "checkpoint.npz", "counters/").items()}
    prefill = 4 * 8 + 8 * 2  # as many sequences as a batch has steps, and each stream's first window
    assert counters["counters/prefill_rows"] == prefill
    assert counters["counters/updates"] == 1 + (counters["counters/rows"] - prefill) * 4 // 32


def test_a_seed_repeats_its_run_whatever_is_evaluated(finished, tmp_path):
    options = finished.options | {"eval_episodes": 0, "quiet": True, "report": False}
    same = reverie.train(config=finished.path / "config.json", out=tmp_path / "same", eval_episodes=0, **SILENT)
    other = reverie.train("CartPole-v1", out=tmp_path / "other", **options | {"seed": 1})
    np.testing.assert_equal(arrays(same.path / "checkpoint.npz"), arrays(finished.path / "checkpoint.npz"))
    assert logged(other, "episode/return") != logged(finished, "episode/return")


def test_the_policy_file_stands_alone(finished, tmp_path):
    np.testing.assert_equal(
        arrays(finished.path / "policy.npz")["weights/actor/logits/kernel"],
        arrays(finished.path / "checkpoint.npz")["state/agent/actor/logits/kernel"],
    )
    script = "import sys, reverie; policy = reverie.load_policy(sys.argv[1]); print(policy([0, 0, 0, 0]).__class__)"
    alone = shutil.copy(finished.path / "policy.npz", tmp_path)
    assert subprocess.check_output([sys.executable, "-c", script, alone], text=True) == "<class 'int'>\n"


def test_the_policy_remembers_until_it_is_reset(finished):
    policy, key, observations = finished.policy, jax.random.key(0), np.full((3, 4), 0.1)
    _, once = policy.step(policy.initial_state(batch_size=3), observations, key=key)
    actions, twice = policy.step(once, observations, key=key, is_first=[True, False, False], greedy=True)
    assert actions.shape == (3,)
    assert (twice.latent.h == once.latent.h).all(0).tolist() == [True, False, False]

    def episode(seed):
        policy.reset(seed)
        return [policy(observations[0]) for _ in range(30)]

    assert episode(1) == episode(1) != episode(2)
    with pytest.raises(ReverieError, match="batch of 3"):
        policy.step(once, observations[:2], key=key)


def test_evaluation_is_seeded_and_plays_whole_episodes(finished):
    first, again, other = (reverie.evaluate(finished.policy, "CartPole-v1", episodes=13, seed=s) for s in (7, 7, 8))
    assert first.returns.tolist() == again.returns.tolist() != other.returns.tolist()
    assert first.returns.tolist() == first.lengths.tolist()
    assert len(first.returns) == 13
    assert first.returns.min() >= 8
    assert reverie.evaluate(finished, env_kwargs={"max_episode_steps": 5}, episodes=2).returns.tolist() == [5, 5]
    with pytest.raises(ReverieError, match="like the one it was trained in"):
        reverie.evaluate(finished, "Pendulum-v1")


def test_resuming_continues_from_the_checkpoint(finished, copy):
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 999, "episode/return": 1}\n{"step": 10')  # as if killed after the checkpoint
    before = arrays(copy / "checkpoint.npz")
    resumed = reverie.resume(copy, steps=303, **SILENT)
    after = arrays(copy / "checkpoint.npz")
    assert decisions(copy) == resumed.options["steps"] == 303
    assert resumed.metrics[: len(finished.metrics)] == finished.metrics
    assert max(row["step"] for row in resumed.metrics) == 303
    kernel = "state/agent/actor/logits/kernel"
    assert (copy / "replay/0-0").read_bytes().startswith((finished.path / "replay/0-0").read_bytes())
    assert 0 <= after["counters/updates"] - before["counters/updates"] <= 1
    np.testing.assert_allclose(after[kernel], before[kernel], atol=3 * resumed.options["learning_rate"])


def test_resume_keeps_the_keywords_of_a_factory_and_the_evaluation_environment(tmp_path):
    make, short = partial(gym.make, "CartPole-v1"), lambda: gym.make("CartPole-v1", max_episode_steps=2)
    run = reverie.train(make, env_kwargs={"max_episode_steps": 3}, eval_env=short, out=tmp_path, steps=60, **QUICK)
    policy = run.policy
    assert run.policy is policy
    with pytest.raises(ReverieError, match="--eval-env"):
        reverie.resume(run, env=make, steps=120)
    reverie.resume(run, env=make, eval_env=short, steps=120, **SILENT)
    assert run.policy is not policy
    assert {value for _, value in logged(run, "episode/return")} == {3}
    assert logged(run, "eval/return") == [(60, 2), (120, 2)]
    assert reverie.evaluate(run, make, env_kwargs={"sutton_barto_reward": True}, episodes=2).lengths.tolist() == [3, 3]


def test_a_budget_too_small_to_train_and_episodes_that_never_end_are_reported(tmp_path, capsys):
    with pytest.warns(UserWarning, match="untrained"):
        reverie.train(partial(Counter, 10**9), out=tmp_path, steps=4, **QUICK | {"quiet": False})
    assert "2 evaluation episodes were cut after 5,000 steps" in capsys.readouterr().err


def test_resuming_a_complete_run_changes_nothing(finished, copy):
    assert reverie.resume(copy, **SILENT).metrics == finished.metrics


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 9}, "width is 8"),
        ({"steps": 100}, "already taken 301"),
        ({"env": "CartPole-v0"}, "cannot change"),
        ({"env_kwargs": {"sutton_barto_reward": True}}, "cannot change"),
    ],
)
def test_resume_refuses_what_cannot_change(copy, options, message):
    with pytest.raises(ReverieError, match=message):
        reverie.resume(copy, **options)


def test_loading_never_unpickles(tmp_path):
    np.savez(tmp_path / "policy.npz", header=np.array([{}], object))
    with pytest.raises(ReverieError, match="allow_pickle"):
        reverie.load_policy(tmp_path)


def test_a_schedule_given_as_code_is_used_and_must_be_given_again(tmp_path):
    run = reverie.train("CartPole-v1", out=tmp_path, steps=100, alpha_schedule=lambda steps: 0.25, **QUICK)
    assert logged(run, "optimism/alpha")[-1] == (100, 0.25)
    with pytest.raises(ReverieError, match="Give alpha_schedule"):
        reverie.resume(run, steps=150)


def test_nested_spaces_in_bfloat16_train_resume_and_act(tmp_path):
    env = Nested()
    options = QUICK | {"envs": 1, "image_size": 16, "precision": "bfloat16", "train_ratio": 32}
    reverie.train(env, out=tmp_path, steps=100, optimism="both", reach="transition", **options)
    run = reverie.resume(tmp_path, env=env, steps=150, **SILENT)
    for name in ("loss/pixels", "loss/decoder/arm/q", "loss/decoder/switches/1"):
        assert logged(run, name)[-1][1] < logged(run, name)[0][1]
    assert [step for step, _ in logged(run, "eval/return")] == [100, 150]  # an instance is evaluated at the end only
    assert env.action_space.contains(run.policy(env.reset()[0]))
    batched = gym.vector.utils.batch_space(env.observation_space, 3).sample()
    actions, _ = run.policy.step(run.policy.initial_state(3), batched, key=jax.random.key(0))
    assert gym.vector.utils.batch_space(env.action_space, 3).contains(actions)


@pytest.mark.slow
def test_the_critic_looks_past_a_time_limit_but_not_past_an_ending(tmp_path):
    """Reward 1 and discount 0.9, with nothing to observe and 5 steps an episode: 10 if cut, under 4.1 if ended."""

    def value(terminal):
        def make():
            env = gym.wrappers.TransformReward(Counter(5, terminal), lambda _: 1.0)
            return gym.wrappers.TransformObservation(env, np.zeros_like, None)

        options = QUICK | {"train_ratio": 32, "discount": 0.9, "learning_rate": 1e-2, "eval_episodes": 0}
        run = reverie.train(make, out=tmp_path / str(terminal), steps=1500, **options)
        return logged(run, "imagined/return")[-1][1]

    assert value(terminal=False) == pytest.approx(10, abs=1.5)
    assert value(terminal=True) < 4.1


@pytest.mark.slow
def test_a_vector_environment_trains_as_it_is_and_masks_are_obeyed(tmp_path):
    vector = gym.vector.SyncVectorEnv([Gate] * 4, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    options = {name: value for name, value in QUICK.items() if name != "envs"} | {
        "train_ratio": 32,
        "width": 32,
        "classes": 8,
    }
    run = reverie.train(vector, out=tmp_path, steps=1201, learning_rate=1e-2, **options)
    assert decisions(tmp_path) == 1201
    assert logged(run, "loss/mask")[-1][1] < 0.25 * 2.5  # knowing only that one of five is barred gives 2.5
    policy, masks = run.policy, ~np.eye(5, dtype=bool)
    assert [policy(turn, action_mask=masks[turn], greedy=True) for turn in range(5)] == [4, 4, 4, 4, 3]
    only, _ = policy.step(policy.initial_state(5), range(5), action_mask=~masks, key=jax.random.key(0))
    assert only.tolist() == list(range(5))
    with pytest.raises(ReverieError, match="Pass action_mask"):
        policy(0)


@pytest.mark.parametrize("agent", ["dreamer", "storm"])
def test_imagination_obeys_the_predicted_mask(agent):
    config = resolve(TINY_STORM if agent == "storm" else TINY)
    layout = ObservationLayout(classes=(("action_mask", (2,) * 5),), mask=5)
    built = build_agent(config, task_for(config, layout, ActionLayout(classes=(3, 2))), np.random.default_rng(0))
    actor = built.controller().actor
    actor.masks.head.out.bias[:] = [2, -1, 1, -3, -2]
    features = np.ones((actor.masks.head.trunk.layers[0].linear.kernel.shape[1], 200), np.float32)
    assert jax.jit(lambda: actor(features).sample(jax.random.key(0)).any(1))().tolist() == [1, 0, 1, 0, 1]
