"""All that the loop knows about an agent: how it acts, what it replays and how it is updated."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from reverie.core.distributions import action_distribution
from reverie.core.layers import Activations
from reverie.core.layouts import ActionLayout
from reverie.online.optimism import Lean
from reverie.online.replay import Notes, Places, Replay
from reverie.policies.policy import Controller

type Scalar = Float[Array, ""]
type Metrics = dict[str, Scalar]


class ReplayPlan(NamedTuple):
    length: int
    """The steps of the longest sequence that is sampled."""
    prefill: int
    """Training begins when replay holds this many sequences."""
    online_queue: bool
    """Whether fresh sequences are replayed before random ones."""
    random_start: bool
    """Whether actions are uniformly random until training begins."""


class RecordingController(Controller, Protocol):
    def memory(self, latent: Any) -> dict[str, Array]:
        """What replay keeps of the recurrent state, batch first. May be empty."""


class Algorithm[State](Protocol):
    """Its state is a named tuple of everything that training changes. The field `workspace` is never saved."""

    @property
    def plan(self) -> ReplayPlan: ...

    def initial_state(self, agent: Any) -> State: ...

    def controller(self, state: State) -> RecordingController: ...

    def sample(self, replay: Replay, rng: np.random.Generator) -> tuple[Any, Places]:
        """A batch, and the places that its notes are about."""

    def update(
        self, state: State, batch: Any, lean: Lean, progress: Scalar, key: PRNGKeyArray
    ) -> tuple[State, Notes, Metrics]:
        """The next state, what replay is to keep, and metrics.

        `progress` is the share of the run's budget that has been spent.
        """


def random_actions(layout: ActionLayout, batch: int, allowed: Array | None, key: PRNGKeyArray) -> Activations:
    real_key, class_key = jax.random.split(key)
    parts = [jax.random.uniform(real_key, (layout.reals, batch), minval=-1, maxval=1)] if layout.reals else []
    if layout.classes:
        logits = jnp.zeros((sum(layout.classes), batch))
        parts.append(action_distribution(layout, None, logits, allowed).sample(class_key))
    return jnp.concatenate(parts)
