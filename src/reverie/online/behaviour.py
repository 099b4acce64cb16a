"""What DreamerV3 and STORM share in learning from imagined steps."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reverie.core.distributions import Categorical, Joint, PerExample
from reverie.core.layers import Activations
from reverie.online.algorithm import Scalar

SATURATION_WEIGHT = 0.01
LEAST_SHARE = 0.03
"""Of a discrete action's uniform probability."""
LEAST_STD, MOST_RAW_MEAN = 0.4, 2.0
"""Of a continuous action, whose mean is the tanh of the raw one."""
LEAST_ENTROPY_WEIGHT = 3e-4
"""The published one. A larger one drowns a reward so rare that returns hardly differ, so it is lowered towards this."""


class Pull(NamedTuple):
    """What curiosity adds to the actor's loss."""

    advantages: Float[Array, "*time batch"]
    """Those of the bonus, times `weight`."""
    weight: Float[Array, " *time"]
    share_of_entropy: Float[Array, " *time"]
    gain: Float[Array, " *time"]
    """Of the task's advantages."""


def actor_loss(
    advantages: PerExample, policy: Joint, action: Activations, entropy_weight: float | Scalar, pull: Pull | None
) -> PerExample:
    """-A ln π(a | s) - η H[π(· | s)]. A `pull` changes A and η, and adds a penalty on saturation."""
    penalty: PerExample | float = 0.0
    if pull:
        least = jnp.minimum(entropy_weight, LEAST_ENTROPY_WEIGHT)
        entropy_weight = jnp.maximum(least, pull.share_of_entropy * entropy_weight)
        advantages = pull.gain * advantages + pull.advantages
        penalty = SATURATION_WEIGHT * pull.weight * saturation(policy)
    return -advantages * policy.log_prob(action) - entropy_weight * policy.entropy() + penalty


def saturation(policy: Joint) -> PerExample | float:
    """How far the policy is past the bounds above. Actions that are not allowed do not count.

    What is novel keeps changing, and once a softmax or a tanh saturates, no advantage or entropy has a gradient.
    """
    total: PerExample | float = 0.0
    for part in policy.parts:
        if isinstance(part, Categorical):
            shortfall = jax.nn.relu(math.log(LEAST_SHARE / part.probs.shape[1]) - part.log_probs)
            total += jnp.sum(shortfall, (0, 1), where=shortfall < 1e8)
        else:
            raw_mean = jnp.arctanh(jnp.abs(part.mean).clip(max=1 - 1e-6))
            total += jnp.sum(jax.nn.relu(jnp.log(LEAST_STD / part.std)) + jax.nn.relu(raw_mean - MOST_RAW_MEAN), 0)
    return total
