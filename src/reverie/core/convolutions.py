"""DreamerV3's 5x5 convolution stages, on [batch, height, width, channels].

Both stages can be computed at the lower of their two resolutions, with the four pixels of each 2x2 cell held as
channels and a 3x3 kernel that is a fixed linear map of the 5x5 one. Parameters and gradients are unchanged.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reverie.core.layers import Rng, constant, initial_kernel

type Images = Float[Array, "batch height width channels"]

# TAPS[p, c, q, k] is 1 where tap k, applied at pixel p of a cell, reads pixel q of neighbouring cell c.
TAPS = np.stack([np.eye(6, 5, -pixel, np.float32).reshape(3, 2, 5) for pixel in range(2)])
NARROW = 8
"""With fewer input channels than this, pooling too is faster on cells, although it takes more arithmetic."""


def to_cells(images: Array) -> Array:
    """[batch, 2h, 2w, c] to [batch, h, w, 4c], ordered as (row in cell, column in cell, channel)."""
    batch, height, width, _ = images.shape
    cells = images.reshape(batch, height // 2, 2, width // 2, -1).swapaxes(2, 3)
    return cells.reshape(batch, height // 2, width // 2, -1)


def from_cells(cells: Array) -> Array:
    batch, height, width, _ = cells.shape
    return cells.reshape(batch, height, width, 2, -1).swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, -1)


def convolve(images: Images, kernel: Array) -> Images:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel.astype(images.dtype), (1, 1), "SAME", dimension_numbers=layout)


class Conv(eqx.Module):
    kernel: Float[Array, "5 5 inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, rng: Rng) -> None:
        self.kernel = initial_kernel(rng, (5, 5, inputs, outputs), 25 * inputs)
        self.bias = constant(0, outputs)

    def then_pool(self, images: Images) -> Images:
        """The convolution, then 2x2 max-pooling."""
        batch, height, width, inputs = images.shape
        if inputs < NARROW:
            kernel = jnp.einsum("park,qbsl,klio->abrsipqo", TAPS, TAPS, self.kernel, precision="highest")
            cells = convolve(to_cells(images), kernel.reshape(3, 3, 4 * inputs, -1))
            pooled = cells.reshape(batch, height // 2, width // 2, 4, -1).max(3)
        else:
            pooled = convolve(images, self.kernel).reshape(batch, height // 2, 2, width // 2, 2, -1).max((2, 4))
        return pooled + self.bias.astype(images.dtype)

    def after_upsampling(self, images: Images) -> Images:
        """Nearest-neighbour 2x upsampling, then the convolution."""
        taps = TAPS.sum(2)  # all pixels of an upsampled cell are equal
        kernel = jnp.einsum("pak,qbl,klio->abipqo", taps, taps, self.kernel, precision="highest")
        cells = convolve(images, kernel.reshape(3, 3, images.shape[-1], -1))
        return from_cells(cells + jnp.tile(self.bias, 4).astype(images.dtype))
