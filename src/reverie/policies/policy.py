"""A controller between the codecs: what users load and call."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.core.codecs import ActionCodec, ObservationCodec, Observations
from reverie.core.options import Count, Seed, checked
from reverie.core.trees import Packed
from reverie.envs.config import EnvConfig
from reverie.errors import ReverieError


class PolicyState(NamedTuple):
    """The recurrent state and the latest action, batch last."""

    latent: Any
    action: Float[Array, "features batch"]


class Controller(Protocol):
    """A pytree of the weights that act."""

    def initial_state(self, batch: int) -> PolicyState: ...

    def act(
        self,
        state: PolicyState,
        observations: Observations,
        is_first: Bool[Array, " batch"],
        key: PRNGKeyArray,
        greedy: bool = False,
    ) -> PolicyState:
        """The state that holds the action for `observations`."""


@partial(jax.jit, static_argnames="greedy")
def _act(
    controller: Packed[Controller],
    state: PolicyState,
    observations: Observations,
    is_first: Array,
    key: PRNGKeyArray,
    count: int,
    greedy: bool,
) -> PolicyState:
    unpacked = controller.unpack()
    # A controller may keep its past across the episodes of training. A policy never does.
    state = jax.tree.map(partial(jax.numpy.where, is_first), unpacked.initial_state(len(is_first)), state)
    return unpacked.act(state, observations, is_first, jax.random.fold_in(key, count), greedy)


_key = lru_cache(maxsize=8)(jax.random.key)


class Policy:
    """A trained policy: raw observations in, members of the action space out. It needs no environment.

    It is recurrent, so call `reset` when an episode begins.
    """

    def __init__(
        self,
        controller: Controller,
        observations: ObservationCodec,
        actions: ActionCodec,
        env_config: EnvConfig,
        trained_in: Mapping[str, Any] | None,
    ) -> None:
        self.observation_space, self.action_space = observations.space, actions.space
        self.env_config = env_config
        """How the environment was presented in training. Hold each action for its `action_repeat` frames."""
        self.trained_in = trained_in
        """The name and keywords of that environment. None for a policy that was trained offline."""
        self._controller = jax.device_put(Packed.of(controller))
        self._observations, self._actions = observations, actions
        self.reset(seed=0)

    @property
    def controller(self) -> Any:
        return self._controller.unpack()

    @cached_property
    def _start(self) -> PolicyState:
        return self.initial_state(1)

    def with_controller(self, controller: Controller) -> "Policy":
        return Policy(controller, self._observations, self._actions, self.env_config, self.trained_in)

    def reset(self, seed: int | None = None) -> None:
        """Forget the episode so far. With a seed, also restart the random numbers."""
        self._state: PolicyState | None = None
        if seed is not None:
            self._seed, self._calls = checked("seed", seed, Seed), 0

    def __call__(self, observation: Any, *, greedy: bool = False) -> Any:
        (action,), self._state = self.step_lists(
            self._state or self._start, [observation], _key(self._seed), self._calls, greedy=greedy
        )
        self._calls += 1
        return action

    def initial_state(self, batch_size: int = 1) -> PolicyState:
        batch_size = checked("batch_size", batch_size, Count)
        return self.controller.initial_state(batch_size)

    def step(
        self, state: PolicyState, observations: Any, *, key: PRNGKeyArray, greedy: bool = False, is_first: Any = None
    ) -> tuple[Any, PolicyState]:
        """Act for a batch, with no state kept in the policy.

        `observations` is a list, or batched as by a Gymnasium vector environment, and the actions are batched that
        way too. Rows where `is_first` is true begin a new episode.
        """
        batch = state.action.shape[-1]
        if isinstance(observations, Mapping | tuple):
            observations = iterate(batch_space(self.observation_space, batch), observations)
        actions, state = self.step_lists(state, list(observations), key, 0, greedy=greedy, is_first=is_first)
        batched: Any = create_empty_array(self.action_space, batch)
        return concatenate(self.action_space, actions, batched), state

    def step_lists(
        self,
        state: PolicyState,
        observations: list[Any],
        key: PRNGKeyArray,
        count: int,
        *,
        greedy: bool,
        is_first: Any = None,
    ) -> tuple[list[Any], PolicyState]:
        """`step` on plain lists. Each `count` draws other random numbers from `key`, which saves splitting it."""
        batch = state.action.shape[-1]
        is_first = np.zeros(batch, bool) if is_first is None else np.asarray(is_first, bool)
        if len(observations) != batch or is_first.shape != (batch,):
            raise ReverieError(
                f"The state is for a batch of {batch}, but there are {len(observations)} observations and is_first "
                f"has shape {is_first.shape}. Call initial_state with the size of the batch."
            )
        state = _act(self._controller, state, self._observations.encode(observations), is_first, key, count, greedy)
        return self._actions.decode(np.asarray(state.action).T), state
