"""Kernels that a scan uses at every step, with their gradients taken in one product after it.

Otherwise the backward pass writes a whole kernel and adds it to another at each step, for a small batch's worth of
arithmetic. Here each step only hands back the two factors, as the gradients of inputs that are never read. Those must
not be summed, so a `vmap` has to be outside the differentiation, or map the kernel too.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reverie.core.layers import product


class Factors(NamedTuple):
    """Scan over these. Their values mean nothing."""

    gradient: Float[Array, "*time_and_blocks outputs batch"]
    x: Float[Array, "*time_and_blocks inputs batch"]


def factors_of(kernel: Float[Array, "*blocks outputs inputs"], length: int, like: Array) -> Factors:
    """For `length` steps whose activations have the batch and the dtype of `like`."""

    @jax.custom_vjp
    def blank(kernel: Array) -> Factors:
        sizes = kernel.shape[-2:]
        return Factors._make(
            jnp.zeros((length, *kernel.shape[:-2], size, like.shape[-1]), like.dtype) for size in sizes
        )

    def backward(_: None, factors: Factors) -> tuple[Array]:
        gradient, x = (jnp.moveaxis(part, 0, -2).reshape(*part.shape[1:-1], -1) for part in factors)
        return (jnp.matmul(gradient, x.mT, preferred_element_type=jnp.float32),)

    blank.defvjp(lambda kernel: (blank(kernel), None), backward)
    return blank(kernel)


@jax.custom_vjp
def _multiplied(kernel: Array, factors: Factors, x: Array) -> Array:
    return product(kernel, x)


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[None, Factors, Array]:
    kernel, x = inputs
    return None, Factors(gradient, x), *jax.vjp(lambda x: product(kernel, x), x)[1](gradient)  # type: ignore[return-value]


_multiplied.defvjp(lambda kernel, _, x: (product(kernel, x), (kernel, x)), _backward)


class Deferred(eqx.Module):
    """Stands for `kernel` in exactly one `product` of one step."""

    kernel: Array
    factors: Factors

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kernel.shape

    def __call__(self, x: Array) -> Array:
        return _multiplied(jax.lax.stop_gradient(self.kernel), self.factors, x)
