"""The paper's hidden-state study: can a policy's memory tell which model, or whether the real world, it is in?"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from reverie.core.layers import Perceptron
from reverie.ppo.network import RecurrentController
from reverie.ppo.rollout import begin, roll
from reverie.ppo.simulator import Simulator

CLASSIFIER_WIDTH, CLASSIFIER_UPDATES, CLASSIFIER_BATCH = 128, 1500, 256


@dataclass(frozen=True)
class HiddenStates:
    """Arrays are [source, rollout, step, ...]. A source is a model or the real environment."""

    sources: tuple[str, ...]
    states: np.ndarray
    alive: np.ndarray
    """False after a rollout's episode has ended."""
    components: np.ndarray
    """The states along their first two principal axes."""
    explained: np.ndarray
    """The share of the variance along each of those axes."""
    confusion: np.ndarray
    """Of the held-out states from source i, the share that the classifier gives to source j."""

    @property
    def accuracy(self) -> float:
        """The mean over sources, so that guessing gets `chance` however long their episodes last."""
        return float(np.diag(self.confusion).mean())

    @property
    def chance(self) -> float:
        return 1 / len(self.sources)


def first_episodes(
    controller: RecurrentController, simulator: Simulator[Any], batch: int, steps: int, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """The recurrent states of one episode in each environment, as [batch, step, hidden], and which belong to it."""
    start_key, play_key = jax.random.split(key)
    _, rollout = roll(controller, simulator, begin(controller, simulator, batch, start_key), steps, play_key)
    return rollout.hidden.transpose(2, 0, 1), (jnp.cumsum(rollout.is_first, 0) == 1).T


def study(sources: tuple[str, ...], states: np.ndarray, alive: np.ndarray, seed: int) -> HiddenStates:
    """The classifier trains on two thirds of each source's rollouts and is tested on the others."""
    centred = states - states[alive].mean(0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(centred[alive].T)))
    leading = np.argsort(variances)[::-1][:2]

    rollouts = states.shape[1]
    trains = (np.arange(rollouts) < rollouts - max(1, rollouts // 3))[:, None]
    inputs = ((states - states[alive & trains].mean(0)) / (states[alive & trains].std(0) + 1e-6)).astype(np.float32)
    labels = np.broadcast_to(np.arange(len(sources))[:, None, None], alive.shape)
    classifier = fit_classifier(inputs[alive & trains], labels[alive & trains], len(sources), seed)
    confusion = np.zeros((len(sources), len(sources)))
    np.add.at(confusion, (labels[alive & ~trains], np.asarray(classifier(inputs[alive & ~trains].T).argmax(0))), 1)
    confusion /= confusion.sum(1, keepdims=True)
    return HiddenStates(
        sources, states, alive, centred @ axes[:, leading], variances[leading] / variances.sum(), confusion
    )


def fit_classifier(inputs: np.ndarray, labels: np.ndarray, classes: int, seed: int) -> Perceptron:
    """One hidden layer, trained on batches in which every class is equally likely."""
    rng, weights = np.random.default_rng(seed), 1 / np.bincount(labels)[labels]
    batches = rng.choice(len(labels), (CLASSIFIER_UPDATES, CLASSIFIER_BATCH), p=weights / weights.sum())
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, CLASSIFIER_UPDATES))

    @jax.jit
    def fit(classifier: Perceptron, inputs: Array, labels: Array, batches: Array) -> Perceptron:
        def loss(classifier: Perceptron, rows: Array) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(classifier(inputs[rows].T).T, labels[rows]).mean()

        def descend(carry: tuple[Perceptron, Any], rows: Array) -> tuple[tuple[Perceptron, Any], None]:
            changes, statistics = optimiser.update(jax.grad(loss)(carry[0], rows), carry[1])
            return (optax.apply_updates(carry[0], changes), statistics), None

        return jax.lax.scan(descend, (classifier, optimiser.init(classifier)), batches)[0][0]

    return fit(Perceptron(inputs.shape[1], CLASSIFIER_WIDTH, 1, classes, rng), inputs, labels, batches)
