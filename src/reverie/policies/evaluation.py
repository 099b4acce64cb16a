"""Scoring a policy in real environments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from reverie.envs.batch import Envs
from reverie.envs.copies import Start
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
    envs: Envs,
    episodes: int,
    seed: int,
    greedy: bool = False,
    limit: int = STEP_LIMIT,
    abandon: Callable[[], bool] = lambda: False,
    watch: Callable[[Any], None] | None = None,
) -> Evaluation:
    """Episode i is reset with `seed` + i and played to its end, so short episodes are not favoured.

    `watch` is given each observation of the first episode.
    """
    returns, lengths = np.zeros(episodes), np.zeros(episodes, int)
    key, calls, unfinished = jax.random.key(seed), 0, 0
    for first in range(0, episodes, len(envs)):
        running = list(range(min(len(envs), episodes - first)))
        arrivals = envs.reset({lane: Start(seed + first + lane) for lane in running})
        observations = [arrivals[0][0].observation] * len(envs)  # one batch size, so one compilation
        state = policy.initial_state(len(envs))
        while True:
            for lane, found in arrivals.items():
                observations[lane] = found[-1].observation
            if watch and not first and 0 in running:
                watch(arrivals[0][0].observation)
            for lane in [lane for lane in running if arrivals[lane][0].start is None]:
                arrival = arrivals[lane][0]
                returns[first + lane] += arrival.reward
                lengths[first + lane] += 1
                if arrival.is_last or lengths[first + lane] >= limit:
                    running.remove(lane)
                    unfinished += not arrival.is_last
            if not running or abandon():
                break
            actions, state = policy.step_lists(state, observations, key, calls, greedy=greedy)
            arrivals, calls = envs.step(actions, running), calls + 1
    return Evaluation(returns, lengths, unfinished)
