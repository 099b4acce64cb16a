"""Looking into a run's folder."""

import jax
import numpy as np

import reverie


def arrays(path, prefix=""):
    with np.load(path) as archive:
        return {name: archive[name] for name in archive if name.startswith(prefix) and name != "header"}


def logged(run, name):
    return [(row["step"], row[name]) for row in run.metrics if name in row]


def decisions(folder):
    return reverie.load_dataset(folder).num_steps


def behaviour(folder, observations, actions):
    """What a run's policy does and what its model predicts, but for images."""
    policy = reverie.load_policy(folder / "policy.npz")
    seen, played = policy.observation_space.from_jsonable(observations), policy.action_space.from_jsonable(actions)
    done = [policy(observation, greedy=True) for observation in seen]
    future = reverie.load_world_model(folder).predict(seen[:2], played[1:], context_actions=played[:1])
    # Long arrays are images, whose rounding to bytes differs between processors.
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves((done, future)) if np.size(x) < 100], dtype=float)


def assert_same_run(ours, theirs):
    """In its weights, replay and counters, and in every metric that is not a time."""

    def timeless(run):
        return [
            {name: x for name, x in row.items() if "second" not in name and "time/" not in name} for row in run.metrics
        ]

    np.testing.assert_equal(arrays(ours.path / "checkpoint.npz"), arrays(theirs.path / "checkpoint.npz"))
    np.testing.assert_equal(arrays(ours.path / "policy.npz"), arrays(theirs.path / "policy.npz"))
    assert timeless(ours) == timeless(theirs)
    if ours.env:
        np.testing.assert_equal(*(reverie.load_dataset(run).transitions() for run in (ours, theirs)))
