"""Keeping an update that is not finite away from the weights, without waiting for the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Measurements:
    """An update's metrics as one array, which leaves the device in one transfer."""

    values: Float[Array, " metrics"]
    names: tuple[str, ...] = field(metadata={"static": True})

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, np.asarray(self.values).tolist(), strict=True))


def if_finite[State](new: State, old: State, metrics: Mapping[str, Array]) -> tuple[State, Measurements]:
    """`new`, or `old` unless all `metrics`, among them the norm of every gradient, are finite."""
    values = jnp.stack([jnp.asarray(value, jnp.float32) for value in metrics.values()])
    is_finite = jnp.isfinite(values).all()
    return jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, old), Measurements(values, tuple(metrics))
