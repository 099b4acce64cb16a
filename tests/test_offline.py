import json
import shutil
import signal

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from logs import QUICK_OFFLINE, TINY_OFFLINE, corridor, counting, without

import reverie
from reverie import ReverieError
from reverie.cli import main
from reverie.offline import hidden_states, presets
from reverie.offline.fitting import Fitter
from reverie.offline.trainer import ModelTraining

LOGS = corridor()


class Corridor(gym.Env):
    """What `corridor` logs."""

    observation_space, action_space = spaces.Box(-2, 2), spaces.Box(-1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-0.3, 0.3, 1), 0
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.x, self.steps = 1 + self.x[0], self.x + action / 4, self.steps + 1
        return self.x, reward, abs(self.x[0]) > 1, self.steps == 20, {}


def weights(run):
    with np.load(run.path / "policy.npz") as file:
        return {name: file[name] for name in file if name != "header"}


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "corridor.npz"
    np.savez(path, **LOGS)
    return path


@pytest.fixture(scope="module")
def run(log_file, tmp_path_factory):
    return reverie.train_offline(log_file, out=tmp_path_factory.mktemp("run"), **QUICK_OFFLINE)


def test_the_policy_goes_to_the_cliff_and_stays_there(tmp_path):
    sizes = {"model_updates": 1000, "model_learning_rate": 0.02, "envs": 64, "epochs": 3, "learning_rate": 0.01}
    run = reverie.train_offline(LOGS, out=tmp_path, **QUICK_OFFLINE | sizes | {"steps": 100_000})
    result = reverie.evaluate(run, Corridor, episodes=30)
    assert run.data["mean_return"] < 19 < 30 < result.mean
    assert run.summary()["imagined_return"] == pytest.approx(result.mean, rel=0.15)


def test_the_folder(run, tmp_path):
    names = {
        "config.json",
        "metrics.jsonl",
        "tensorboard",
        "checkpoint.npz",
        "policy.npz",
        "models.npz",
        "held-out.npz",
        "candidates",
    }
    assert {path.name for path in run.path.iterdir()} - {".lock"} == names
    assert (run.summary()["steps"], run.summary()["updates"], run.options["horizon"]) == (640, 10, 20)
    assert [model["judge"] for model in run.models if 0 < model["error"] < 2] == [False] * 3 + [True] * 2
    last = run.metrics[-1]
    for figure in ("share", "probability"):
        assert sum(last[f"models/{figure}/{index}"] for index in range(3)) == pytest.approx(1)
    assert last["models/score/0"] > 0
    policy = reverie.load_policy(shutil.copy(run.path / "policy.npz", tmp_path))
    assert policy.action_space.contains(policy([0.1]))
    with pytest.raises(ReverieError, match="Name one with --env"):
        reverie.evaluate(policy)


def test_the_real_environment_never_affects_the_policy(run, log_file, tmp_path):
    watched = reverie.train_offline(
        log_file, out=tmp_path, eval_env=Corridor, eval_episodes=2, eval_every=128, **QUICK_OFFLINE
    )
    assert len([row for row in watched.metrics if "eval/return" in row]) == 5
    np.testing.assert_equal(weights(watched), weights(run))


@pytest.mark.parametrize(("stage", "place"), [(Fitter, "model update 15"), (ModelTraining, "step 192")])
def test_an_interrupted_run_resumes_to_the_same_weights(stage, place, run, log_file, tmp_path, monkeypatch):
    calls, advance = iter(range(1, 1000)), stage.advance

    def interrupting(*arguments):
        advance(*arguments)
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(stage, "advance", interrupting)
    with pytest.raises(KeyboardInterrupt, match=f"Stopped at {place}.*reverie resume"):
        reverie.train_offline(log_file, out=tmp_path, **QUICK_OFFLINE)
    if stage is Fitter:
        with pytest.raises(ReverieError, match="not the data that the run began with"):
            reverie.resume(tmp_path, data=corridor(seed=1))
    resumed = reverie.resume(tmp_path, quiet=True, report=False)
    np.testing.assert_equal(weights(resumed), weights(run))
    assert [row["step"] for row in resumed.metrics] == [row["step"] for row in run.metrics]


