"""What DreamerV3 and STORM share in learning from imagined steps."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from reverie.core.distributions import Joint, PerExample
from reverie.core.layers import Activations
from reverie.online.algorithm import Metrics, Scalar


def actor_loss(advantages: PerExample, policy: Joint, action: Activations, entropy_weight: float) -> PerExample:
    """-A ln π(a | s) - η H[π(· | s)]."""
    return -advantages * policy.log_prob(action) - entropy_weight * policy.entropy()


def summed_gradients(
    loss: Callable[[Any, Any], tuple[Scalar, Metrics]], weights: Any, steps: Any
) -> tuple[Any, Metrics]:
    """Imagined steps are independent, so each is differentiated alone, while it is in the cache. Metrics are means."""

    def add(total: Any, step: Any) -> tuple[Any, Metrics]:
        more, metrics = jax.grad(loss, has_aux=True)(weights, step)
        return optax.tree.add(total, more), metrics

    gradients, by_step = jax.lax.scan(add, optax.tree.zeros_like(weights), steps)
    return gradients, {name: values.mean() for name, values in by_step.items()}
