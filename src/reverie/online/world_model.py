"""All that DreamerV3's learner, with its imagination and optimism, knows about a world model."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.core.distributions import PerExample
from reverie.core.layers import Activations
from reverie.core.layouts import ActionLayout, ObservationLayout, Observations
from reverie.online.config import Reach
from reverie.online.replay import Sequences


@dataclass(frozen=True)
class Task:
    """What a world model is built for."""

    observations: ObservationLayout
    actions: ActionLayout
    discount: float
    precision: str


class Outcome(NamedTuple):
    """The prediction for arriving in a state."""

    reward: PerExample
    discount: PerExample
    """The chance that the episode goes on, times the task's discount."""


class Fit[State](NamedTuple):
    loss: Float[Array, ""]
    states: State
    """The inferred state at each step of the batch, with step t of sequence b in column t * batch + b."""
    metrics: dict[str, Float[Array, ""]]


class WorldModel[State](Protocol):
    """A pytree of weights. A state is any pytree of arrays whose last axis is the batch."""

    def initial_state(self, batch: int) -> State:
        """The state before anything is observed. Observing from it, after a zero action, is like `is_first`."""

    def features(self, state: State) -> Activations:
        """What the actor and the critic see of `state`."""

    def observe(
        self,
        state: State,
        action: Activations,
        observations: Observations,
        is_first: Bool[Array, " batch"],
        key: PRNGKeyArray,
    ) -> State:
        """The state after `action` led to `observations`. Where `is_first`, the past is forgotten."""

    def memory(self, state: State) -> dict[str, Array]:
        """What replay keeps of `state`, batch first, so that `fit` can start mid-episode. May be empty."""

    def fit(self, batch: Sequences, key: PRNGKeyArray) -> Fit[State]:
        """The model's own loss on replayed sequences."""

    def imagine(self, state: State, action: Activations, key: PRNGKeyArray) -> State:
        """Sample the next state without an observation."""

    def outcome(self, state: State) -> Outcome:
        """Predict what arriving in `state` brings."""

    def transition(
        self, state: State, action: Activations, next_state: State, reach: Reach
    ) -> tuple[PerExample, PerExample]:
        """The log-probability of an imagined step, and the entropy of its distribution. Optimism acts on these.

        With the reach "head" they depend only on the weights that output that distribution, and with "transition"
        also on the sequence model's.
        """
