"""Latent states back to observations, and the reconstruction losses."""

from itertools import pairwise

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from reverie.core.convolutions import Conv, Images
from reverie.core.distributions import PerExample
from reverie.core.images import IMAGE_STRIDE
from reverie.core.layers import (
    Dense,
    Linear,
    NormAct,
    Rng,
    add_bias,
    block_product,
    constant,
    initial_kernel,
    sigmoid,
)
from reverie.core.layouts import Observations
from reverie.errors import ReverieError
from reverie.online.dreamer.config import DreamerConfig
from reverie.online.dreamer.encoder import CHANNEL_MULTIPLES
from reverie.online.dreamer.rssm import Latent


class ImageDecoder(eqx.Module):
    from_h: Float[Array, "blocks outputs inputs"]
    from_h_bias: Float[Array, " outputs"]
    from_z: tuple[Dense, Linear]
    merge: NormAct
    stages: tuple[tuple[Conv, NormAct], ...]
    out: Conv
    grid: tuple[int, int] = eqx.field(static=True)

    def __init__(self, shape: tuple[int, int, int], config: DreamerConfig, rng: Rng, frames: np.ndarray | None) -> None:
        widths = [config.conv_channels * multiple for multiple in reversed(CHANNEL_MULTIPLES)]
        blocks, size = config.blocks, config.recurrent_size
        if widths[0] % blocks:
            raise ReverieError(
                f"4 x conv_channels ({widths[0]}) is not a multiple of blocks ({blocks}). Change either."
            )
        self.grid = (shape[0] // IMAGE_STRIDE, shape[1] // IMAGE_STRIDE)
        units = self.grid[0] * self.grid[1] * widths[0]
        self.from_h = initial_kernel(rng, (blocks, units // blocks, size // blocks), size)
        self.from_h_bias = constant(0, units)
        hidden = 2 * config.width
        self.from_z = (Dense(config.latents * config.classes, hidden, rng), Linear(hidden, units, rng))
        self.merge = NormAct(widths[0])
        self.stages = tuple((Conv(inputs, outputs, rng), NormAct(outputs)) for inputs, outputs in pairwise(widths))
        out = Conv(widths[-1], shape[2], rng)
        if config.start_at_mean_colour and frames is not None:
            # Otherwise every layer is first recruited to paint the background, and at a high learning rate that
            # can leave the posterior blind to the image for thousands of updates.
            colour = np.clip(frames.mean((0, 1, 2)) / 255, 0.005, 0.995).astype(np.float32)
            out = eqx.tree_at(lambda conv: conv.bias, out, np.log(colour / (1 - colour)))
        self.out = out

    def __call__(self, state: Latent) -> Images:
        """The logits of pixel values in [0, 1]."""
        batch, blocks = state.h.shape[-1], len(self.from_h)
        from_h = add_bias(block_product(self.from_h, state.h), self.from_h_bias)
        # Each block makes the whole grid for its own share of the channels.
        from_h = from_h.reshape(blocks, *self.grid, -1, batch).transpose(4, 1, 2, 0, 3)
        from_z = self.from_z[1](self.from_z[0](state.z)).T
        x = self.merge(from_h.reshape(batch, *self.grid, -1) + from_z.reshape(batch, *self.grid, -1), axis=-1)
        for conv, norm in self.stages:
            x = norm(conv.after_upsampling(x), axis=-1)
        return self.out.after_upsampling(x).astype(jnp.float32)

    def loss(self, state: Latent, observations: Observations, kind: str) -> PerExample:
        logits, target = self(state), observations["image"] / 255
        if kind == "squared":
            return jnp.sum((sigmoid(logits) - target) ** 2, (1, 2, 3))
        return jnp.sum(optax.sigmoid_binary_cross_entropy(logits, target), (1, 2, 3))
