"""Environments written in JAX, as pure functions and as Gymnasium environments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray


@dataclass(frozen=True, eq=False)
class PureEnv:
    """One environment, which never resets by itself."""

    reset: Callable[[PRNGKeyArray], tuple[Any, Any]]
    """key → state, observation"""
    step: Callable[[Any, Any, PRNGKeyArray], tuple[Any, Any, Array, Array]]
    """state, action, key → state, observation, reward, terminated"""
    time_limit: int
    observation_space: gym.Space
    action_space: gym.Space

    @cached_property
    def compiled(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`reset` and `step` on the data of a key, with flat states, which cross into compiled code faster."""
        key = jax.random.wrap_key_data
        template = jax.eval_shape(self.reset, jax.random.key(0))[0]

        def flat(state: Any) -> list[Array]:
            return jax.tree.leaves(like(template, state))

        def reset(draw: Array) -> tuple[Any, ...]:
            state, observation = self.reset(key(draw))
            return flat(state), observation

        def step(leaves: list[Array], action: Any, draw: Array) -> tuple[Any, ...]:
            state, *outcome = self.step(jax.tree.unflatten(jax.tree.structure(template), leaves), action, key(draw))
            return flat(state), outcome

        return jax.jit(reset), jax.jit(step)


def like(template: Any, state: Any) -> Any:
    """`state` in the dtypes of `template`. Some environments change them between a reset and a step."""
    return jax.tree.map(lambda wanted, leaf: jax.numpy.asarray(leaf, wanted.dtype), template, state)


class PureGym(gym.Env):
    def __init__(self, pure: PureEnv) -> None:
        self.pure = pure
        self.observation_space, self.action_space = pure.observation_space, pure.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state, observation = self.pure.compiled[0](self._draw())
        self._steps = 0
        return jax.device_get(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._state, outcome = self.pure.compiled[1](self._state, action, self._draw())
        observation, reward, terminated = jax.tree.map(np.asarray, outcome)
        self._steps += 1
        return observation, reward.item(), bool(terminated), self._steps >= self.pure.time_limit, {}

    def _draw(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)
