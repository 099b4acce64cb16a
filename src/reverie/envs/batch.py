"""Copies of an environment as an agent meets them: with their action masks, and its own bounds on actions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from reverie.core.spaces import MASK, Leaf, box_within, leaves, map_leaves
from reverie.envs.config import EnvConfig
from reverie.envs.copies import Arrival, Arrivals, Copies, Start
from reverie.errors import ReverieError


def with_mask(observation: Any, mask: Any) -> dict[str, Any]:
    """A mask that comes beside an observation becomes a part of it, as one row of bits."""

    def flat(part: Any) -> np.ndarray:
        part = [part[key] for key in sorted(part)] if isinstance(part, Mapping) else part
        return np.concatenate([flat(piece) for piece in part]) if isinstance(part, list | tuple) else np.ravel(part)

    return {"observation": observation} | ({} if mask is None else {MASK: flat(mask)})


def is_with_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and space.keys() == {"observation", MASK}


def narrowed(space: spaces.Space, bounds: Any) -> spaces.Space:
    def within(leaf: Leaf) -> spaces.Space:
        box: Any = leaf.space if leaf.classes else box_within(leaf, bounds)
        if not leaf.classes and ((box.low < leaf.space.low) | (box.high > leaf.space.high)).any():
            raise ReverieError(f"action_bounds cannot be {bounds}, which goes beyond {leaf.space}. Stay inside it.")
        return box

    if all(leaf.classes for leaf in leaves(space, "action")):
        raise ReverieError(f"The actions are {space}, which takes no bounds. Leave out action_bounds.")
    return map_leaves(space, within)


class Envs:
    def __init__(self, copies: Copies, config: EnvConfig) -> None:
        self.copies, self.action_space = copies, copies.action_space
        if config.action_bounds:
            self.action_space = narrowed(copies.action_space, config.action_bounds)
        self.converted: Callable[[Any], Any] = lambda action: action
        """Turns a member of `action_space` into one of the environment's own."""
        self._repeats, self._expects_no_mask = config.frames_per_step > 1, False
        self._choices = sum(sum(leaf.classes) for leaf in leaves(copies.action_space, "action"))
        self.has_own_mask = any(MASK in leaf.path for leaf in leaves(copies.observation_space, "observation"))
        self.masked: bool | None = None if config.action_masks and self._choices and not self.has_own_mask else False
        """Whether a mask from the info joins the observation. If it is open, the first reset settles it."""

    def __len__(self) -> int:
        return len(self.copies)

    @property
    def observation_space(self) -> spaces.Space:
        own = self.copies.observation_space
        return spaces.Dict({"observation": own, MASK: spaces.MultiBinary(self._choices)}) if self.masked else own

    def reset(self, starts: Mapping[int, Start]) -> Arrivals:
        arrivals = self.copies.reset(starts)
        if self.masked is None:
            self.masked = any(first.mask is not None for (first,) in arrivals.values())
            self._expects_no_mask = not self.masked
        if self._repeats and (self.masked or (self.has_own_mask and self._choices)):
            raise ReverieError("A repeated action could become one that the action_mask bars. Leave out action_repeat.")
        return self._presented(arrivals)

    def step(self, actions: Sequence[Any], lanes: Sequence[int]) -> Arrivals:
        """As for `Copies`."""
        return self._presented(self.copies.step(list(map(self.converted, actions)), lanes))

    def _presented(self, arrivals: Arrivals) -> Arrivals:
        return {lane: list(map(self._joined, found)) for lane, found in arrivals.items()}

    def _joined(self, arrival: Arrival) -> Arrival:
        if self._expects_no_mask and arrival.mask is not None:
            raise ReverieError("step gives an action_mask, and reset gave none. Give it in both, or --no-action-masks.")
        if not self.masked:
            return arrival
        mask = np.ones(self._choices, bool) if arrival.mask is None and arrival.is_last else arrival.mask
        return arrival._replace(observation=with_mask(arrival.observation, mask))
