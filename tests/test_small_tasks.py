"""Tasks with a known answer, which a tiny agent can learn."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from logs import QUICK_OFFLINE
from stored import logged
from tasks import Catch, Counter
from tiny import QUICK

import reverie

pytestmark = pytest.mark.slow
EAGER = QUICK | {"train_ratio": 32, "width": 32, "classes": 8, "actor_critic_width": 32, "learning_rate": 3e-3}


class Lock(gym.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([3, 2, 5])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(tuple(action) == (2, 0, 4)), False, False, {}


def test_the_one_rewarded_combination_is_found(tmp_path):
    run = reverie.train(Lock, time_limit=10, steps=3000, out=tmp_path, **EAGER)
    assert run.policy(0, greedy=True).tolist() == [2, 0, 4]


class Cliff(gym.Env):
    """Every step pays 1. Random steps from the left wall seldom reach the ending at the right."""

    observation_space, action_space = spaces.Discrete(11), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.x = 0
        return self.x, {}

    def step(self, action):
        self.x = max(0, self.x + 2 * int(action) - 1)
        return self.x, 1.0, self.x == 10, False, {}


def test_a_rare_ending_is_predicted_and_avoided(tmp_path):
    logs = reverie.collect(Cliff, time_limit=200, policy="random", steps=5000, quiet=True)
    assert 0.005 < logs.transitions().terminated.mean() < 0.015
    options = EAGER | {"batch_size": 16, "imagination_starts": 128, "imagination_horizon": 8, "discount": 0.95}
    run = reverie.train(Cliff, time_limit=200, data=logs, pretrain_updates=4000, steps=200, out=tmp_path, **options)
    model = reverie.load_world_model(run)
    falling, returning = (
        np.mean([model.predict([7, 8, 9], [action], context_actions=[1, 1], seed=seed)[2][0] for seed in range(20)])
        for action in (1, 0)
    )
    assert returning < 0.1 < 0.5 < falling
    assert reverie.evaluate(run, Cliff, episodes=10).mean == 200


def test_both_precisions_learn_a_video_alike(tmp_path):
    def losses(precision):
        options = EAGER | {"steps": 250, "image_size": 16, "eval_episodes": 0, "precision": precision}
        run = reverie.train(Catch, out=tmp_path / precision, **options)
        assert run.summary()["updates"] >= 200
        return [loss for _, loss in logged(run, "loss/pixels")]

    exact, rough = losses("float32"), losses("bfloat16")
    assert exact[-1] < exact[0]
    np.testing.assert_allclose(rough, exact, rtol=0.15)


def test_steps_frames_and_updates_are_counted_apart(tmp_path):
    """A batch of 4 x 8 at a ratio of 32 is one update for each step after the first 40."""
    options = QUICK | {"envs": 1, "train_ratio": 32, "action_repeat": 4, "eval_episodes": 0}
    summary = reverie.train(lambda: Counter(10**6), steps=1000, out=tmp_path, **options).summary()
    assert (summary["steps"], summary["frames"]) == (1000, 4000)
    assert summary["updates"] == pytest.approx(1000 - 40, abs=2)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_discrete_actions_of_either_shape_beside_a_constant_feature(shape, tmp_path):
    steps = reverie.collect("CartPole-v1", policy="random", steps=500, quiet=True).transitions()
    padded = {
        name: np.pad(getattr(steps, name), ((0, 0), (0, 1)), constant_values=3)
        for name in ("observations", "next_observations")
    }
    logs = padded | {"actions": steps.actions.reshape(shape), "rewards": steps.rewards, "terminated": steps.terminated}
    run = reverie.train_offline(logs, out=tmp_path, **QUICK_OFFLINE)
    losses = [value for row in run.metrics for name, value in row.items() if name.startswith("loss/")]
    assert losses
    assert np.isfinite(losses).all()
    assert run.policy(padded["observations"][0]) in (0, 1)
