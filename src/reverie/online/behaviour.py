"""What DreamerV3 and STORM share in learning from imagined steps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from reverie.core.distributions import Categorical, Joint, PerExample
from reverie.core.layers import Activations
from reverie.online.algorithm import Metrics, Scalar

FLOOR, FLOOR_WEIGHT = 0.03, 0.01


class Pull(NamedTuple):
    """What curiosity adds to the actor's loss."""

    advantages: Float[Array, "*time batch"]
    """Those of the bonus, times `weight`."""
    weight: Float[Array, " *time"]


def actor_loss(
    advantages: PerExample, policy: Joint, action: Activations, entropy_weight: float, pull: Pull | None
) -> PerExample:
    """-A ln π(a | s) - η H[π(· | s)]."""
    if pull:
        plain = actor_loss(advantages + pull.advantages, policy, action, entropy_weight, None)
        return plain + FLOOR_WEIGHT * pull.weight * saturation(policy)
    return -advantages * policy.log_prob(action) - entropy_weight * policy.entropy()


def saturation(policy: Joint) -> PerExample | float:
    """The nats by which allowed discrete actions fall short of `FLOOR` times their uniform probability.

    What is novel keeps changing, and neither the advantage nor the entropy has a gradient once a softmax saturates.
    """
    total: PerExample | float = 0.0
    for part in policy.parts:
        if isinstance(part, Categorical):
            shortfall = jax.nn.relu(math.log(FLOOR / part.probs.shape[1]) - part.log_probs)
            total += jnp.sum(shortfall, (0, 1), where=shortfall < 1e8)
    return total


def summed_gradients(
    loss: Callable[[Any, Any], tuple[Scalar, Metrics]], weights: Any, steps: Any
) -> tuple[Any, Metrics]:
    """Imagined steps are independent, so each is differentiated alone, while it is in the cache. Metrics are means."""

    def add(total: Any, step: Any) -> tuple[Any, Metrics]:
        more, metrics = jax.grad(loss, has_aux=True)(weights, step)
        return optax.tree.add(total, more), metrics

    gradients, by_step = jax.lax.scan(add, optax.tree.zeros_like(weights), steps)
    return gradients, {name: values.mean() for name, values in by_step.items()}
