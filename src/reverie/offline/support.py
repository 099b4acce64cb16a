"""Whether the logs support a step: the models must agree on it, and its action must be like the logged ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reverie.core.distributions import PerExample
from reverie.core.layers import Activations
from reverie.offline.cloning import surprise
from reverie.offline.ensemble import Prediction
from reverie.ppo.network import RecurrentController

QUANTILE, MARGIN = 0.99, 1.25
LEAST_DISAGREEMENT = 0.1
"""In standard deviations of the changes. Models that agree this well are trusted, however exact they are elsewhere."""
LEAST_SURPRISE = 2.5
HOPELESS = 10.0
"""The strain beyond the limit at which a step is certain to end its episode."""


def disagreement(predictions: Prediction, counts: tuple[int, ...]) -> PerExample:
    """The root of the variance between the models, on the first axis, averaged over their outputs."""
    classes = jnp.split(predictions.logits, np.cumsum(counts), 1)[:-1]
    variances = [
        predictions.reals.var(0),
        *(jax.nn.softmax(logits, 1).var(0).sum(0, keepdims=True) for logits in classes),
    ]
    return jnp.sqrt(jnp.concatenate(variances).mean(0))


class Limits(NamedTuple):
    """A little more than nearly all held-out steps show. So narrow logs set tight limits, and broad ones loose."""

    disagreement: Float[Array, ""]
    surprise: Float[Array, ""]

    @classmethod
    def of(cls, disagreements: np.ndarray, surprises: np.ndarray) -> Limits:
        pairs = (disagreements, LEAST_DISAGREEMENT), (surprises, LEAST_SURPRISE)
        return cls._make(np.float32(max(least, MARGIN * np.quantile(x, QUANTILE))) for x, least in pairs)


class Support(NamedTuple):
    clone: RecurrentController
    limits: Limits

    def strain(
        self, memory: Activations, observation: Activations, action: Activations, predictions: Prediction
    ) -> tuple[Activations, PerExample]:
        """The clone's next memory, and the larger share of a limit that the step takes. Above 1 it is unsupported."""
        memory = self.clone.observe(memory, observation, jnp.zeros(action.shape[1], bool))
        strain = jnp.maximum(
            surprise(self.clone.policy(memory, observation), action) / self.limits.surprise,
            disagreement(predictions, self.clone.observations.counts) / self.limits.disagreement,
        )
        return memory, jnp.nan_to_num(strain, nan=jnp.inf)


def hazard(strain: PerExample) -> PerExample:
    """The chance that the models no longer hold after a step."""
    return jnp.clip((strain - 1) / HOPELESS, 0, 1)
