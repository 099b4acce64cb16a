"""Walking, rebuilding and describing Gymnasium spaces."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from reverie.errors import ReverieError

Path: TypeAlias = tuple[str | int, ...]


class Leaf(NamedTuple):
    """An array-valued part of a nested space."""

    name: str
    path: Path
    space: Any

    @property
    def size(self) -> int:
        return int(np.prod(self.space.shape))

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


def rebuild(description: dict[str, Any]) -> spaces.Space:
    """The inverse of `describe`."""
    match description:
        case {"kind": "dict", "parts": parts}:
            return spaces.Dict([(key, rebuild(part)) for key, part in parts])
        case {"kind": "tuple", "parts": parts}:
            return spaces.Tuple([rebuild(part) for part in parts])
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
