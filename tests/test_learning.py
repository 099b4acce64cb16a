"""The default settings learn. These take minutes each: run them with `make test-learning`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from logs import SHARED, needs_shared
from tasks import Catch, Lottery

import reverie

pytestmark = pytest.mark.learning
GYMNAX_TASKS = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0")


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


def test_a_reward_that_random_actions_never_find(tmp_path):
    assert final_returns("MountainCar-v0", [0], tmp_path, steps=50_000).min() >= -130


def test_a_short_budget_is_not_spent_on_falling(tmp_path):
    assert final_returns("CartPole-v1", range(5), tmp_path, steps=10_000).mean() >= 350


def test_a_finished_model_has_about_the_real_rate_of_a_rare_reward(tmp_path):
    ratios, plays = [], np.random.default_rng(0).integers(2, size=(100, Lottery.LENGTH))
    for seed in range(3):
        run = reverie.train(Lottery, seed=seed, steps=20_000, eval_episodes=0, out=tmp_path / str(seed), quiet=True)
        model, start = reverie.load_world_model(run), np.zeros(1, np.float32)
        imagined = [model.predict([start], list(play), seed=n).rewards for n, play in enumerate(plays)]
        ratios.append(np.mean(imagined) / reverie.load_dataset(run).rewards.mean())
    print(f"\nImagined over real rewards: {np.round(ratios, 2)}")
    assert 2 / 3 < np.mean(ratios) < 3 / 2


def test_cartpole_swingup(tmp_path):
    assert final_returns("dmc/cartpole_swingup", range(3), tmp_path, steps=50_000, action_repeat=2).mean() >= 530


@pytest.mark.parametrize(("agent", "seeds", "steps"), [("dreamer", [2, 3, 4], 12_000), ("storm", [0, 2], 24_000)])
def test_pixels(agent, seeds, steps, tmp_path):
    assert final_returns(Catch, seeds, tmp_path, agent=agent, steps=steps).mean() >= 0.9 * Catch.BALLS


@pytest.mark.parametrize(("env", "goal"), [("CartPole-v1", 450), ("Pendulum-v1", -250)])
def test_storm(env, goal, tmp_path):
    assert final_returns(env, range(3), tmp_path, agent="storm").min() >= goal


def offline_return(data, env, folder, episodes=100, **options):
    run = reverie.train_offline(data, out=folder, quiet=True, **options)
    result = reverie.evaluate(run, env, episodes=episodes).mean
    print(f"\n{run.data['name']}, seed {run.options['seed']}: {result:.1f}, logged {run.data['mean_return']:.1f}")
    return result


@needs_shared
@pytest.mark.parametrize(
    ("name", "env", "options", "seeds", "goal", "enough"),
    [
        ("d3rlpy/pendulum_random_v1.1.0.h5", "Pendulum-v1", {"rows": 19_000}, 5, -180, 5),
        ("d3rlpy/cartpole_random_v1.1.0.h5", "CartPole-v1", {}, 5, 475, 4),
        ("dajax/Pendulum-v1_timesteps_10000_0.csv", "Pendulum-v1", {"action_bounds": (-2, 2)}, 1, -250, 1),
        ("dajax/CartPole-v1_timesteps_10000_0.csv", "CartPole-v1", {}, 1, 450, 1),
    ],
)
def test_real_logs(name, env, options, seeds, goal, enough, tmp_path):
    returns = [offline_return(SHARED / name, env, tmp_path / str(seed), seed=seed, **options) for seed in range(seeds)]
    assert np.sum(np.array(returns) >= goal) >= enough


@needs_shared
def test_the_soft_robot_gets_nearer_to_a_target_than_its_log(tmp_path):
    def nearness(observation, action, next_observation):
        return -jnp.linalg.norm(next_observation[:2] - jnp.array([0.04, 0.3555]))

    table = pd.read_csv(SHARED / "sorolex/Step_control_17_10_12_20.csv")
    run = reverie.train_offline(table[::10], reward_fn=nearness, horizon=50, out=tmp_path, quiet=True)
    print(f"\nHistory {run.options['history']}. {run.verdict}")
    assert run.options["history"] > 1 and run.verdict.conclusion == "better than the logs"


@pytest.mark.parametrize("env", [*(f"gymnax/{name}" for name in GYMNAX_TASKS), "brax/hopper"])
def test_the_papers_tasks_beat_their_logs(env, tmp_path):
    data = reverie.collect(env, quiet=True)
    assert offline_return(data, env, tmp_path, episodes=20 if "brax" in env else 100) > data.mean_return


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
