import json

import gymnasium as gym
import jax
import numpy as np
import pytest
from tasks import Counter

import reverie
from reverie import ReverieError
from reverie.cli import main
from reverie.core.codecs import ActionCodec, ObservationCodec
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvSource
from reverie.offline.collection import Snapshot, earliest_spans, spread
from reverie.ppo.real import CompiledEnvs

SMALL = {"envs": 16, "recurrent_size": 16, "width": 16, "minibatches": 2, "checkpoints": 4, "quiet": True}


def assert_is_cartpole(data):
    steps, env = data.transitions(), gym.make("CartPole-v1").unwrapped
    for row in range(0, data.num_steps, 3):
        env.reset()
        env.state = steps.observations[row]
        observation, _, terminated, *_ = env.step(int(steps.actions[row]))
        np.testing.assert_allclose(steps.next_observations[row], observation, atol=1e-5)
        assert terminated == steps.terminated[row]
    assert np.abs(data.episodes.starts).max() <= 0.05


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnax/CartPole-v1"])
def test_checkpoints_span_untrained_to_trained_and_open_in_minari(env, tmp_path, monkeypatch):
    pytest.importorskip("gymnax" if "/" in env else "gymnasium")
    options = {"steps": 2000, "train_steps": 20_000, "time_limit": 60, "learning_rate": 0.01}
    data = reverie.collect(env, out=tmp_path / "cart-v0", **SMALL, **options)
    assert_is_cartpole(data)
    checkpoints = data.behaviour["checkpoints"]
    assert (checkpoints[0]["train_steps"], checkpoints[-1]["train_steps"]) == (0, 20_480)
    assert checkpoints[0]["return"] < 35 < 50 < data.behaviour["return"]
    assert 2000 <= data.num_steps < 2000 + 4 * 60
    assert set(data.episode_lengths[~data.transitions(np.cumsum(data.episode_lengths) - 1).terminated]) == {60}

    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    theirs = minari.load_dataset("cart-v0")
    assert (theirs.total_steps, theirs.action_space) == (data.num_steps, data.action_space)
    assert [episode.rewards.sum() for episode in theirs] == data.episode_returns.tolist()
    assert theirs.observation_space.contains(theirs[0].observations[0])


def test_recording_a_given_policy(tmp_path, capsys):
    out = str(tmp_path / "random.h5")
    assert main(["collect", "CartPole-v1", "--policy", "random", "--steps", "300", "--out", out]) == 0
    assert_is_cartpole(reverie.load_dataset(out))
    capsys.readouterr()
    assert main(["inspect", out, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["mean_return"] == pytest.approx(found["steps"] / found["episodes"]) == found["behaviour"]["return"]
    assert reverie.collect(Counter(), policy=lambda _: 1, steps=5, quiet=True).pool.ravel().tolist() == [0, 1, 2, 3] * 2


def test_an_environments_exception_reaches_the_caller():
    class Breaking(Counter):
        def step(self, action):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        reverie.collect(Breaking, train_steps=0, **SMALL)


def test_an_occupied_out_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ReverieError, match="never overwritten"):
        reverie.collect(lambda: 1 / 0, out=tmp_path)


def test_recording_waits_for_long_episodes():
    is_last = np.array([[0, 1], [0, 1], [0, 1], [1, 1]], bool)
    assert earliest_spans(is_last[:3], steps=3, limit=99) is None
    assert earliest_spans(is_last, steps=6, limit=99) == [(0, 4, 0), (0, 1, 1), (1, 2, 1)]
    assert earliest_spans(is_last[:3], steps=3, limit=3) == [(0, 3, 0)]


def test_checkpoints_gather_where_the_return_rises():
    snapshots = [Snapshot(step, None, min(step, 10) if step else np.nan) for step in range(101)]
    assert [snapshot.steps for snapshot in spread(snapshots, 5)] == [0, 4, 7, 10, 100]
    assert [snapshot.steps for snapshot in spread([s._replace(recent_return=-200) for s in snapshots], 3)] == [
        0,
        50,
        100,
    ]


def test_gymnax_keeps_time_limits_apart_and_takes_parameters():
    pytest.importorskip("gymnax")
    with EnvSource("gymnax/Pendulum-v1", EnvConfig(), {"max_steps_in_episode": 3}).open(1) as (env,):
        first, _ = env.reset(seed=1)
        ends = [env.step(np.float32([2]))[2:4] for _ in range(3)]
        assert ends == [(False, False), (False, False), (False, True)]
        assert env.action_space == gym.spaces.Box(-2, 2) and env.observation_space.contains(first)
        assert (env.reset(seed=1)[0] == first).all() and (env.reset()[0] != first).all()
    with pytest.raises(ReverieError, match="Did you mean Acrobot-v1"):
        reverie.collect("gymnax/Acrobot")


def test_brax_restarts_each_episode_anew_and_keeps_the_final_observation():
    pytest.importorskip("brax")
    with EnvSource("brax/inverted_pendulum", EnvConfig()).open(1) as (env,):
        codecs = ObservationCodec(env.observation_space), ActionCodec(env.action_space)
        simulator = CompiledEnvs(env.unwrapped.pure, *codecs, None)

    @jax.jit
    def pushed(key):
        def step(state, key):
            state, outcome, following = simulator.step(state, np.ones((1, 1), np.float32), key)
            return state, (outcome.terminated[0], outcome.observation[1, 0], following[1, 0])

        return jax.lax.scan(step, simulator.reset(1, key)[0], jax.random.split(key, 20))[1]

    terminated, final_angle, first_angle = pushed(jax.random.key(0))
    assert terminated.sum() == len(set(first_angle[terminated].tolist())) >= 2
    assert np.abs(first_angle[terminated]).max() < 0.02 < 0.2 < np.abs(final_angle[terminated]).min()