def test_resuming_raises_the_budget_and_nothing_else(run, tmp_path, capsys):
    folder = str(shutil.copytree(run.path, tmp_path / "copy"))
    assert main(["resume", folder, "--method", "dr"]) == 2
    assert "method is plr-pvl in this run" in capsys.readouterr().err
    assert main(["resume", folder, "--steps", "700", "--json", "--no-report"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 704


def test_a_run_without_its_checkpoint_is_not_started_over(run, tmp_path):
    copy = reverie.load_run(shutil.copytree(run.path, tmp_path / "copy"))
    (copy.path / "checkpoint.npz").unlink()
    with pytest.raises(ReverieError, match=r"checkpoint\.npz does not exist"):
        reverie.resume(copy, quiet=True)
    np.testing.assert_equal(weights(copy), weights(run))


def nearness(observation, action, next_observation):
    return -jnp.abs(next_observation[0] - 0.5)


def test_a_table_without_rewards_from_the_command_line(tmp_path, capsys):
    table = {
        "x": LOGS["observations"][:, 0],
        "push": 3 * LOGS["actions"][:, 0],
        "done": LOGS["terminations"] | LOGS["truncations"],
    }
    pd.DataFrame(table).to_csv(tmp_path / "log.csv")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY_OFFLINE.items()]
    command = [
        "offline",
        str(tmp_path / "log.csv"),
        *flags,
        "--steps=128",
        "--method=single",
        f"--out={tmp_path / 'run'}",
    ]
    command += ["--columns", "actions=push", "--action-bounds", "-2", "2", "--transitions=500", "--json", "--no-report"]
    assert main(command) == 2
    assert "--reward-fn" in capsys.readouterr().err
    assert main([*command, "--reward-fn", "test_offline:nearness"]) == 0
    printed = capsys.readouterr()
    assert "Box(-2.0, 2.0" in printed.err and "20 steps (the logs' time limit)" in printed.err
    assert json.loads(printed.out)["logged_return"] < 0
    run = reverie.load_run(tmp_path / "run")
    assert (run.metrics[-1]["models/share/0"], run.data["steps"]) == (1, 500)
    assert reverie.evaluate(run, Corridor, episodes=2).mean > 0  # its wider actions are clipped
    with pytest.raises(ReverieError, match="Give it again with --reward-fn"):
        reverie.resume(run, steps=256)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (counting(), {}, "Only 10 steps"),
        (without(LOGS, "terminations", "truncations") | {"first": np.roll(LOGS["terminations"], 1)}, {}, "--endings"),
        (LOGS, {"eval_env": "CartPole-v1"}, "the agent is for"),
        (LOGS, {"transitions": 10**6}, "too many"),
        (LOGS, {"envs": 7}, "multiple of minibatches"),
        (LOGS, {"method": "pvl"}, "Choose from plr-pvl"),
        (LOGS, {"reward_fn": lambda *step: np.abs(step[0])}, "jax.numpy"),
        (LOGS, {"start_fn": lambda key: jnp.zeros(3)}, "start_fn cannot be compiled"),
    ],
)
def test_mistakes_are_refused_before_the_folder_is_made(data, options, message, tmp_path):
    with pytest.raises(ReverieError, match=message):
        reverie.train_offline(data, out=tmp_path / "run", **QUICK_OFFLINE | options)
    assert not (tmp_path / "run").exists()


def test_presets_hold_the_papers_table_and_departures_are_stated():
    hopper, car = (presets.resolve({"preset": name}) for name in ("hopper", "mountaincar"))
    assert (hopper.ppo.envs, hopper.ppo.minibatches, hopper.ppo.anneal, round(hopper.run.steps, -5)) == (
        512,
        32,
        False,
        5e8,
    )
    assert (car.ppo.epochs, car.ppo.entropy_weight, car.ppo.recurrent_size, car.simulation.logged_starts) == (
        64,
        0.003,
        256,
        0,
    )
    changed = presets.resolve({"preset": "hopper", "epochs": 2, "method": "dr", "rows": 9})
    assert presets.departures(changed) == {"epochs": {"used": 2, "preset": 4}}


def test_the_hidden_state_study_of_a_run(run, capsys):
    assert main(["probe", str(run.path), "--env", "test_offline:Corridor", "--rollouts", "3", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["sources"], found["chance"]) == (["real", "model 0", "model 1", "model 2"], 0.25)
    np.testing.assert_allclose(np.sum(found["confusion"], 1), 1)
    assert (run.path / "hidden-states.png").read_bytes()[:4] == b"\x89PNG"


@pytest.mark.parametrize(("separation", "low", "high"), [(8, 0.95, 1), (0, 0.1, 0.6)])
def test_the_classifier_gains_nothing_from_memorising_rollouts(separation, low, high):
    """Each rollout has its own offset, which a split by step would reveal. Sources differ along one axis."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(3, 30, 1, 6)) + 0.01 * rng.normal(size=(3, 30, 10, 6))
    states[..., 4] += separation * np.arange(3)[:, None, None]
    study = hidden_states.study(("a", "b", "c"), states, np.ones((3, 30, 10), bool), seed=0)
    assert low <= study.accuracy <= high
    if separation:
        assert abs(np.corrcoef(study.components[..., 0].ravel(), states[..., 4].ravel())[0, 1]) > 0.99
