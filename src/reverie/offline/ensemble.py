"""One-step world models, stacked so that they are fitted and stepped together."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from reverie.core.distributions import Joint, PerExample, categoricals
from reverie.core.layers import Activations, Perceptron, Rng, sigmoid
from reverie.core.layouts import ObservationLayout
from reverie.offline.config import EnsembleConfig
from reverie.offline.examples import Examples
from reverie.offline.survey import Survey

LEAST_SPREAD, MOST_SPREAD = 1e-3, 2.0


class Prediction(NamedTuple):
    reals: Activations
    """The reward and the changes, standardised."""
    spreads: Activations
    """The standard deviation of each of those, up to a factor that held-out data sets."""
    logits: Activations
    """Of the next observation's integer entries."""
    ending: PerExample
    """The logit of termination."""


class Errors(NamedTuple):
    squared: Float[Array, "*models reals"]
    """The mean squared error of each standardised output."""
    scaled: Float[Array, "*models reals"]
    """The same, in units of the predicted spreads."""
    classes: Float[Array, "*models"]
    """The cross-entropy for each integer entry."""
    ending: Float[Array, "*models"]

    @property
    def dynamics(self) -> Float[Array, "*models"]:
        """The paper's L2 loss, with integer entries added."""
        return self.squared.mean(-1) + self.classes

    @property
    def overall(self) -> Float[Array, "*models"]:
        """For comparing a model with itself. Halving the error of any part counts alike, whatever its scale."""
        parts = self.squared[..., 0], self.squared[..., 1:].sum(-1) + self.classes, self.ending
        return jnp.log(jnp.stack(parts) + 1e-4).sum(0)


class Model(eqx.Module):
    """The reward and the ending have a network of their own, which also reads the predicted next observation.

    They are often thresholds on that, and as outputs of the dynamics their jumps would cost it most of its precision.
    """

    dynamics: Perceptron
    outcome: Perceptron
    layout: ObservationLayout = eqx.field(static=True)
    terminates: bool = eqx.field(static=True)

    def __init__(self, survey: Survey, layout: ObservationLayout, config: EnsembleConfig, rng: Rng) -> None:
        inputs, width = len(survey.inputs.mean), config.model_width
        spreads = layout.real_width if config.model_loss == "likelihood" else 0
        self.dynamics = Perceptron(inputs, width, config.model_depth, layout.vector_width + spreads, rng)
        self.outcome = Perceptron(inputs + layout.real_width, -(-width // 2), 2, 2, rng)
        self.layout, self.terminates = layout, bool(survey.worst_ending < jnp.inf)

    def __call__(self, inputs: Activations, survey: Survey) -> Prediction:
        reals, standardised = self.layout.real_width, survey.inputs.standardised(inputs)
        changes, logits, raw = jnp.split(self.dynamics(standardised), [reals, self.layout.vector_width])
        spreads = jnp.vstack(
            [jnp.ones((1 + reals - len(raw), inputs.shape[1])), LEAST_SPREAD + sigmoid(raw) * MOST_SPREAD]
        )
        following = inputs[:reals] + survey.targets.of(np.s_[1:]).restored(jax.lax.stop_gradient(changes))
        reward, ending = self.outcome(
            jnp.concatenate([standardised, survey.inputs.of(np.s_[:reals]).standardised(following)])
        )
        return Prediction(jnp.vstack([reward, changes]), spreads, logits, jnp.where(self.terminates, ending, -jnp.inf))

    def loss(self, batch: Examples, survey: Survey) -> tuple[Float[Array, ""], Errors]:
        """A step with no next observation trains the reward and the ending alone.

        The Gaussian likelihood is weighted by the spread (β-NLL; Seitzer et al., 2022), so that a model does not give
        up on what is hard. With spreads of 1 it is the squared error.
        """
        prediction, counts = self(batch.inputs.T, survey), self.layout.counts
        reals, one_hots = jnp.split(batch.targets.T, [len(prediction.reals)])
        weights = batch.has_next / jnp.maximum(1, batch.has_next.sum())
        squares = (prediction.reals - survey.targets.standardised(reals)) ** 2
        spreads = prediction.spreads
        likelihood = jax.lax.stop_gradient(spreads) * (squares / spreads**2 + 2 * jnp.log(spreads))
        squared, scaled, losses = (
            jnp.append(x[0].mean(), jnp.sum(x[1:] * weights, 1)) for x in (squares, squares / spreads**2, likelihood)
        )
        classes = ending = jnp.zeros(())
        if counts:
            classes = -jnp.sum(Joint(categoricals(prediction.logits, counts)).log_prob(one_hots) * weights) / len(
                counts
            )
        if self.terminates:
            ending = optax.sigmoid_binary_cross_entropy(prediction.ending, batch.terminated).mean()
        return losses.mean() + classes + ending, Errors(squared, scaled, classes, ending)


class Ensemble(NamedTuple):
    models: Model
    """Each array has a first axis over the models."""
    errors: Errors
    """On the held-out steps."""
    survey: Survey

    @property
    def size(self) -> int:
        return len(self.errors.ending)

    def predict(self, inputs: Activations) -> Prediction:
        """Every model's prediction, on a new first axis."""
        return jax.vmap(lambda model: model(inputs, self.survey))(self.models)
