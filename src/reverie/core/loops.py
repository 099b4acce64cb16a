"""Loops over time, in the form that suits the device.

A CPU does best on one step at a time, while that is in its cache. An accelerator waits for the host at every turn of a
loop, so it does best with few turns.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

unrolled = ContextVar("unrolled", default=8)
"""Steps in one turn on an accelerator. Twice as many were no faster, and took twice as long to compile."""


def stepwise() -> bool:
    return jax.default_backend() == "cpu"


def scan(step: Callable[[Any, Any], Any], carry: Any, rows: Any, reverse: bool = False) -> Any:
    return jax.lax.scan(step, carry, rows, reverse=reverse, unroll=1 if stepwise() else unrolled.get())


def each(function: Callable[[Any], Any], rows: Any) -> Any:
    """For rows that do not depend on one another."""
    return jax.lax.map(function, rows) if stepwise() else jax.vmap(function)(rows)


def summed_gradients(loss: Callable[[Any, Any], tuple[Array, Any]], weights: Any, rows: Any) -> tuple[Any, Any]:
    """The sum of the gradients of `loss` at each row, and the means of its metrics."""

    def add(total: Any, row: Any) -> tuple[Any, Any]:
        more, metrics = jax.grad(loss, has_aux=True)(weights, row)
        return optax.tree.add(total, more), metrics

    def whole(weights: Any) -> tuple[Array, Any]:
        losses, metrics = jax.vmap(loss, (None, 0))(weights, rows)
        return losses.sum(), metrics

    if stepwise():
        gradients, metrics = jax.lax.scan(add, optax.tree.zeros_like(weights), rows)
    else:
        gradients, metrics = jax.grad(whole, has_aux=True)(weights)
    return gradients, jax.tree.map(jnp.mean, metrics)
