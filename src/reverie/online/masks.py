"""Action masks in imagination, where there is no environment to give them."""

from collections.abc import Callable
from itertools import accumulate

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool

from reverie.core.distributions import PerExample
from reverie.core.layers import Activations, Head, Rng
from reverie.online.world_model import Task

Allowed = Bool[Array, "classes batch"]


class MaskPredictor(eqx.Module):
    head: Callable[[Activations], Activations]
    classes: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, features: Activations) -> Allowed:
        """What is more likely allowed than not, and always the likeliest of each variable's classes."""
        variables = jnp.split(self.head(features), list(accumulate(self.classes))[:-1])
        return jnp.concatenate([logits >= jnp.minimum(0, logits.max(0)) for logits in variables])

    def loss(self, features: Activations, allowed: Allowed) -> PerExample:
        return optax.sigmoid_binary_cross_entropy(self.head(features), allowed).sum(0)


def mask_predictor(features: int, width: int, task: Task, rng: Rng) -> MaskPredictor | None:
    mask = task.observations.mask
    return MaskPredictor(Head(features, width, 1, mask, rng, scale=0.0), task.actions.classes) if mask else None
