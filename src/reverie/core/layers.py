"""Dense layers on activations laid out as [features, batch].

With the batch last, block products, norms and softmaxes need no transposes and vectorise along the batch.
Weights are float32 and are cast to the dtype of the input.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reverie.core.sharding import shared_out

type Activations = Float[Array, "features batch"]
type Rng = np.random.Generator | None
"""Draws initial weights on the host, which needs no compilation. None leaves kernels zero, for loading into."""


class Pieces(eqx.Module):
    """One tensor of the paper, stored in the pieces that are multiplied separately.

    Slicing a weight inside a scan is slow, but the optimiser clips by tensor, so it treats the pieces as one.
    """

    parts: tuple[Array, ...]


def initial_kernel(rng: Rng, shape: tuple[int, ...], fan_in: int, scale: float = 1.0) -> Any:
    """A normal truncated at two standard deviations, rescaled to the variance scale² / fan_in."""
    if rng is None:
        return np.zeros(shape, np.float32)
    values = rng.standard_normal(math.prod(shape), np.float32)
    while (outside := np.flatnonzero(np.abs(values) > 2)).size:
        values[outside] = rng.standard_normal(outside.size, np.float32)
    return values.reshape(shape) * np.float32(scale * 1.1368 / math.sqrt(fan_in))


def orthogonal_kernel(rng: Rng, outputs: int, inputs: int, gain: float) -> Any:
    if rng is None:
        return np.zeros((outputs, inputs), np.float32)
    q, r = np.linalg.qr(rng.standard_normal((max(outputs, inputs), min(outputs, inputs))))
    q *= gain * np.sign(np.diag(r))
    return np.ascontiguousarray(q if outputs >= inputs else q.T, np.float32)


def constant(value: float, *shape: int) -> Any:
    return np.full(shape, value, np.float32)


@jax.custom_jvp
def with_value(expression: Array, value: Array) -> Array:
    """`value` in the forward pass, with the gradient of `expression`.

    This is the straight-through estimator. It also reuses a result that is already known, because the compiler
    drops the forward computation of `expression`.
    """
    return value


with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


@jax.custom_vjp
def _product(kernel: Array, x: Array) -> Array:
    return kernel @ x


def _product_backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    # JAX's own rule contracts the first axis of both operands, which on a CPU is about half as fast as
    # transposing the smaller one first. The barriers keep the compiler from undoing that.
    kernel, x = inputs
    if kernel.size < gradient.size:
        return gradient @ x.mT, jax.lax.optimization_barrier(kernel.mT) @ gradient
    return gradient @ x.mT, jax.lax.optimization_barrier(jax.lax.optimization_barrier(gradient.mT) @ kernel).mT


_product.defvjp(lambda kernel, x: (kernel @ x, (kernel, x)), _product_backward)


def product(kernel: Float[Array, "*blocks outputs inputs"], x: Float[Array, "*blocks inputs batch"]) -> Array:
    """`kernel @ x` in the dtype of `x`."""
    multiply = _product if jax.default_backend() == "cpu" else jnp.matmul
    return multiply(kernel.astype(x.dtype), x)


def sigmoid(x: Array) -> Array:
    # On a CPU this is faster than the form with an exponential and a division.
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def split_rows(x: Array, sizes: Sequence[int]) -> list[Array]:
    return jnp.split(x, list(accumulate(sizes))[:-1])


def by_time(x: Float[Array, "features time*batch"], length: int) -> Float[Array, "time features batch"]:
    """Time-major columns as the rows of a scan."""
    return shared_out(x.reshape(len(x), length, -1).swapaxes(0, 1), -1)


def by_column(x: Float[Array, "time features batch"]) -> Float[Array, "features time*batch"]:
    """The inverse of `by_time`."""
    return shared_out(x.swapaxes(0, 1).reshape(x.shape[1], -1), -1)


def block_product(kernel: Float[Array, "blocks outputs inputs"], x: Activations) -> Activations:
    """Multiply each contiguous slice of the features by its own matrix."""
    blocks, _, inputs = kernel.shape
    return product(kernel, x.reshape(blocks, inputs, -1)).reshape(-1, x.shape[-1])


def add_bias(x: Activations, bias: Array) -> Activations:
    return x + bias.astype(x.dtype)[..., None]


class NormAct(eqx.Module):
    """RMS normalisation in float32, then SiLU."""

    gain: Float[Array, " features"]

    def __init__(self, features: int) -> None:
        self.gain = constant(1, features)

    def __call__(self, x: Array, axis: int = 0) -> Array:
        wide = x.astype(jnp.float32)
        gain = self.gain.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
        x = (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis, keepdims=True) + 1e-4) * gain).astype(x.dtype)
        return x * sigmoid(x)


class Linear(eqx.Module):
    kernel: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, rng: Rng, scale: float = 1.0) -> None:
        self.kernel = initial_kernel(rng, (outputs, inputs), inputs, scale)
        self.bias = constant(0, outputs)

    def __call__(self, x: Activations, known: Activations | None = None) -> Activations:
        """`known`, if given, is `kernel @ x` from `first_products`."""
        return add_bias(product(self.kernel, x) if known is None else known, self.bias)


class Dense(eqx.Module):
    linear: Linear
    norm: NormAct

    def __init__(self, inputs: int, outputs: int, rng: Rng) -> None:
        self.linear = Linear(inputs, outputs, rng)
        self.norm = NormAct(outputs)

    def __call__(self, x: Activations, known: Activations | None = None) -> Activations:
        return self.norm(self.linear(x, known))


class MLP(eqx.Module):
    layers: tuple[Dense, ...]

    def __init__(self, inputs: int, width: int, depth: int, rng: Rng) -> None:
        self.layers = tuple(Dense(width if index else inputs, width, rng) for index in range(depth))

    def __call__(self, x: Activations, known: Activations | None = None) -> Activations:
        x = self.layers[0](x, known)
        for layer in self.layers[1:]:
            x = layer(x)
        return x


class Head(eqx.Module):
    """An MLP and a linear output, returned in float32."""

    trunk: MLP
    out: Linear

    def __init__(self, inputs: int, width: int, depth: int, outputs: int, rng: Rng, scale: float = 1.0) -> None:
        self.trunk = MLP(inputs, width, depth, rng)
        self.out = Linear(width, outputs, rng, scale)

    def __call__(self, x: Activations, known: Activations | None = None) -> Activations:
        return self.out(self.trunk(x, known)).astype(jnp.float32)


class Perceptron(eqx.Module):
    """Linear layers with SiLU between them. With no norm, it is exact on smooth functions and extrapolates linearly."""

    layers: tuple[Linear, ...]

    def __init__(self, inputs: int, width: int, depth: int, outputs: int, rng: Rng) -> None:
        self.layers = tuple(Linear(*sizes, rng) for sizes in pairwise([inputs, *[width] * depth, outputs]))

    def __call__(self, x: Activations) -> Activations:
        for layer in self.layers[:-1]:
            x = layer(x)
            x = x * sigmoid(x)
        return self.layers[-1](x)


def first_products(trunks: Sequence[MLP], x: Activations) -> list[Activations]:
    """The first-layer products of several MLPs on one input, as one matrix product. Pass each on as `known`."""
    kernels = [trunk.layers[0].linear.kernel for trunk in trunks]
    return split_rows(product(jnp.concatenate(kernels), x), [len(kernel) for kernel in kernels])
