"""Several environments as one batched stream of steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from reverie.core.codecs import ActionCodec, ObservationCodec, Observations
from reverie.errors import ReverieError

LOST_LIFE = "reverie/lost_life"
"""The key of a step's info that sets `Step.lost_life`."""


class Step(NamedTuple):
    """What each environment shows on arriving in a state.

    An episode of n actions is n + 1 steps: the first has `is_first` and no reward, and the last has the true final
    observation with `terminated` (a real ending) or `truncated` (a time limit).
    """

    observation: Observations
    reward: Any
    is_first: Any
    terminated: Any
    truncated: Any
    lost_life: Any = None
    """The agent is to treat this as an ending, although the episode goes on."""

    @property
    def is_terminal(self) -> Any:
        return self.terminated if self.lost_life is None else self.terminated | self.lost_life

    @property
    def is_last(self) -> Any:
        return self.terminated | self.truncated


class Episode(NamedTuple):
    total_reward: float
    length: int


def checked_step(env: gym.Env, action: Any) -> tuple[Any, float, bool, bool, Any]:
    """What `env.step` returns, with the reward as a finite number and the flags as booleans."""
    result = env.step(action)
    if len(result) != 5:
        raise ReverieError(
            f"The environment's step returned {len(result)} values. "
            "Return Gymnasium's five: observation, reward, terminated, truncated, info."
        )
    observation, reward, terminated, truncated, info = result
    number = np.asarray(reward, np.float32)
    if number.size != 1 or not math.isfinite(number.item()):
        raise ReverieError(f"The environment returned the reward {reward!r}. It must be one finite number.")
    return observation, float(np.asarray(reward).item()), bool(terminated), bool(truncated), info


def checked_reset(env: gym.Env, seed: int | None) -> Any:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ReverieError("The environment's reset did not return Gymnasium's pair. Return (observation, info).")
    return result[0]


class EnvStream:
    """Steps environments together. One that has ended is reset on the next call, and its action is ignored."""

    def __init__(self, envs: Sequence[gym.Env], image_size: int) -> None:
        self._envs = envs
        self.observations = ObservationCodec(envs[0].observation_space, image_size)
        self.actions = ActionCodec(envs[0].action_space)
        self._running: list[Episode | None] = [None] * len(envs)

    def __len__(self) -> int:
        return len(self._envs)

    def reset(self, seed: np.random.SeedSequence) -> Step:
        """Start every environment, each from its own seed."""
        seeds = seed.generate_state(len(self)) >> 1  # some environments need a signed 32-bit seed
        return self._batched([self._start(index, int(seed)) for index, seed in enumerate(seeds)])

    def step(self, actions: np.ndarray, limit: int) -> tuple[Step, list[Episode]]:
        """Play at most `limit` of the encoded `actions`, and reset the rest. Also returns the episodes that ended."""
        rows, ended = [], []
        for index, (env, action) in enumerate(zip(self._envs, self.actions.decode(actions), strict=True)):
            episode = self._running[index]
            if episode is None or limit == 0:
                rows.append(self._start(index, None))
                continue
            limit -= 1
            observation, reward, terminated, truncated, info = checked_step(env, action)
            lost_life = bool(info and info.get(LOST_LIFE))
            rows.append((observation, reward, False, terminated, truncated and not terminated, lost_life))
            episode = Episode(episode.total_reward + reward, episode.length + 1)
            self._running[index] = None if terminated or truncated else episode
            if terminated or truncated:
                ended.append(episode)
        return self._batched(rows), ended

    def _start(self, index: int, seed: int | None) -> tuple[Any, ...]:
        self._running[index] = Episode(0.0, 0)
        return checked_reset(self._envs[index], seed), 0.0, True, False, False, False

    def _batched(self, rows: list[tuple[Any, ...]]) -> Step:
        observations, rewards, *flags = zip(*rows, strict=True)
        return Step(self.observations.encode(observations), np.array(rewards, np.float32), *map(np.array, flags))
