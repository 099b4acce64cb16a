"""Distributions over [features, batch] arrays. Log-probabilities and entropies are summed over the features."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reverie.core.layers import Activations, sigmoid, split_rows

PerExample: TypeAlias = Float[Array, " batch"]


def symlog(x: Array) -> Array:
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def draw_classes(probs: Float[Array, "variables classes batch"], key: PRNGKeyArray) -> Int[Array, "variables batch"]:
    """Sample by inverting the cumulative distribution: one random number per variable, not one per class."""
    variables, _, batch = probs.shape
    uniform = jax.random.uniform(key, (variables, 1, batch))
    return jnp.sum(jnp.cumsum(probs[:, :-1], 1) <= uniform, 1)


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
        return one_hot(draw_classes(self.probs, key), self.probs.shape[1])

    def mode(self) -> Activations:
        return one_hot(self.probs.argmax(1), self.probs.shape[1])

    def log_prob(self, value: Activations) -> PerExample:
        return jnp.sum(value * self.log_probs.reshape(value.shape), 0)

    def entropy(self) -> PerExample:
        return -jnp.sum(self.probs * self.log_probs, (0, 1))

    def kl(self, other: "Categorical") -> PerExample:
        return jnp.sum(self.probs * (self.log_probs - other.log_probs), (0, 1))


def categoricals(logits: Activations, classes: Sequence[int]) -> list[Categorical]:
    """Variables with any numbers of classes, as one `Categorical` for each run of equal numbers."""
    runs = [(count, count * len(list(run))) for count, run in groupby(classes)]
    parts = split_rows(logits, [width for _, width in runs])
    return [Categorical(part, count) for part, (count, _) in zip(parts, runs, strict=True)]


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

    def log_prob(self, value: Activations) -> PerExample:
        values = split_rows(value, [part.width for part in self.parts])
        return jnp.stack([part.log_prob(value) for part, value in zip(self.parts, values, strict=True)]).sum(0)

    def entropy(self) -> PerExample:
        return jnp.stack([part.entropy() for part in self.parts]).sum(0)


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
        """The sum of the cross-entropies against each target, which share one normalisation."""
        weights = jax.lax.stop_gradient(sum(self._encode(target) for target in targets))
        return len(targets) * jax.nn.logsumexp(self.logits, 0) - jnp.sum(weights * self.logits, 0)

    def _encode(self, target: PerExample) -> Float[Array, "bins batch"]:
        bins, middle = self.bins, len(self.logits) // 2
        below = jnp.clip(jnp.floor(symlog(target) * (middle / self.limit)) + middle, 0, len(bins) - 2).astype(int)
        share = jnp.clip((target - bins[below]) / (bins[below + 1] - bins[below]), 0, 1)
        # Without the barrier the compiler repeats the two lines above for every bin.
        below, share = jax.lax.optimization_barrier((below, share))
        index = jnp.arange(len(bins))[:, None]
        return jnp.where(index == below, 1 - share, jnp.where(index == below + 1, share, 0))
