"""Real environments as simulators: compiled with PPO if they are written in JAX, and otherwise called from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, PRNGKeyArray

from reverie.core.codecs import ActionCodec, ObservationCodec
from reverie.core.layers import Activations
from reverie.envs.batch import Envs
from reverie.envs.copies import Arrivals, Start
from reverie.envs.pure import PureEnv, like
from reverie.errors import ReverieError
from reverie.ppo.simulator import Outcome


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class CompiledEnvs:
    env: PureEnv
    observations: ObservationCodec
    actions: ActionCodec
    time_limit: int | None
    """A limit besides the environment's own."""

    def reset(self, batch: int, key: PRNGKeyArray) -> tuple[Any, Activations]:
        states, observations = jax.vmap(self.env.reset)(jax.random.split(key, batch))
        return (like(states, states), jnp.zeros(batch, int)), self.observations.to_vectors(observations).T

    def step(self, state: Any, action: Activations, key: PRNGKeyArray) -> tuple[Any, Outcome, Activations]:
        before, elapsed = state
        keys = jax.random.split(key, len(elapsed) + 1)
        states, seen, reward, terminated = jax.vmap(self.env.step)(
            before, self.actions.from_vectors(action.T), keys[1:]
        )
        state, observation = (like(before, states), elapsed + 1), self.observations.to_vectors(seen).T
        terminated = terminated.ravel().astype(bool)
        limit = min(self.env.time_limit, self.time_limit or self.env.time_limit)
        outcome = Outcome(observation, reward.ravel().astype(float), terminated, (state[1] >= limit) & ~terminated)

        def restarted() -> tuple[Any, Activations]:
            fresh, first = self.reset(len(elapsed), keys[0])
            chosen = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(outcome.is_last, new, old), fresh, state)
            return chosen, jnp.where(outcome.is_last, first, observation)

        state, following = jax.lax.cond(outcome.is_last.any(), restarted, lambda: (state, observation))
        return state, outcome, following

    def raise_failure(self) -> None:
        """Nothing in a compiled environment can raise."""


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class HostEnvs:
    """Gymnasium environments. They keep their own state, so a reset cuts the episodes in progress."""

    envs: Envs
    observations: ObservationCodec
    actions: ActionCodec
    _failures: list[Exception] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.envs.copies.independent:
            raise ReverieError(
                "PPO here resets each copy by itself. Pass the id or factory of one, not a vector environment."
            )

    def reset(self, batch: int, key: PRNGKeyArray) -> tuple[None, Activations]:
        seeds = jax.random.randint(key, (batch,), 0, 2**31 - 1)
        return None, self._call(self._reset, self._blank(batch), seeds)

    def step(self, state: None, action: Activations, key: PRNGKeyArray) -> tuple[None, Outcome, Activations]:
        blank, flags = self._blank(action.shape[1]), np.zeros(action.shape[1], bool)
        outcome, following = self._call(
            self._step, (Outcome._make([blank, blank[0], flags, flags, None]), blank), action
        )
        return None, outcome, following

    def raise_failure(self) -> None:
        """Compiled code cannot raise an environment's exception, so call this after it."""
        jax.effects_barrier()
        for failure in self._failures:
            raise failure

    def _blank(self, batch: int) -> np.ndarray:
        return np.zeros((self.observations.layout.vector_width, batch), np.float32)

    def _call(self, function: Callable[[np.ndarray], Any], blank: Any, argument: Array) -> Any:
        def guarded(argument: Array) -> Any:
            try:
                return blank if self._failures else function(np.asarray(argument))
            except Exception as error:
                self._failures.append(error)
                return blank

        return io_callback(guarded, blank, argument, ordered=True)

    def _vectors(self, arrivals: Arrivals) -> np.ndarray:
        observations = [arrival.observation for (arrival,) in arrivals.values()]
        return self.observations.layout.vectors(self.observations.encode(observations)).T

    def _reset(self, seeds: np.ndarray) -> np.ndarray:
        return self._vectors(self.envs.reset(dict(enumerate(map(Start, seeds.tolist())))))

    def _step(self, action: np.ndarray) -> tuple[Outcome, np.ndarray]:
        actions = self.actions.decode(action.T)
        arrivals = self.envs.step(actions, range(len(actions)))
        rewards, *flags = zip(*((a.reward, a.terminated, a.truncated) for (a,) in arrivals.values()), strict=True)
        outcome = Outcome._make([self._vectors(arrivals), np.array(rewards, np.float32), *np.array(flags), None])
        following = np.array(outcome.observation)
        if ended := np.flatnonzero(outcome.is_last).tolist():
            following[:, ended] = self._vectors(self.envs.step(actions, ended))
        return outcome, following
