"""Pytrees as named arrays, and as flat lists that cross into compiled code cheaply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from reverie.errors import ReverieError

REMEDY = "Restore the run's files as they were written or, if its world model is your own, that model as it was."


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def stored_array(arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = arrays.get(name)
    if array is None or array.shape != shape:
        found = "missing" if array is None else f"of shape {array.shape}, not {shape}"
        raise ReverieError(f"The stored array {name} is {found}. {REMEDY}")
    return array


def filled[Tree](template: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """`template` with each leaf replaced by the array that `named_arrays` stored for it."""
    for name in sorted(arrays.keys() - {_name(path) for path, _ in jax.tree.leaves_with_path(template)}):
        raise ReverieError(f"The stored array {name} has no place to go. {REMEDY}")
    return jax.tree.map_with_path(lambda path, leaf: stored_array(arrays, _name(path), leaf.shape), template)


def host_zeros[Tree](function: Callable[..., Tree], *arguments: Any) -> Tree:
    """Zeros in the shape of what `function` returns, with nothing compiled."""
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(function, *arguments))


def stacked[Tree](trees: Sequence[Tree]) -> Tree:
    """One tree whose arrays have a new first axis, on the host."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def count_parameters(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed[Tree]:
    """A tree flattened once. Walking a hundred modules on every call costs more than a small network does."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree) -> Packed[Tree]:
        return cls(*jax.tree.flatten(tree))

    def unpack(self) -> Tree:
        return jax.tree.unflatten(self.structure, self.leaves)

    def selector[Part](self, part_of: Callable[[Tree], Part]) -> Callable[[Packed[Tree]], Packed[Part]]:
        """A function that takes the same part of any tree with this structure, without unpacking it."""
        positions, structure = jax.tree.flatten(part_of(jax.tree.unflatten(self.structure, range(len(self.leaves)))))
        return lambda packed: Packed([packed.leaves[position] for position in positions], structure)
