"""Whole runs through the Python interface, at the smallest size."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from tasks import Counter, Nested
from tensorboardX.proto.event_pb2 import Event
from tiny import TINY

import reverie
from reverie import ReverieError
from reverie.online.trainer import Trainer
from reverie.runs.folder import RunFolder

QUICK = TINY | {"envs": 2, "train_ratio": 4, "eval_episodes": 2, "log_every": 50, "quiet": True}


def arrays(path, prefix=""):
    with np.load(path) as archive:
        return {name: archive[name] for name in archive if name.startswith(prefix) and name != "header"}


def logged(run, name):
    return [(row["step"], row[name]) for row in run.metrics if name in row]


def replayed(folder, name):
    return np.concatenate(list(arrays(folder / "checkpoint.npz", f"replay/{name}/").values()))


def decisions(folder):
    return (~replayed(folder, "step/is_first")).sum()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return reverie.train("CartPole-v1", out=tmp_path_factory.mktemp("run"), steps=301, eval_every=100, **QUICK)


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished.path, tmp_path / "copy"))


def test_the_run_folder(finished):
    names = {path.name for path in finished.path.iterdir() if not path.name.startswith(".")}
    assert names == {"config.json", "metrics.jsonl", "tensorboard", "checkpoint.npz", "policy.npz", "curve.png"}
    config = json.loads((finished.path / "config.json").read_text())
    assert (config["format"], config["versions"]["jax"]) == (1, jax.__version__)
    assert (finished.path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert decisions(finished.path) == finished.summary()["steps"] == 301
    assert [step // 100 for step, _ in logged(finished, "eval/return")] in ([1, 2, 3], [1, 2, 3, 3])
    for name in ("optimism/advantage_term", "optimism/entropy_term", "model/prior_kl", "time/update"):
        assert logged(finished, name)[-1][1] != 0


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
    options = finished.options | {"eval_episodes": 0, "quiet": True}
    same = reverie.train("CartPole-v1", out=tmp_path / "same", **options)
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
    resumed = reverie.resume(copy, steps=303, quiet=True)
    after = arrays(copy / "checkpoint.npz")
    assert decisions(copy) == resumed.options["steps"] == 303
    assert resumed.metrics[: len(finished.metrics)] == finished.metrics
    assert max(row["step"] for row in resumed.metrics) == 303
    kept, kernel = replayed(finished.path, "step/observation/reals"), "state/agent/actor/logits/kernel"
    np.testing.assert_array_equal(replayed(copy, "step/observation/reals")[: len(kept)], kept)
    assert 0 <= after["counters/updates"] - before["counters/updates"] <= 1
    np.testing.assert_allclose(after[kernel], before[kernel], atol=3 * resumed.options["learning_rate"])


def test_resume_keeps_the_keywords_of_a_factory_and_the_evaluation_environment(tmp_path):
    make, short = partial(gym.make, "CartPole-v1"), lambda: gym.make("CartPole-v1", max_episode_steps=2)
    run = reverie.train(make, env_kwargs={"max_episode_steps": 3}, eval_env=short, out=tmp_path, steps=60, **QUICK)
    policy = run.policy
    assert run.policy is policy
    with pytest.raises(ReverieError, match="--eval-env"):
        reverie.resume(run, env=make, steps=120)
    reverie.resume(run, env=make, eval_env=short, steps=120, quiet=True)
    assert run.policy is not policy
    assert {value for _, value in logged(run, "episode/return")} == {3}
    assert logged(run, "eval/return") == [(60, 2), (120, 2)]
    assert reverie.evaluate(run, make, env_kwargs={"sutton_barto_reward": True}, episodes=2).lengths.tolist() == [3, 3]


def test_an_interrupted_final_evaluation_is_made_up_for(tmp_path):
    judge = cartpole_that(lambda: signal.raise_signal(signal.SIGINT), at_step=3)
    with pytest.raises(KeyboardInterrupt):
        reverie.train("CartPole-v1", eval_env=judge, out=tmp_path, steps=60, **QUICK | {"eval_episodes": 1})
    assert reverie.load_run(tmp_path).summary()["eval_step"] is None
    assert reverie.resume(tmp_path, eval_env="CartPole-v1", quiet=True).summary()["eval_step"] == 60


def test_a_budget_too_small_to_train_and_episodes_that_never_end_are_reported(tmp_path, capsys):
    with pytest.warns(UserWarning, match="untrained"):
        reverie.train(partial(Counter, 10**9), out=tmp_path, steps=4, **QUICK | {"quiet": False})
    assert "2 evaluation episodes were cut after 5,000 steps" in capsys.readouterr().err


def test_resuming_a_complete_run_changes_nothing(finished, copy):
    assert reverie.resume(copy, quiet=True).metrics == finished.metrics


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


def test_a_checkpoint_that_lacks_its_replay_or_is_cut_short_is_refused(copy):
    path = copy / "checkpoint.npz"
    with np.load(path) as archive:
        kept = {name: archive[name] for name in archive if not name.startswith("replay/")}
    np.savez(path, **kept)
    with pytest.raises(ReverieError, match="incomplete"):
        reverie.resume(copy, steps=400)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ReverieError, match="damaged"):
        reverie.resume(copy, steps=400)


def test_loading_never_unpickles(tmp_path):
    np.savez(tmp_path / "policy.npz", header=np.array([{}], object))
    with pytest.raises(ReverieError, match="allow_pickle"):
        reverie.load_policy(tmp_path)


def test_a_stored_name_is_never_imported(copy):
    config = json.loads((copy / "config.json").read_text())
    config["env"]["name"] = "tasks:Counter"
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(ReverieError, match="never imports code"):
        reverie.resume(copy)


def test_two_writers_cannot_share_a_run(copy):
    with RunFolder(copy).writing(new=False), pytest.raises(ReverieError, match="Another process"):
        reverie.resume(copy, steps=400)


def cartpole_that(act, at_step):
    """A factory whose environments call `act` on their `at_step`-th step."""

    def make():
        steps = iter(range(1, 10**6))
        return gym.wrappers.TransformReward(
            gym.make("CartPole-v1"), lambda r: act() or r if next(steps) == at_step else r
        )

    return make


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_says_how_to_go_on(number, tmp_path):
    signals = iter([number])
    make = cartpole_that(lambda: [os.kill(os.getpid(), n) for n in signals] and None, at_step=60)
    with pytest.raises(KeyboardInterrupt, match="reverie resume"):
        reverie.train(make, out=tmp_path, steps=200, **QUICK)
    assert 100 <= decisions(tmp_path) <= 125
    with pytest.raises(ReverieError, match="given as code"):
        reverie.resume(tmp_path)
    reverie.resume(tmp_path, env=make, quiet=True)
    assert decisions(tmp_path) == 200


def test_a_crashing_environment_loses_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        reverie.train(cartpole_that(lambda: 1 / 0, at_step=60), out=tmp_path, steps=200, **QUICK)
    assert 100 <= decisions(tmp_path) <= 125


def test_diverged_weights_are_never_saved(tmp_path, monkeypatch):
    update = Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, *_: update(self, np.nan if self.counters.updates == 5 else 0, 0)
    )
    with pytest.raises(ReverieError, match="diverged at update 6"):
        reverie.train("CartPole-v1", out=tmp_path, steps=200, checkpoint_seconds=0, **QUICK)
    stored = arrays(tmp_path / "checkpoint.npz")
    assert stored["counters/updates"] == 5
    assert all(np.isfinite(array).all() for array in stored.values())


def test_a_schedule_given_as_code_is_used_and_must_be_given_again(tmp_path):
    run = reverie.train("CartPole-v1", out=tmp_path, steps=100, alpha_schedule=lambda steps: 0.25, **QUICK)
    assert logged(run, "optimism/alpha")[-1] == (100, 0.25)
    with pytest.raises(ReverieError, match="Give alpha_schedule"):
        reverie.resume(run, steps=150)


def test_nested_spaces_in_bfloat16_train_resume_and_act(tmp_path):
    env = Nested()
    options = QUICK | {"envs": 1, "image_size": 16, "precision": "bfloat16", "train_ratio": 32, "reach": "transition"}
    reverie.train(env, out=tmp_path, steps=100, **options)
    run = reverie.resume(tmp_path, env=env, steps=150, quiet=True)
    for name in ("loss/pixels", "loss/decoder/arm/q", "loss/decoder/switches/1"):
        assert logged(run, name)[-1][1] < logged(run, name)[0][1]
    assert [step for step, _ in logged(run, "eval/return")] == [100, 150]  # an instance is evaluated at the end only
    assert env.action_space.contains(run.policy(env.reset()[0]))
    batched = gym.vector.utils.batch_space(env.observation_space, 3).sample()
    actions, _ = run.policy.step(run.policy.initial_state(3), batched, key=jax.random.key(0))
    assert gym.vector.utils.batch_space(env.action_space, 3).contains(actions)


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
