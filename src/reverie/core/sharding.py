"""One update on several devices. Each holds all the weights and computes on its share of the batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reverie.errors import ReverieError

AXIS = "batch"


def mesh_of(devices: int) -> Mesh | None:
    if devices > jax.local_device_count():
        raise ReverieError(f"devices is {devices}, and JAX finds {jax.local_device_count()}. Ask for no more.")
    return Mesh(np.array(jax.local_devices()[:devices]), (AXIS,)) if devices > 1 else None


def replicated[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    return jax.device_put(tree, mesh and NamedSharding(mesh, PartitionSpec()))


@contextmanager
def spread_over(mesh: Mesh | None) -> Iterator[None]:
    """While tracing."""
    if mesh is None:
        yield
        return
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield


def is_spread() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def shared_out[Tree](tree: Tree, axis: int | None) -> Tree:
    """Within `spread_over`, each device takes a part of that `axis` of every array, or for None all of it.

    The compiler carries this on through most operations, but not through merging time and batch into one axis.
    """
    if not is_spread():
        return tree

    def constrained(x: Any) -> Any:
        return jax.lax.with_sharding_constraint(
            x, PartitionSpec(*([] if axis is None else [None] * (axis % x.ndim) + [AXIS]))
        )

    return jax.tree.map(constrained, tree)


def by_row[Tree](sequences: Tree) -> Tree:
    """[time, batch, ...] as [time x batch, ...]."""
    return shared_out(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), sequences), 0)
