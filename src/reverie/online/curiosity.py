"""Optimism about the reward of unfamiliar states, for any agent that imagines.

The bonus has a head, a critic and an optimiser of its own, on detached features. Only the actor's loss is changed,
so the bonus is in no target of the model or the critic. It also ranks steps for replay's `Frontier`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from reverie.core.layers import Activations, Head, Rng, by_column, constant, first_products
from reverie.core.layouts import ObservationLayout
from reverie.core.loops import each
from reverie.core.returns import ReturnRange, lambda_returns
from reverie.core.trees import host_zeros
from reverie.envs.stream import Step
from reverie.online.algorithm import Scalar
from reverie.online.balance import Rewards
from reverie.online.behaviour import Pull
from reverie.online.frontier import fair_share
from reverie.online.visits import Visits

WIDTH, DISCOUNT, LAMBDA = 32, 0.99, 0.95
VALUE_STRIDE = 4
OPTIMISER = optax.adam(2e-3)
KNOWN = 100
"""Past this many visits, the bonus falls faster than their root."""


class Heads(NamedTuple):
    log_bonus: Head
    value: Head

    @classmethod
    def initial(cls, features: int, rng: Rng) -> Heads:
        return cls(*(Head(features, WIDTH, 1, 1, rng, scale=0.0) for _ in cls._fields))


class Replayed(NamedTuple):
    steps: Step
    """As [time, batch, ...]."""
    features: Activations
    """Those of the inferred states, in time-major columns."""
    layout: ObservationLayout


class Imagined(NamedTuple):
    states: Any
    """Row t holds s_t."""
    final: Any
    features: Callable[[Any], Activations]
    discounts: Float[Array, "time batch"]
    """Those of arriving in s_{t+1}."""
    weights: Float[Array, "time batch"]
    return_range: ReturnRange
    """Of the task's own returns."""


class Curiosity(NamedTuple):
    visits: Visits
    weights: Float[Array, " weights"]
    """The heads', as one array. Each array in the state costs time at every update, however small it is."""
    optimiser: optax.OptState
    mean_bonus: Scalar
    """It is subtracted, or staying alive would be a reward in itself."""
    return_range: ReturnRange
    rewards: Rewards

    @classmethod
    def initial(cls, layout: ObservationLayout, features: int) -> Curiosity:
        flat: Any = np.concatenate(jax.tree.leaves(Heads.initial(features, np.random.default_rng(0))), axis=None)
        statistics = constant(1), ReturnRange(constant(0), constant(0)), Rewards.unseen()
        return cls(Visits.empty(layout), flat, host_zeros(OPTIMISER.init, flat), *statistics)

    def updated(self, real: Replayed, imagined: Imagined, beta: Scalar) -> Findings:
        fair = fair_share(real.steps.reward.shape[1])
        visits, counts = self.visits.counted(real.steps, real.layout, fair)
        bonus = jax.lax.rsqrt(1 + counts) / (1 + counts / KNOWN)
        mean_bonus = optax.incremental_update(bonus[:, :fair].mean(), self.mean_bonus, 0.05)

        heads = ravel_pytree(Heads.initial(len(real.features), None))[1](self.weights)
        returns, values = appraised(heads, imagined, mean_bonus)
        bonus_gradient = jax.grad(bonus_loss)(heads.log_bonus, real.features, bonus.ravel())
        gradients, _ = ravel_pytree(Heads(bonus_gradient, jax.grad(value_loss)(heads.value, imagined, returns)))
        changes, optimiser = OPTIMISER.update(gradients, self.optimiser)
        return_range = self.return_range.updated(returns)
        advantages = (returns - values) / return_range.scale
        advantages -= jnp.sum(imagined.weights * advantages) / jnp.maximum(1, imagined.weights.sum())

        rewards = self.rewards.updated(jax.tree.map(lambda x: x[:, :fair], real.steps))
        weight = beta * rewards.share_of_beta(imagined.return_range)
        metrics = {"optimism/bonus": mean_bonus, "optimism/beta": weight}
        metrics["optimism/bonus_gradient_norm"] = optax.tree.norm(gradients)
        state = Curiosity(visits, self.weights + changes, optimiser, mean_bonus, return_range, rewards)
        each_step = partial(jnp.full, len(returns))
        pull = Pull(
            advantages=weight * advantages,
            weight=each_step(weight),
            share_of_entropy=each_step(rewards.share_of_entropy(imagined.return_range)),
            gain=each_step(rewards.gain(imagined.return_range, beta)),
        )
        return Findings(state, pull, bonus * (beta > 0), metrics)


class Findings(NamedTuple):
    curiosity: Curiosity | None = None
    pull: Pull | None = None
    novelty: Float[Array, "time batch"] | None = None
    """Of each replayed step, for the frontier."""
    metrics: Mapping[str, Scalar] = {}


def bonus_loss(head: Head, features: Activations, bonus: Array) -> Scalar:
    """Poisson's: its optimum is the mean, as for a squared error, but small bonuses are told apart too."""
    logs = head(features)[0]
    return jnp.mean(jnp.exp(logs) - bonus * logs)


def value_loss(head: Head, imagined: Imagined, returns: Array) -> Scalar:
    """Neighbouring steps teach much the same, so only a few are used."""
    states, weights, targets = jax.tree.map(lambda x: x[::VALUE_STRIDE], (imagined.states, imagined.weights, returns))
    values = head(by_column(jax.vmap(imagined.features)(states)))[0]
    return jnp.mean(weights.ravel() * (values - targets.ravel()) ** 2)


def appraised(heads: Heads, imagined: Imagined, mean_bonus: Scalar) -> tuple[Array, Array]:
    """The λ-returns of the bonus, and its values."""

    def predicted(state: Any) -> Array:
        features = imagined.features(state)
        known = first_products([head.trunk for head in heads], features)
        return jnp.concatenate([head(features, product) for head, product in zip(heads, known, strict=True)])

    rows = jnp.concatenate([each(predicted, imagined.states), predicted(imagined.final)[None]])
    bonus, values = jnp.exp(jnp.minimum(0, rows[1:, 0])) - mean_bonus, rows[:, 1]
    return lambda_returns(bonus, DISCOUNT * imagined.discounts, values[1:], LAMBDA), values[:-1]
