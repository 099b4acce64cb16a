"""DreamerV3's optimiser: clipping by tensor, then LaProp."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from reverie.core.layers import Pieces


def clip_by_tensor(ratio: float, floor: float = 1e-3) -> optax.GradientTransformation:
    """Limit each tensor's gradient norm to `ratio` times its own norm. Optax's version works by unit."""

    def clip(gradient: Array | Pieces, weight: Array | Pieces) -> Any:
        excess = optax.tree.norm(gradient) / (ratio * jnp.maximum(floor, optax.tree.norm(weight)))
        return optax.tree.scale(1 / jnp.maximum(1, excess), gradient)

    return optax.stateless(lambda *trees: jax.tree.map(clip, *trees, is_leaf=lambda node: isinstance(node, Pieces)))


class LaPropState(NamedTuple):
    updates: Array
    second_moment: PyTree
    momentum: PyTree


def scale_by_laprop(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-20) -> optax.GradientTransformation:
    """Divide by the gradient's running magnitude and then apply momentum: Adam in the opposite order."""

    def init(weights: PyTree) -> LaPropState:
        return LaPropState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(weights), optax.tree.zeros_like(weights))

    def update(gradients: PyTree, state: LaPropState, _: PyTree = None) -> tuple[PyTree, LaPropState]:
        n = state.updates + 1
        correction = (1 - b2**n) ** -0.5

        def normalise(gradient: Array, moment: Array) -> Array:
            # The maximum changes nothing in exact arithmetic. In float32 the square of a tiny gradient is
            # flushed to zero, and dividing by eps alone would move the weight by hundreds of steps.
            magnitude = jnp.maximum(jnp.sqrt(moment), (1 - b2) ** 0.5 * jnp.abs(gradient))
            return gradient / (magnitude * correction + eps)

        second_moment = optax.tree.update_moment(gradients, state.second_moment, b2, 2)
        momentum = optax.tree.update_moment(jax.tree.map(normalise, gradients, second_moment), state.momentum, b1, 1)
        return optax.tree.scale(1 / (1 - b1**n), momentum), LaPropState(n, second_moment, momentum)

    return optax.GradientTransformation(init, update)


def laprop(learning_rate: float, warmup: int, clip: float) -> optax.GradientTransformation:
    """The rate rises linearly from zero over `warmup` updates."""
    rate = optax.linear_schedule(0.0, learning_rate, warmup) if warmup else optax.constant_schedule(learning_rate)
    return optax.chain(clip_by_tensor(clip), scale_by_laprop(), optax.scale_by_learning_rate(rate))
