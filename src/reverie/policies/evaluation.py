"""Scoring a policy in real environments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import gymnasium as gym
import jax
import numpy as np

from reverie.envs.stream import checked_reset, checked_step
from reverie.policies.policy import Policy

PARALLEL_EPISODES = 10
STEP_LIMIT = 108_000
"""Decisions after which an episode is cut, so that an environment with no time limit cannot run for ever."""


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray
    """The undiscounted return of each episode."""
    lengths: np.ndarray
    """The decisions in each episode."""
    unfinished: int
    """How many episodes were cut because the environment did not end them."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())


def play_episodes(
    policy: Policy,
    envs: Sequence[gym.Env],
    episodes: int,
    seed: int,
    greedy: bool = False,
    limit: int = STEP_LIMIT,
    abandon: Callable[[], bool] = lambda: False,
) -> Evaluation:
    """Episode i is reset with `seed` + i and played to its end, so short episodes are not favoured."""
    returns, lengths = np.zeros(episodes), np.zeros(episodes, int)
    key, calls, unfinished = jax.random.key(seed), 0, 0
    for first in range(0, episodes, len(envs)):
        running = list(range(min(len(envs), episodes - first)))
        observations = [checked_reset(envs[index], seed + first + index) for index in running]
        observations += observations[:1] * (len(envs) - len(running))  # one batch size, so one compilation
        state = policy.initial_state(len(envs))
        while running and not abandon():
            actions, state = policy.step_lists(state, observations, key, calls, greedy=greedy)
            calls += 1
            for index in list(running):
                observations[index], reward, terminated, truncated, _ = checked_step(envs[index], actions[index])
                returns[first + index] += reward
                lengths[first + index] += 1
                if terminated or truncated or lengths[first + index] >= limit:
                    running.remove(index)
                    unfinished += not (terminated or truncated)
    return Evaluation(returns, lengths, unfinished)
