"""Functions that a user gives in place of what would be learned from the logs."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reverie.core.codecs import ActionCodec, Codecs, ObservationCodec
from reverie.core.layers import Activations
from reverie.core.spaces import described_spaces
from reverie.data.dataset import Dataset, blocks
from reverie.errors import ReverieError

StepRule = Callable[[Any, Any, Any], Any]
"""Takes one observation, action and next observation, in the environment's own units."""
NAMES = ("reward_fn", "termination_fn", "start_fn")


@dataclass(frozen=True, eq=False)
class Rules:
    """They are compiled with the models, so they must be written with `jax.numpy`."""

    observations: ObservationCodec
    actions: ActionCodec
    reward_fn: StepRule | None = None
    termination_fn: StepRule | None = None
    start_fn: Callable[[PRNGKeyArray], Any] | None = None

    @property
    def codecs(self) -> Codecs:
        return Codecs(self.observations, self.actions)

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        spaces = json.dumps(described_spaces(self.codecs))
        return spaces, self.reward_fn, self.termination_fn, self.start_fn

    def __eq__(self, other: object) -> bool:
        """Runs with equal rules share their compiled update."""
        return isinstance(other, Rules) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity[0])

    def apply(self, rule: StepRule, before: Activations, action: Activations, after: Activations) -> Array:
        decoded = self.observations.from_vectors
        results = jax.vmap(rule)(decoded(before.T), self.actions.from_vectors(action.T), decoded(after.T))
        return results.reshape(action.shape[1])

    def starts(self, batch: int, key: PRNGKeyArray) -> Activations:
        assert self.start_fn
        vectors = self.observations.to_vectors(jax.vmap(self.start_fn)(jax.random.split(key, batch)))
        return vectors.reshape(batch, self.observations.layout.vector_width).T

    def require_traceable(self) -> None:
        seen, played = (
            jnp.zeros((width, 2)) for width in (self.observations.layout.vector_width, self.actions.layout.width)
        )
        for name in NAMES:
            if (rule := getattr(self, name)) is None:
                continue
            try:
                if name == "start_fn":
                    jax.eval_shape(lambda: self.starts(2, jax.random.key(0)))
                else:
                    jax.eval_shape(lambda rule=rule: self.apply(rule, seen, played, seen))
            except Exception as error:
                usage = (
                    "(key) -> an observation"
                    if name == "start_fn"
                    else "(observation, action, next_observation) -> a scalar"
                )
                raise ReverieError(
                    f"{name} cannot be compiled ({type(error).__name__}: {str(error).partition(chr(10))[0]}). "
                    f"Write it as {usage}, with jax.numpy in place of NumPy and of if."
                ) from error

    def on_logs(self, rule: StepRule, data: Dataset) -> np.ndarray:
        """Its result for each step."""
        compiled, parts, encoded = jax.jit(partial(self.apply, rule)), [], self.observations.to_vectors
        for rows in map(data.transitions, blocks(data.num_steps)):
            step = encoded(rows.observations), self.actions.to_vectors(rows.actions), encoded(rows.next_observations)
            parts.append(compiled(*(part.T for part in step)))
        return np.concatenate(parts)

    def rewarded(self, data: Dataset) -> Dataset:
        """`data` with the rewards of `reward_fn`, if there is one."""
        if self.reward_fn is None:
            return data
        rewards = self.on_logs(self.reward_fn, data)
        if not (finite := np.isfinite(rewards)).all():
            raise ReverieError(
                f"reward_fn gives {rewards[finite.argmin()]} for step {finite.argmin()}. Make it finite."
            )
        return data.with_rewards(rewards)
