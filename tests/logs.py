"""Small logs whose right reading is known."""

from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real logs in ../shared/data are absent")

TINY_OFFLINE = {
    **{"models": 3, "judges": 2, "model_width": 16, "model_depth": 1, "model_updates": 60, "model_batch_size": 32},
    **{"envs": 8, "rollout_length": 8, "epochs": 1, "minibatches": 2, "recurrent_size": 8, "width": 8},
}
QUICK_OFFLINE = TINY_OFFLINE | {"steps": 640, "quiet": True, "report": False}


def counting(lengths=(3, 5, 2), terminal=(True, False, True)):
    """Each observation is (episode, step), so a transition across a boundary shows. A reward equals its action."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    last, actions = step == np.array(lengths)[episode] - 1, np.linspace(-0.9, 0.9, len(step), dtype=np.float32)
    observations = np.stack([episode, step], 1).astype(np.float32) + 0.5
    return {
        "observations": observations,
        "actions": actions[:, None],
        "rewards": actions,
        "next_observations": observations + np.float32([0, 1]),
        "terminations": last & np.array(terminal)[episode],
        "truncations": last & ~np.array(terminal)[episode],
    }


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def assert_reads_as(data, truth, final_observations):
    """`data` holds the steps of `truth`, with or without the observation that ends each episode."""
    steps, last = data.transitions(), truth["terminations"] | truth["truncations"]
    np.testing.assert_allclose(steps.observations, truth["observations"])
    np.testing.assert_allclose(steps.actions, truth["actions"], atol=1e-6)
    np.testing.assert_allclose(steps.rewards, truth["rewards"], atol=1e-6)
    np.testing.assert_array_equal(steps.terminated, truth["terminations"])
    np.testing.assert_array_equal(steps.truncated, truth["truncations"])
    np.testing.assert_array_equal(steps.has_next, ~last | final_observations)
    np.testing.assert_allclose(steps.next_observations[steps.has_next], truth["next_observations"][steps.has_next])
    returns = [part.sum() for part in np.split(truth["rewards"], np.flatnonzero(last)[:-1] + 1)]
    np.testing.assert_allclose(data.episode_returns, returns, atol=1e-5)


def corridor(episodes=150, limit=20, seed=0):
    """x' = x + a/4 from near 0, with random actions in [-1, 1]. Each step pays 1 + x, and |x'| > 1 ends it."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(episodes):
        x = rng.uniform(-0.3, 0.3)
        for step in range(limit):
            action = rng.uniform(-1, 1)
            after = x + action / 4
            rows.append(([x], [action], 1 + x, [after], abs(after) > 1, step == limit - 1 and abs(after) <= 1))
            if abs(x := after) > 1:
                break
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
