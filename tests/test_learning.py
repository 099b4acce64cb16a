"""The default settings learn. These take minutes each: run them with `make test-learning`."""

import numpy as np
import pytest
from tasks import Catch

import reverie

pytestmark = pytest.mark.learning


def final_returns(env, seeds, folder, **options):
    """The mean return of each seed's final policy, over 20 episodes that its run never saw."""
    returns = []
    for seed in seeds:
        run = reverie.train(env, seed=seed, out=folder / str(seed), quiet=True, **options)
        returns.append(reverie.evaluate(run, env, episodes=20).mean)
        print(f"\n{run.env}, seed {seed}: {returns[-1]:.1f} after {run.summary()['seconds']:.0f} s")
    return np.array(returns)


def test_cartpole(tmp_path):
    assert (final_returns("CartPole-v1", range(5), tmp_path) >= 475).sum() >= 4


def test_pendulum(tmp_path):
    assert (final_returns("Pendulum-v1", range(5), tmp_path) >= -200).sum() >= 4


def test_cartpole_swingup(tmp_path):
    assert final_returns("dmc/cartpole_swingup", range(3), tmp_path, steps=50_000, action_repeat=2).mean() >= 530


def test_pixels(tmp_path):
    assert final_returns(Catch, [2], tmp_path, steps=12_000).mean() >= 0.9 * Catch.BALLS


@pytest.mark.parametrize(("env", "preset"), [("atari/pong", "atari100k"), ("dmc/cartpole_swingup", "dmc-vision")])
def test_the_loss_falls_on_benchmark_pixels(env, preset, tmp_path):
    options = {
        "size": "1m",
        "envs": 1,
        "batch_size": 4,
        "train_ratio": 64,
        "steps": 1200,
        "log_every": 200,
        "eval_episodes": 1,
    }
    run = reverie.train(env, preset=preset, out=tmp_path, quiet=True, **options)
    losses = [row["loss/pixels"] for row in run.metrics if "loss/pixels" in row]
    print(f"\n{env}: {run.summary()['updates']} updates, pixel loss {np.round(losses).tolist()}")
    assert run.summary()["updates"] >= 200
    assert losses[-1] < 0.9 * losses[0]
