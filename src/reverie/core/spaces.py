"""Walking, rebuilding and describing Gymnasium spaces."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from reverie.errors import ReverieError
from reverie.limits import MOST_ENTRIES, require_at_most, require_shallow

type Path = tuple[str | int, ...]

MASK = "action_mask"
"""The key, in an observation or in a step's info, of the discrete actions that may be taken."""


class Leaf(NamedTuple):
    """An array-valued part of a nested space."""

    name: str
    path: Path
    space: Any

    @property
    def size(self) -> int:
        return math.prod(self.space.shape)

    @property
    def classes(self) -> tuple[int, ...]:
        """The number of classes of each entry. Empty for a Box."""
        match self.space:
            case spaces.Discrete():
                return (int(self.space.n),)
            case spaces.MultiDiscrete():
                return tuple(self.space.nvec.ravel().tolist())
            case spaces.MultiBinary():
                return (2,) * self.size
        return ()

    @property
    def start(self) -> np.ndarray:
        """The value of class 0 of each entry."""
        return np.ravel(getattr(self.space, "start", 0))

    def of(self, member: Any) -> Any:
        """This part of a member of the whole space, or of a batch of them."""
        return reduce(getitem, self.path, member)


def leaves(space: spaces.Space, root: str, path: Path = ()) -> Iterator[Leaf]:
    """The leaves of `space`, with dictionary keys in alphabetical order. `root` names a space that is one leaf."""
    name = "/".join(map(str, path)) or root
    require_shallow(len(path), f"The {root} space")
    match space:
        case spaces.Dict():
            for key in sorted(space.spaces):
                yield from leaves(space[key], root, (*path, key))
        case spaces.Tuple():
            for index, part in enumerate(space.spaces):
                yield from leaves(part, root, (*path, index))
        case spaces.Box() | spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary():
            if 0 not in space.shape:  # type: ignore[operator]
                yield Leaf(name, path, space)
        case _:
            raise ReverieError(
                f"The {root} '{name}' is a {type(space).__name__} space, which has no fixed size. Wrap the "
                "environment so that it uses only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple."
            )


def assemble(space: spaces.Space, values: dict[Path, Any], path: Path = ()) -> Any:
    """The member of `space` that has `values` at the paths of its leaves."""
    match space:
        case spaces.Dict():
            return {key: assemble(part, values, (*path, key)) for key, part in space.spaces.items()}
        case spaces.Tuple():
            return tuple(assemble(part, values, (*path, index)) for index, part in enumerate(space.spaces))
    return values[path] if path in values else np.zeros(space.shape, space.dtype)


def map_leaves(space: spaces.Space, change: Callable[[Leaf], spaces.Space]) -> spaces.Space:
    """`space` with each leaf replaced."""
    changed = {leaf.path: change(leaf) for leaf in leaves(space, "space")}

    def rebuilt(part: spaces.Space, path: Path) -> spaces.Space:
        match part:
            case spaces.Dict():
                return spaces.Dict([(key, rebuilt(child, (*path, key))) for key, child in part.spaces.items()])
            case spaces.Tuple():
                return spaces.Tuple([rebuilt(child, (*path, index)) for index, child in enumerate(part.spaces)])
        return changed.get(path, part)

    return rebuilt(space, ())


def mask_leaves(space: spaces.Space, choices: int) -> list[Leaf]:
    """The leaves of an observation that mask `choices` discrete actions, as bits."""
    masks = [leaf for leaf in leaves(space, "observation") if choices and MASK in leaf.path]
    if masks and (size := sum(leaf.size for leaf in masks)) != choices:
        raise ReverieError(
            f"The observation's {MASK} has {size} entries for {choices} discrete actions. "
            "Give it one for each, or another name."
        )
    return [leaf._replace(space=spaces.MultiBinary(leaf.space.shape or 1)) for leaf in masks]


def open_ends(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The entries with no lower bound, and with no upper one. The largest number of a wide type stands for none."""
    huge = 1e30 if box.low.dtype.kind == "f" else 2**31 - 1
    return box.low.astype(np.float64) <= -huge, box.high.astype(np.float64) >= huge


def box_within(leaf: Leaf, bounds: Any) -> spaces.Box:
    """The leaf's box with the low and high ends that a user has given."""
    box = leaf.space
    if any(np.size(bound) not in (1, leaf.size) for bound in bounds):
        raise ReverieError(f"The action has {leaf.size} entries. Give each of action_bounds 1 or {leaf.size}.")
    low, high = (np.resize(bound, box.shape) for bound in bounds)
    if not (np.isfinite(low).all() and np.isfinite(high).all() and (low < high).all()):
        raise ReverieError(f"action_bounds cannot be {bounds}. Give the low end and then a greater high end.")
    return spaces.Box(low.astype(box.dtype), high.astype(box.dtype), dtype=box.dtype)


def describe(space: Any) -> dict[str, Any]:
    """A space that `leaves` accepts, as data for JSON."""

    def bound(values: np.ndarray) -> Any:
        return values.flat[0].item() if np.unique(values).size == 1 else values.tolist()

    match space:
        case spaces.Dict():
            return {"kind": "dict", "parts": [[key, describe(part)] for key, part in space.spaces.items()]}
        case spaces.Tuple():
            return {"kind": "tuple", "parts": [describe(part) for part in space.spaces]}
        case spaces.Discrete():
            details = {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiBinary():
            return {"kind": "multi_binary", "shape": list(space.shape)}
        case spaces.MultiDiscrete():
            details = {"kind": "multi_discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
        case _:
            details = {"kind": "box", "low": bound(space.low), "high": bound(space.high)}
    return {**details, "shape": list(space.shape), "dtype": str(space.dtype)}


def rebuild(description: dict[str, Any], depth: int = 0) -> spaces.Space:
    """The inverse of `describe`."""
    require_shallow(depth, "A stored space")
    require_at_most(math.prod(description.get("shape", ())), MOST_ENTRIES, "entries", "A stored space")
    match description:
        case {"kind": "dict", "parts": parts}:
            return spaces.Dict([(key, rebuild(part, depth + 1)) for key, part in parts])
        case {"kind": "tuple", "parts": parts}:
            return spaces.Tuple([rebuild(part, depth + 1) for part in parts])
        case {"kind": "discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype)
        case {"kind": "multi_binary", "shape": shape}:
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case {"kind": "multi_discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(n, dtype, start=start)
        case {"kind": "box", "low": low, "high": high, "shape": shape, "dtype": dtype}:
            low, high = (np.broadcast_to(np.asarray(bound, dtype), shape) for bound in (low, high))
            return spaces.Box(low, high, dtype=dtype)
    raise ReverieError(f"The stored space {description} is not understood. Upgrade Reverie.")


def described_spaces(owner: Any) -> dict[str, Any]:
    return {name: describe(getattr(owner, name)) for name in ("observation_space", "action_space")}


def stored_spaces(header: Mapping[str, Any]) -> tuple[Any, Any]:
    return rebuild(header["observation_space"]), rebuild(header["action_space"])


def batched(space: spaces.Space, members: Sequence[Any]) -> Any:
    empty: Any = create_empty_array(space, len(members))
    return concatenate(space, members, empty)
