"""Distributions over [features, batch] arrays. Log-probabilities and entropies are summed over the features."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reverie.core.layers import Activations, sigmoid, split_rows, with_value
from reverie.core.layouts import ActionLayout

type PerExample = Float[Array, " batch"]
UNIFORM_MIX = 0.01
"""The uniform share of every latent variable, which keeps its KL finite."""


def symlog(x: Array) -> Array:
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: Array) -> Array:
    return jnp.sign(x) * jnp.expm1(jnp.abs(x))


def draw_classes(
    probs: Float[Array, "variables classes batch"], uniform: Float[Array, "variables batch"]
) -> Int[Array, "variables batch"]:
    """Sample by inverting the cumulative distribution: one random number per variable, not one per class."""
    if probs.shape[1] < 16:
        return jnp.sum(jnp.cumsum(probs[:, :-1], 1) <= uniform[:, None], 1)
    below = np.tri(probs.shape[1] - 1, probs.shape[1], dtype=np.float32)  # a long cumsum is slow on a CPU
    return jnp.sum(jnp.matmul(below, probs, precision="highest") <= uniform[:, None], 1)


def one_hot(indices: Int[Array, "variables batch"], classes: int) -> Activations:
    return jax.nn.one_hot(indices, classes, axis=1).reshape(-1, indices.shape[-1])


class Categorical(eqx.Module):
    """Independent variables with equally many classes. A value is their one-hot vectors, end to end."""

    probs: Float[Array, "variables classes batch"]
    log_probs: Float[Array, "variables classes batch"]

    def __init__(self, logits: Activations, classes: int, uniform_mix: float = 0.0) -> None:
        logits = logits.astype(jnp.float32).reshape(-1, classes, logits.shape[-1])
        self.probs = (1 - uniform_mix) * jax.nn.softmax(logits, 1) + uniform_mix / classes
        self.log_probs = jnp.log(self.probs) if uniform_mix else jax.nn.log_softmax(logits, 1)

    @property
    def width(self) -> int:
        return self.probs.shape[0] * self.probs.shape[1]

    def sample(self, key: PRNGKeyArray) -> Activations:
        return self.sample_with(jax.random.uniform(key, self.probs.shape[::2]))

    def sample_with(self, uniform: Float[Array, "variables batch"]) -> Activations:
        """For a long scan of small steps, whose random numbers are much cheaper drawn all at once."""
        return one_hot(draw_classes(self.probs, uniform), self.probs.shape[1])

    def mode(self) -> Activations:
        return one_hot(self.probs.argmax(1), self.probs.shape[1])

    def log_prob(self, value: Activations) -> PerExample:
        return jnp.sum(value * self.log_probs.reshape(value.shape), 0)

    def entropy(self) -> PerExample:
        return -jnp.sum(self.probs * self.log_probs, (0, 1))

    def kl(self, other: Categorical) -> PerExample:
        return jnp.sum(self.probs * (self.log_probs - other.log_probs), (0, 1))

    def straight_through(self, value: Activations) -> Activations:
        """`value`, with the gradient of the probabilities."""
        return with_value(self.probs.reshape(value.shape), value)


def split_kl(posterior: Categorical, prior: Categorical) -> tuple[PerExample, PerExample]:
    """The dynamics term KL[sg(q) ‖ p] and the representation term KL[q ‖ sg(p)]."""
    return jax.lax.stop_gradient(posterior).kl(prior), posterior.kl(jax.lax.stop_gradient(prior))


class Masked(Categorical):
    """Its impossible classes are never drawn, whereas a cumulative sum may round towards one."""

    def sample(self, key: PRNGKeyArray) -> Activations:
        return one_hot(jax.random.categorical(key, self.log_probs, 1), self.probs.shape[1])


def categoricals(
    logits: Activations, classes: Sequence[int], kind: type[Categorical] = Categorical
) -> list[Categorical]:
    """Variables with any numbers of classes, as one `Categorical` for each run of equal numbers."""
    runs = [(count, count * len(list(run))) for count, run in groupby(classes)]
    parts = split_rows(logits, [width for _, width in runs])
    return [kind(part, count) for part, (count, _) in zip(parts, runs, strict=True)]


class Normal(eqx.Module):
    """Independent Gaussians. Samples are not squashed."""

    mean: Activations
    std: Activations

    @property
    def width(self) -> int:
        return len(self.mean)

    def sample(self, key: PRNGKeyArray) -> Activations:
        return self.mean + self.std * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Activations:
        return self.mean

    def log_prob(self, value: Activations) -> PerExample:
        z = (value - self.mean) / self.std
        return -jnp.sum(0.5 * z * z + jnp.log(self.std) + 0.5 * math.log(2 * math.pi), 0)

    def entropy(self) -> PerExample:
        return jnp.sum(jnp.log(self.std) + 0.5 * math.log(2 * math.pi * math.e), 0)


def bounded_normal(raw_mean: Activations, raw_std: Activations) -> Normal:
    """With a mean in (-1, 1) and a standard deviation in (0.1, 1)."""
    return Normal(jnp.tanh(raw_mean.astype(jnp.float32)), 0.1 + 0.9 * sigmoid(raw_std.astype(jnp.float32) + 2))


class Joint(eqx.Module):
    """Independent distributions whose values lie end to end."""

    parts: Sequence[Categorical | Normal]

    def sample(self, key: PRNGKeyArray) -> Activations:
        keys = jax.random.split(key, len(self.parts)) if len(self.parts) > 1 else [key]
        return jnp.concatenate([part.sample(key) for part, key in zip(self.parts, keys, strict=True)])

    def mode(self) -> Activations:
        return jnp.concatenate([part.mode() for part in self.parts])

    def choose(self, key: PRNGKeyArray, greedy: Any) -> Activations:
        return jnp.where(greedy, self.mode(), self.sample(key))

    def summed(self, measure: Callable[[Any, Activations], PerExample], value: Activations) -> PerExample:
        """`measure` of each part and its share of `value`, added up."""
        values = split_rows(value, [part.width for part in self.parts])
        return jnp.stack([measure(*pair) for pair in zip(self.parts, values, strict=True)]).sum(0)

    def log_prob(self, value: Activations) -> PerExample:
        return self.summed(lambda part, share: part.log_prob(share), value)

    def entropy(self) -> PerExample:
        return jnp.stack([part.entropy() for part in self.parts]).sum(0)


def action_distribution(
    layout: ActionLayout,
    reals: Normal | None,
    logits: Activations | None,
    allowed: Bool[Array, "classes *batch"] | None,
) -> Joint:
    parts: list[Categorical | Normal] = [reals] if layout.reals and reals else []
    if layout.classes and logits is not None:
        logits = logits if allowed is None else jnp.where(allowed, logits.astype(jnp.float32), -1e9)
        parts += categoricals(logits, layout.classes, Categorical if allowed is None else Masked)
    return Joint(parts)


class TwoHot(eqx.Module):
    """A scalar as a distribution over an odd number of bins at symexp(-limit), ..., symexp(limit).

    Targets are interpolated, and the mean is taken, in raw units.
    """

    logits: Float[Array, "bins batch"]
    limit: float = eqx.field(static=True, default=20.0)

    @property
    def bins(self) -> Float[Array, " bins"]:
        positive = np.expm1(np.linspace(0, self.limit, len(self.logits) // 2 + 1))
        return jnp.asarray(np.concatenate([-positive[:0:-1], positive]), jnp.float32)

    def mean(self) -> PerExample:
        middle = len(self.logits) // 2
        weights = jnp.exp(self.logits - self.logits.max(0))
        # Mirrored bins cancel first. The outermost are ±4.85e8, so any other order leaves a large rounding error.
        excess = weights[middle + 1 :] - weights[:middle][::-1]
        return jnp.sum(excess * self.bins[middle + 1 :, None], 0) / weights.sum(0)

    def loss(self, *targets: PerExample) -> PerExample:
        """The sum of the cross-entropies against each target."""
        bins, places = self.bins, []
        for target in targets:
            below, _ = symlog_place(target, len(bins), self.limit)
            places.append((below, (target - bins[below]) / (bins[below + 1] - bins[below])))
        return two_hot_loss(self.logits, places)


class SymlogTwoHot(eqx.Module):
    """STORM's scheme: targets are interpolated, and the mean is taken, in symlog space."""

    logits: Float[Array, "bins batch"]
    limit: float = eqx.field(static=True, default=20.0)

    def mean(self) -> PerExample:
        weights = jnp.exp(self.logits - self.logits.max(0))
        bins = np.linspace(-self.limit, self.limit, len(self.logits), dtype=np.float32)
        return symexp(jnp.sum(weights * bins[:, None], 0) / weights.sum(0))

    def loss(self, *targets: PerExample) -> PerExample:
        """The sum of the cross-entropies against each target."""
        return two_hot_loss(self.logits, [symlog_place(target, len(self.logits), self.limit) for target in targets])


def symlog_place(target: PerExample, bins: int, limit: float) -> tuple[Int[Array, " batch"], PerExample]:
    """The bin below symlog(`target`), of bins evenly spaced within ±`limit`, and how far it lies towards the next."""
    middle = (bins - 1) / 2
    place = symlog(target) * (middle / limit) + middle % 1
    below = jnp.clip(jnp.floor(place) + middle // 1, 0, bins - 2)
    return below.astype(int), place - (below - middle // 1)


def two_hot_loss(logits: Float[Array, "bins batch"], places: Sequence[tuple[Array, Array]]) -> PerExample:
    """The cross-entropies against each (lower bin, share of the upper bin), summed. They share one normalisation."""
    index = jnp.arange(len(logits))[:, None]

    def weights(below: Array, share: Array) -> Array:
        # Without the barrier the compiler finds the place again for every bin.
        below, share = jax.lax.optimization_barrier((below, jnp.clip(jax.lax.stop_gradient(share), 0, 1)))
        return jnp.where(index == below, 1 - share, jnp.where(index == below + 1, share, 0))

    return len(places) * jax.nn.logsumexp(logits, 0) - jnp.sum(sum(weights(*place) for place in places) * logits, 0)
