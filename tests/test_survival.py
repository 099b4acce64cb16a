"""Runs that are interrupted, killed, starved of disk or fed something bad."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stored import arrays, assert_same_run, decisions, logged
from tasks import Counter, Numbered
from tiny import QUICK, SILENT

import reverie
from reverie import ReverieError
from reverie.online.optimism import Lean
from reverie.online.trainer import Trainer
from reverie.runs.folder import RunFolder

OPTIONS = QUICK | {"steps": 201, "eval_every": 100, "learning_rate_decay": 0}


def cartpole_that(act, at_steps):
    """A factory whose environments call `act` on some steps, counted over them all."""
    steps = itertools.count(1)
    return lambda: gym.wrappers.TransformReward(
        gym.make("CartPole-v1"), lambda r: (next(steps) in at_steps and act()) or r
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return reverie.train("CartPole-v1", out=tmp_path_factory.mktemp("run"), **OPTIONS)


@pytest.fixture
def copy(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken.path, tmp_path / "copy"))


def test_signals_and_a_crash_save_the_run_which_resumes_bit_for_bit(unbroken, tmp_path):
    """SIGTERM falls in an evaluation, and comes twice as from Slurm. Replay moves to disk and back on the way."""
    with pytest.raises(KeyboardInterrupt, match=r"Stopped at step 6\d.*reverie resume"):
        reverie.train(cartpole_that(lambda: signal.raise_signal(signal.SIGINT), [61]), out=tmp_path, **OPTIONS)
    with pytest.raises(ReverieError, match="given as code"):
        reverie.resume(tmp_path)
    judge = cartpole_that(lambda: signal.raise_signal(signal.SIGTERM) or signal.raise_signal(signal.SIGTERM), [3])
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 10"):
        reverie.resume(tmp_path, env=cartpole_that(None, []), eval_env=judge, replay_memory=1e-9, **SILENT)
    with pytest.raises(ZeroDivisionError) as crash:
        reverie.resume(tmp_path, env=cartpole_that(lambda: 1 / 0, [110]), eval_env="CartPole-v1", **SILENT)
    assert "The run is saved" in crash.value.__notes__[-1]
    assert 110 < decisions(tmp_path) < 201
    assert_same_run(reverie.resume(tmp_path, env="CartPole-v1", replay_memory=None, **SILENT), unbroken)


def test_a_raised_budget_goes_on_as_if_it_had_been_the_first(tmp_path, tmp_path_factory, monkeypatch):
    """But for the schedules, which stretch with it."""
    monkeypatch.setattr("reverie.online.loop.beta_at", lambda config, progress: config.beta)
    unbroken = reverie.train("CartPole-v1", out=tmp_path_factory.mktemp("run"), **OPTIONS)
    reverie.train("CartPole-v1", out=tmp_path, **OPTIONS | {"steps": 77})
    reverie.resume(tmp_path, steps=201, **SILENT)
    np.testing.assert_equal(arrays(tmp_path / "checkpoint.npz"), arrays(unbroken.path / "checkpoint.npz"))


def test_an_environment_that_cannot_be_restored_stores_no_step_twice(tmp_path):
    options = OPTIONS | {"steps": 13, "eval_episodes": 0, "batch_size": 100}
    with pytest.warns(UserWarning, match="untrained"):
        reverie.train(Numbered, out=tmp_path, **options)
        for steps in (30, 31, 50):
            reverie.resume(tmp_path, env=Numbered, steps=steps, **SILENT)
    steps = reverie.load_dataset(tmp_path).transitions()
    assert len(set(steps.rewards)) == len(steps.rewards) == 50
    np.testing.assert_array_equal(steps.next_observations[:, 0], steps.rewards)


def test_an_episode_that_always_crashes_is_given_up(tmp_path):
    class Cursed(Counter):
        def reset(self, *, seed=None, options=None):
            self.is_cursed = seed is not None and seeds.setdefault("first", seed) == seed
            return super().reset(seed=seed)

        def step(self, action):
            assert not (self.is_cursed and self.count == 2)
            return super().step(action)

    seeds, options = {}, OPTIONS | {"steps": 9, "eval_episodes": 0, "envs": 1}
    with pytest.raises(AssertionError):
        reverie.train(Cursed, out=tmp_path, **options)
    with pytest.raises(AssertionError):
        reverie.resume(tmp_path, env=Cursed, **SILENT)
    with pytest.warns(UserWarning, match="untrained"):
        assert reverie.resume(tmp_path, env=Cursed, **SILENT).summary()["steps"] == 9


def test_a_full_disk_at_any_write_leaves_the_last_checkpoint_whole(unbroken, tmp_path, monkeypatch):
    """Each attempt gets further before a sync fails, which is where a full disk shows at the latest."""
    fsync, start = os.fsync, {"env": "CartPole-v1", "out": tmp_path, **OPTIONS, "checkpoint_seconds": 0}
    for allowed in (0, 2, 3, 5, 13, 14, 15, 16, 17, 18, 19, 20, 500):
        calls = itertools.count()

        def failing(file, allowed=allowed, calls=calls):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(file)

        with monkeypatch.context() as patch, pytest.raises(ReverieError, match="No space left"):
            patch.setattr(os, "fsync", failing)
            reverie.resume(tmp_path, **SILENT) if (tmp_path / "config.json").exists() else reverie.train(**start)
    assert decisions(tmp_path) > 60
    assert_same_run(reverie.resume(tmp_path, checkpoint_seconds=600, **SILENT), unbroken)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: shutil.rmtree(run / "replay"), "replay, is missing"),
        (lambda run: os.truncate(run / "replay/1-0", 500), "1-0 is damaged"),
        (lambda run: (run / "replay/0-0").open("r+b", buffering=0).write(b"\xff\xff"), "0-0 is damaged"),
        (lambda run: os.truncate(run / "checkpoint.npz", 5000), "damaged"),
        (lambda run: os.truncate(run / "metrics.jsonl", 50), "cut short"),
        (lambda run: (run / "checkpoint.npz").unlink(), "does not exist"),
        (lambda run: (run / "replay/9-0").symlink_to(run.parent), "link out of"),
        (lambda run: os.mkfifo(run / "replay/9-0"), "not a file"),
    ],
)
def test_a_damaged_run_is_refused(damage, message, copy):
    damage(copy)
    policy = (copy / "policy.npz").read_bytes()
    with pytest.raises(ReverieError, match=message):
        reverie.resume(copy, steps=400)
    assert (copy / "policy.npz").read_bytes() == policy


def test_two_writers_cannot_share_a_run(copy):
    with RunFolder(copy).writing(new=False), pytest.raises(ReverieError, match="Another process"):
        reverie.resume(copy, steps=400)


def test_updates_that_are_not_finite_never_reach_the_weights(copy, monkeypatch):
    """One is skipped. Ten in a row stop the run."""
    update, first, seen = Trainer.update, int(arrays(copy / "checkpoint.npz")["counters/updates"]), {}

    def poisoned(trainer, batch, places, lean, progress):
        count = trainer.counters.updates - first
        seen[count] = np.array(trainer.state.agent.actor.logits.kernel)
        return update(trainer, batch, places, Lean(beta=np.nan) if count == 2 or count > 5 else lean, progress)

    monkeypatch.setattr(Trainer, "update", poisoned)
    with pytest.raises(ReverieError, match=r"diverged near step .* 10 updates in a row"):
        reverie.resume(copy, steps=900, **SILENT)
    assert [np.array_equal(seen[count], seen[count + 1]) for count in range(1, 5)] == [False, True, False, False]
    stored = arrays(copy / "checkpoint.npz")
    np.testing.assert_array_equal(stored["state/agent/actor/logits/kernel"], seen[6])
    assert all(np.isfinite(array).all() for array in stored.values())


def test_a_failing_logger_loses_nothing_and_a_callback_can_stop_the_run(unbroken, tmp_path):
    rows = []

    def logger(row):
        rows.append(row)
        assert len(rows) != 3

    with pytest.warns(UserWarning, match="The logger logger failed"):
        run = reverie.train(
            "CartPole-v1", out=tmp_path, callbacks=[logger, lambda row: "eval/return" in row], **OPTIONS
        )
    assert rows == run.metrics
    assert run.summary()["steps"] == logged(unbroken, "eval/return")[0][0]
    assert_same_run(reverie.resume(run, **SILENT), unbroken)


def test_nothing_but_acting_happens_within_an_episode_that_cannot_pause(tmp_path, monkeypatch):
    def noting(function):
        return lambda *arguments: counts.append(robot.count) or function(*arguments)

    robot, counts = Counter(10), []
    monkeypatch.setattr(Trainer, "update", noting(Trainer.update))
    monkeypatch.setattr(Trainer, "snapshot", noting(Trainer.snapshot))
    options = QUICK | {"envs": 1, "steps": 100, "checkpoint_seconds": 0, "eval_episodes": 0}
    run = reverie.train(robot, out=tmp_path, updates_between_episodes=True, **options)
    assert run.summary()["updates"] == 1 + (110 - 40) * 4 // 32
    assert set(counts) == {0, 10}
    assert robot.calls == 100


def test_a_stored_name_is_never_imported(copy):
    config = json.loads((copy / "config.json").read_text())
    config["env"]["name"] = "tasks:Counter"
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(ReverieError, match="never imports code"):
        reverie.resume(copy)
    with pytest.raises(ReverieError, match="never imports code"):
        reverie.train(config=copy, out=copy.parent / "again")
