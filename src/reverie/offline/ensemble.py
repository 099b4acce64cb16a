"""One-step world models, stacked so that they are fitted and stepped together."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from reverie.core.codecs import ObservationLayout
from reverie.core.distributions import Joint, PerExample, categoricals
from reverie.core.layers import Activations, Perceptron, Rng
from reverie.offline.config import EnsembleConfig
from reverie.offline.examples import Examples
from reverie.offline.survey import Survey

ENDING_WIDTH, ENDING_DEPTH = 32, 2


class Prediction(NamedTuple):
    reals: Activations
    """The reward and the changes, standardised."""
    logits: Activations
    """Of the next observation's integer entries."""
    ending: PerExample
    """The logit of termination."""


class Errors(NamedTuple):
    squared: Float[Array, "*models reals"]
    """The mean squared error of each standardised output."""
    classes: Float[Array, "*models"]
    """The cross-entropy for each integer entry."""
    ending: Float[Array, "*models"]

    @property
    def dynamics(self) -> Float[Array, "*models"]:
        """The paper's L2 loss, with integer entries added."""
        return self.squared.mean(-1) + self.classes


class Model(eqx.Module):
    dynamics: Perceptron
    ending: Perceptron | None
    """Apart from the dynamics, whose precision its noisy gradient would spoil. None if nothing ever terminated."""
    layout: ObservationLayout = eqx.field(static=True)

    def __init__(self, survey: Survey, layout: ObservationLayout, config: EnsembleConfig, rng: Rng) -> None:
        inputs, terminates = len(survey.inputs.mean), survey.worst_ending < jnp.inf
        self.dynamics = Perceptron(inputs, config.model_width, config.model_depth, 1 + layout.vector_width, rng)
        self.ending = Perceptron(inputs, ENDING_WIDTH, ENDING_DEPTH, 1, rng) if terminates else None
        self.layout = layout

    def __call__(self, inputs: Activations) -> Prediction:
        """`inputs` are standardised."""
        reals, logits = jnp.split(self.dynamics(inputs), [1 + self.layout.real_width])
        return Prediction(reals, logits, self.ending(inputs)[0] if self.ending else jnp.full(inputs.shape[1], -jnp.inf))

    def errors(self, batch: Examples, survey: Survey) -> Errors:
        """A step with no next observation trains the reward and the ending alone."""
        prediction, counts = self(survey.inputs.standardised(batch.inputs.T)), self.layout.counts
        reals, one_hots = jnp.split(batch.targets.T, [len(prediction.reals)])
        weights = batch.has_next / jnp.maximum(1, batch.has_next.sum())
        squares = (prediction.reals - survey.targets.standardised(reals)) ** 2
        squared = jnp.append(squares[0].mean(), jnp.sum(squares[1:] * weights, 1))
        classes = ending = jnp.zeros(())
        if counts:
            classes = -jnp.sum(Joint(categoricals(prediction.logits, counts)).log_prob(one_hots) * weights) / len(
                counts
            )
        if self.ending:
            ending = optax.sigmoid_binary_cross_entropy(prediction.ending, batch.terminated).mean()
        return Errors(squared, classes, ending)


class Ensemble(NamedTuple):
    models: Model
    """Each array has a first axis over the models."""
    errors: Errors
    """On the held-out steps."""
    survey: Survey

    @property
    def size(self) -> int:
        return len(self.errors.ending)

    def predict(self, observation: Activations, action: Activations) -> Prediction:
        """Every model's prediction, on a new first axis."""
        inputs = self.survey.inputs.standardised(jnp.concatenate([observation, action]))
        return jax.vmap(lambda model: model(inputs))(self.models)
