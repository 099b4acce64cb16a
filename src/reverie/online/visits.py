"""How often the agent has seen something like a step, estimated from replayed batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from reverie.core.layers import Activations, constant
from reverie.core.layouts import ObservationLayout
from reverie.core.sharding import by_row
from reverie.envs.stream import Step
from reverie.online.vectors import vector_inputs

BINS = 10
"""Over the range that an entry has shown so far."""
WRAP = 16
"""Bins are numbered modulo this, so that they only widen when a range grows at one end, and are not renumbered."""
PLANES = 16
IMAGE_SIDE = 16
MEMORY = 16
"""Frequencies are averaged over about the latest 1/MEMORY of all batches, so they follow replay as it grows."""
STEPS_PER_BATCH = 8
"""Each update counts as this many steps, whatever the train ratio. The defaults take 4 to 8 new steps per update."""


class Histograms(NamedTuple):
    """Several views of a step, each of which puts it into one cell."""

    shares: Float[Array, "views cells"]
    jumps: Float[Array, " views"]
    """How often a step changes the cell. A sequence's first step never does, so even noise stays below 1."""

    @classmethod
    def empty(cls, views: int, cells: int) -> Histograms:
        return cls(constant(0, views, cells), constant(0, views))

    def towards(self, cells: Int[Array, "views time batch"], rate: Array) -> Histograms:
        flat = cells.reshape(len(cells), -1)
        shares = jax.vmap(lambda row: jnp.bincount(row, length=self.shares.shape[1]))(flat) / flat.shape[1]
        jumps = jnp.sum(cells[:, 1:] != cells[:, :-1], (1, 2)) / flat.shape[1]
        return Histograms(self.shares + rate * (shares - self.shares), self.jumps + rate * (jumps - self.jumps))

    def familiarity(self, cells: Int[Array, "views time batch"]) -> Float[Array, "time batch"]:
        """The frequency of the rarest cell, over all views.

        Noise changes its cell at almost every step. The more a view does so, the nearer to 1 its frequencies are
        taken to be, so that even the tails of noise look familiar.
        """
        shares = jax.lax.optimization_barrier(self.shares ** (1 - self.jumps[:, None] ** 2))
        return jax.vmap(lambda row, index: row.at[index].get(mode="promise_in_bounds"))(shares, cells).min(0)


class Visits(NamedTuple):
    """Each entry is counted alone, and all together on random planes, where a new combination shows."""

    origin: Float[Array, "entries 1"]
    low: Float[Array, "entries 1"]
    """Relative to the origin, which is the first step."""
    high: Float[Array, "entries 1"]
    alone: Histograms
    together: Histograms
    batches: Float[Array, ""]

    @classmethod
    def empty(cls, layout: ObservationLayout) -> Visits:
        width = 1 + layout.vector_width + (IMAGE_SIDE**2 * layout.image[2] if layout.image else 0)
        origin, low, high = (constant(0, width, 1) for _ in range(3))
        return cls(origin, low, high, Histograms.empty(width, WRAP), Histograms.empty(PLANES, WRAP**2), constant(0))

    def counted(self, steps: Step, layout: ObservationLayout, fair: int) -> tuple[Visits, Float[Array, "time batch"]]:
        """Also the counts of `steps`, which are [time, batch, ...]. The first `fair` sequences are added."""
        shape, x = steps.reward.shape, entries(by_row(steps), layout)
        origin = jnp.where(self.batches > 0, self.origin, x[:, :1])
        x = x - origin
        low, high = jnp.minimum(self.low, x.min(1, keepdims=True)), jnp.maximum(self.high, x.max(1, keepdims=True))
        places = x * (BINS / jnp.maximum(high - low, 1e-6))

        rng = np.random.default_rng(0)
        directions = rng.standard_normal((2 * PLANES, len(x)), np.float32)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        rows, columns = jnp.split(bins(jnp.matmul(directions, places) + rng.random((2 * PLANES, 1), np.float32)), 2)
        alone, together = (cells.reshape(-1, *shape) for cells in (bins(places + 0.5), WRAP * rows + columns))

        shares = jnp.minimum(self.alone.familiarity(alone), self.together.familiarity(together))
        rate = (MEMORY + 1) / (self.batches + MEMORY + 1)
        histograms = self.alone.towards(alone[..., :fair], rate), self.together.towards(together[..., :fair], rate)
        return Visits(origin, low, high, *histograms, self.batches + 1), STEPS_PER_BATCH * self.batches * shares


def bins(places: Array) -> Array:
    return jax.lax.optimization_barrier(jnp.floor(places).astype(int) & (WRAP - 1))


def entries(steps: Step, layout: ObservationLayout) -> Activations:
    """The reward is one of them, so a rare reward can be novel even in a familiar state."""
    parts = [steps.reward[None]] + ([vector_inputs(steps.observation, layout)] if layout.vector_width else [])
    if layout.image:
        height, width, channels = layout.image
        blocks = steps.observation["image"].reshape(-1, IMAGE_SIDE, height // IMAGE_SIDE, width * channels)
        rows = jax.lax.optimization_barrier(blocks.sum(2, jnp.float32))
        parts.append(rows.reshape(len(rows), IMAGE_SIDE**2, -1, channels).sum(2).reshape(len(rows), -1).T)
    return jnp.concatenate(parts)
