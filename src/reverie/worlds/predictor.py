"""All that is needed of a learned model to predict with it."""

from typing import Any, NamedTuple, Protocol

import jax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.core.distributions import PerExample
from reverie.core.layers import Activations
from reverie.core.layouts import Observations
from reverie.core.trees import Packed


class Forecast(NamedTuple):
    observations: Observations
    reward: PerExample
    ending: PerExample
    """The chance that the step terminates the episode."""


class Predictor(Protocol):
    """A pytree of weights."""

    def initial_state(self, batch: int) -> Any: ...

    def observe(
        self,
        state: Any,
        action: Activations,
        observations: Observations,
        is_first: Bool[Array, " batch"],
        key: PRNGKeyArray,
    ) -> Any: ...

    def forecast(self, state: Any, action: Activations, key: PRNGKeyArray) -> tuple[Any, Forecast]:
        """Sample the next state, and say what it shows."""


@jax.jit
def after_context(
    packed: Packed[Predictor],
    observations: Observations,
    actions: Float[Array, "time-1 batch features"],
    key: PRNGKeyArray,
) -> Any:
    """The state after `observations`, [time, batch, ...], and the actions that were taken between them."""
    predictor, (length, batch) = packed.unpack(), jax.tree.leaves(observations)[0].shape[:2]

    def observe(state: Any, row: tuple[Any, ...]) -> tuple[Any, None]:
        index, seen, action = row
        return predictor.observe(
            state, action.T, seen, jax.numpy.full(batch, index == 0), jax.random.fold_in(key, index)
        ), None

    rows = jax.numpy.arange(length), observations, jax.numpy.pad(actions, ((1, 0), (0, 0), (0, 0)))
    return jax.lax.scan(observe, predictor.initial_state(batch), rows)[0]


@jax.jit
def rolled_out(
    packed: Packed[Predictor], state: Any, actions: Float[Array, "time batch features"], key: PRNGKeyArray, done: int
) -> tuple[Any, Forecast]:
    """`done` steps have already been predicted with `key`, so a rollout is the same whole or step by step."""

    def forecast(state: Any, row: tuple[Array, Array]) -> tuple[Any, Forecast]:
        return packed.unpack().forecast(state, row[1].T, jax.random.fold_in(key, ~row[0].astype("uint32")))

    return jax.lax.scan(forecast, state, (done + jax.numpy.arange(len(actions)), actions))
