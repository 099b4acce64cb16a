"""Means and variances for standardising."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reverie.core.layers import Activations, constant


class Moments(NamedTuple):
    mean: Float[Array, "features 1"]
    variance: Float[Array, "features 1"]
    count: Float[Array, ""]  # type: ignore[assignment]

    @classmethod
    def initial(cls, features: int) -> Moments:
        return cls(constant(0, features, 1), constant(1, features, 1), constant(1e-4))

    def updated(self, x: Activations) -> Moments:
        """With the columns of `x` included. An infinite count keeps the moments as they are."""
        share = x.shape[1] / (self.count + x.shape[1])
        shift = x.mean(1, keepdims=True) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * x.var(1, keepdims=True)
        return Moments(self.mean + share * shift, variance, self.count + x.shape[1])

    def of(self, features: slice) -> Moments:
        return Moments(self.mean[features], self.variance[features], self.count)

    def standardised(self, x: Activations) -> Activations:
        """A feature that has never varied becomes zero, whatever its value now."""
        return (x - self.mean) * jnp.where(self.variance > np.finfo(np.float32).tiny, jnp.power(self.variance, -0.5), 0)

    def restored(self, x: Activations) -> Activations:
        return self.mean + x * jnp.sqrt(self.variance)
