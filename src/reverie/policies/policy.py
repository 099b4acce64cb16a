"""A controller between the codecs: what users load and call."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from gymnasium.vector.utils import batch_space, iterate
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.core.codecs import Codecs
from reverie.core.layouts import Observations
from reverie.core.options import Count, Seed, checked
from reverie.core.spaces import MASK, batched
from reverie.core.trees import Packed
from reverie.envs.batch import is_with_mask, with_mask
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


def acted(
    controller: Controller,
    state: PolicyState,
    observations: Observations,
    is_first: Array,
    key: PRNGKeyArray,
    count: int,
    greedy: Any,
) -> PolicyState:
    # A controller may keep its past across the episodes of training. A policy never does.
    state = jax.tree.map(partial(jax.numpy.where, is_first), controller.initial_state(len(is_first)), state)
    return controller.act(state, observations, is_first, jax.random.fold_in(key, count), greedy)


_act = jax.jit(lambda packed, *arguments: acted(packed.unpack(), *arguments), static_argnums=6)
_key = lru_cache(maxsize=8)(jax.random.PRNGKey)  # a plain array enters compiled code sooner than a typed key


class Policy:
    """A trained policy: raw observations in, members of the action space out. It needs no environment.

    It is recurrent, so call `reset` when an episode begins.
    """

    def __init__(
        self,
        controller: Controller,
        codecs: Codecs,
        env_config: EnvConfig,
        trained_in: Mapping[str, Any] | None,
        action_labels: Sequence[str] = (),
        trained_for: Mapping[str, Any] | None = None,
    ) -> None:
        self.codecs, self.observation_space, self.action_space = codecs, codecs.observations.space, codecs.actions.space
        self.action_labels = tuple(action_labels)
        """If the logs named their actions: the name of each, by its number."""
        self.env_config = env_config
        """How the environment was presented in training. Hold each action for its `action_repeat` frames."""
        self.trained_in = trained_in
        """The name and keywords of that environment. None for a policy that was trained offline."""
        self.trained_for = trained_for or {}
        """Of a policy from an ensemble: its `horizon`, and the names of the `functions` that defined its task."""
        self._controller = jax.device_put(Packed.of(controller))
        self.reset(seed=0)

    @property
    def controller(self) -> Any:
        return self._controller.unpack()

    @cached_property
    def _start(self) -> PolicyState:
        return self.initial_state(1)

    def with_controller(self, controller: Controller) -> Policy:
        return Policy(controller, self.codecs, self.env_config, self.trained_in, self.action_labels, self.trained_for)

    def reset(self, seed: int | None = None) -> None:
        """Forget the episode so far. With a seed, also restart the random numbers."""
        self._state: PolicyState | None = None
        if seed is not None:
            self._seed, self._calls = checked("seed", seed, Seed), 0

    def __call__(self, observation: Any, *, greedy: bool = False, action_mask: Any = None) -> Any:
        """`action_mask` is needed if the environment gave one beside its observations in training."""
        (observation,) = self._with_masks([observation], None if action_mask is None else [action_mask])
        (action,), self._state = self.step_lists(
            self._state or self._start, [observation], _key(self._seed), self._calls, greedy=greedy
        )
        self._calls += 1
        return action

    def initial_state(self, batch_size: int = 1) -> PolicyState:
        batch_size = checked("batch_size", batch_size, Count)
        return self.controller.initial_state(batch_size)

    def step(
        self,
        state: PolicyState,
        observations: Any,
        *,
        key: PRNGKeyArray,
        greedy: bool = False,
        is_first: Any = None,
        action_mask: Any = None,
    ) -> tuple[Any, PolicyState]:
        """Act for a batch, with no state kept in the policy.

        `observations` is a list, or batched as by a Gymnasium vector environment, and the actions are batched that
        way too. Rows where `is_first` is true begin a new episode.
        """
        batch = state.action.shape[-1]
        if isinstance(observations, Mapping | tuple):
            space: Any = self.observation_space
            space = space["observation"] if action_mask is not None and is_with_mask(space) else space
            observations = iterate(batch_space(space, batch), observations)
        observations = self._with_masks(list(observations), action_mask)
        actions, state = self.step_lists(state, observations, key, 0, greedy=greedy, is_first=is_first)
        return batched(self.action_space, actions), state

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
        state = _act(
            self._controller, state, self.codecs.observations.encode(observations), is_first, key, count, greedy
        )
        return self.codecs.actions.decode(np.asarray(state.action).T), state

    def _with_masks(self, observations: list[Any], masks: Any) -> list[Any]:
        if not is_with_mask(self.observation_space):
            if masks is not None:
                raise ReverieError(
                    "This policy was not trained with a mask beside its observations. Leave out action_mask."
                )
        elif masks is not None:
            return [with_mask(*pair) for pair in zip(observations, masks, strict=True)]
        elif not all(isinstance(observation, Mapping) and MASK in observation for observation in observations):
            raise ReverieError("This policy was trained with action masks. Pass action_mask=info['action_mask'].")
        return observations
