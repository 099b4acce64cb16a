"""STORM's layers on [features, batch] activations, initialised as PyTorch does."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from reverie.core.layers import Activations, Rng, add_bias, constant, product


def uniform(rng: Rng, fan_in: int, *shape: int) -> Any:
    return constant(0, *shape) if rng is None else (2 * rng.random(shape, np.float32) - 1) / math.sqrt(fan_in)


def dropout(x: Array, rate: float, key: PRNGKeyArray | None) -> Array:
    """Without a key, nothing is dropped."""
    return x if key is None or not rate else jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


class Affine(eqx.Module):
    kernel: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, rng: Rng) -> None:
        self.kernel, self.bias = uniform(rng, inputs, outputs, inputs), uniform(rng, inputs, outputs)

    def __call__(self, x: Activations) -> Activations:
        return add_bias(product(self.kernel, x), self.bias)


class LayerNorm(eqx.Module):
    gain: Float[Array, " features"]
    offset: Float[Array, " features"]

    def __init__(self, features: int) -> None:
        self.gain, self.offset = constant(1, features), constant(0, features)

    def __call__(self, x: Activations, epsilon: float = 1e-5) -> Activations:
        centred = x.astype(jnp.float32) - x.mean(0, jnp.float32)
        scaled = centred * jax.lax.rsqrt(jnp.mean(centred * centred, 0) + epsilon)
        return (scaled * self.gain[:, None] + self.offset[:, None]).astype(x.dtype)


class Hidden(eqx.Module):
    """A product, a layer norm and ReLU."""

    kernel: Float[Array, "outputs inputs"]
    norm: LayerNorm

    def __init__(self, inputs: int, outputs: int, rng: Rng) -> None:
        self.kernel, self.norm = uniform(rng, inputs, outputs, inputs), LayerNorm(outputs)

    def __call__(self, x: Activations, known: Activations | None = None) -> Activations:
        """`known`, if given, is `kernel @ x`."""
        return jax.nn.relu(self.norm(product(self.kernel, x) if known is None else known))


class Head(eqx.Module):
    """Hidden layers and an affine output, returned in float32."""

    layers: tuple[Hidden, ...]
    out: Affine

    def __init__(self, inputs: int, width: int, depth: int, outputs: int, rng: Rng) -> None:
        self.layers = tuple(Hidden(width if index else inputs, width, rng) for index in range(depth))
        self.out = Affine(width, outputs, rng)

    def __call__(self, x: Activations, known: Activations | None = None) -> Activations:
        x = self.layers[0](x, known)
        for layer in self.layers[1:]:
            x = layer(x)
        return self.out(x).astype(jnp.float32)
