"""STORM's image encoder and decoder: 4x4 convolutions of stride 2, with batch norm.

Maps are [channels, height, width, batch], so a convolution is one matrix product on patches, a norm reduces along
contiguous memory, and the last map flattens into activations as it is.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from reverie.core.codecs import IMAGE_STRIDE
from reverie.core.layers import Activations, Rng, constant, product
from reverie.online.storm.layers import uniform

Maps: TypeAlias = Float[Array, "channels height width batch"]
Kernel: TypeAlias = Float[Array, "coarse_channels 16*fine_channels"]
"""Its columns are ordered as (row, column, channel) of the 4x4 patch at the finer resolution."""


class Statistics(NamedTuple):
    mean: Float[Array, " channels"]
    variance: Float[Array, " channels"]


def patches(maps: Maps) -> Activations:
    """The 4x4 patch at every second pixel, with one pixel of zeros around the maps."""
    channels, height, width, batch = maps.shape
    rows, columns = height // 2, width // 2
    cells = jnp.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0))).reshape(channels, rows + 1, 2, columns + 1, 2, batch)
    taps = [
        cells[:, row // 2 : row // 2 + rows, row % 2, column // 2 : column // 2 + columns, column % 2]
        for row in range(4)
        for column in range(4)
    ]
    return jnp.concatenate(taps).reshape(16 * channels, -1)


def overlaid(columns: Activations, rows: int, batch: int) -> Maps:
    """The transpose of `patches`: each patch added in at its place."""
    taps = columns.reshape(2, 2, 2, 2, len(columns) // 16, rows, -1, batch).transpose(0, 2, 4, 5, 1, 6, 3, 7)
    untouched = (0, 0)
    cells = sum(
        jnp.pad(taps[row, column], (untouched, (row, 1 - row), untouched, (column, 1 - column), untouched, untouched))
        for row in range(2)
        for column in range(2)
    )
    return jnp.reshape(cells, (len(columns) // 16, 2 * rows + 2, -1, batch))[:, 1:-1, 1:-1]


def halved(kernel: Kernel, maps: Maps) -> Maps:
    _, height, width, batch = maps.shape
    return product(kernel, patches(maps)).reshape(-1, height // 2, width // 2, batch)


def doubled(kernel: Kernel, maps: Maps) -> Maps:
    """The transposed convolution."""
    return overlaid(product(kernel.T, maps.reshape(len(maps), -1)), maps.shape[1], maps.shape[3])


def as_maps(images: UInt8[Array, "batch height width channels"]) -> Maps:
    return images.transpose(3, 1, 2, 0) / 255


class BatchNormReLU(eqx.Module):
    gain: Float[Array, " channels"]
    offset: Float[Array, " channels"]

    def __init__(self, channels: int) -> None:
        self.gain, self.offset = constant(1, channels), constant(0, channels)

    def __call__(self, maps: Maps, running: Statistics | None) -> tuple[Maps, Statistics]:
        """Without `running` statistics it uses the batch's, and returns those with their variance unbiased."""
        x = maps.reshape(len(maps), -1).astype(jnp.float32)
        mean, variance = used = running or Statistics(x.mean(1), x.var(1))
        scale = self.gain * jax.lax.rsqrt(variance + 1e-5)
        x = jax.nn.relu((x - mean[:, None]) * scale[:, None] + self.offset[:, None])
        measured = running or used._replace(variance=variance * (x.shape[1] / max(1, x.shape[1] - 1)))
        return x.reshape(maps.shape).astype(maps.dtype), measured


def initial_statistics(norms: Sequence[BatchNormReLU]) -> list[Statistics]:
    return [Statistics(constant(0, len(norm.gain)), constant(1, len(norm.gain))) for norm in norms]


def channel_counts(shape: tuple[int, int, int], base: int) -> list[int]:
    return [shape[2], base, 2 * base, 4 * base, 8 * base]


def embedding_width(shape: tuple[int, int, int], base: int) -> int:
    return shape[0] * shape[1] // IMAGE_STRIDE**2 * 8 * base


class ImageEncoder(eqx.Module):
    kernels: tuple[Kernel, ...]
    norms: tuple[BatchNormReLU, ...]

    def __init__(self, shape: tuple[int, int, int], base: int, rng: Rng) -> None:
        stages = list(pairwise(channel_counts(shape, base)))
        self.kernels = tuple(uniform(rng, 16 * fine, coarse, 16 * fine) for fine, coarse in stages)
        self.norms = tuple(BatchNormReLU(coarse) for _, coarse in stages)

    def __call__(
        self, images: Array, dtype: DTypeLike, running: Sequence[Statistics] | None
    ) -> tuple[Activations, list[Statistics]]:
        x, measured = as_maps(images).astype(dtype), []
        for index, (kernel, norm) in enumerate(zip(self.kernels, self.norms, strict=True)):
            x, statistics = norm(halved(kernel, x), running[index] if running else None)
            measured.append(statistics)
        return x.reshape(-1, len(images)), measured


class ImageDecoder(eqx.Module):
    from_z: Float[Array, "outputs inputs"]
    norms: tuple[BatchNormReLU, ...]
    kernels: tuple[Kernel, ...]
    bias: Float[Array, " channels"]
    rows: int = eqx.field(static=True)

    def __init__(self, shape: tuple[int, int, int], latent_width: int, base: int, rng: Rng) -> None:
        stages = list(pairwise(channel_counts(shape, base)))[::-1]
        self.from_z = uniform(rng, latent_width, embedding_width(shape, base), latent_width)
        self.norms = tuple(BatchNormReLU(coarse) for _, coarse in stages)
        self.kernels = tuple(uniform(rng, 16 * fine, coarse, 16 * fine) for fine, coarse in stages)
        self.bias, self.rows = uniform(rng, 16 * shape[2], shape[2]), shape[0] // IMAGE_STRIDE

    def __call__(self, z: Activations) -> tuple[Maps, list[Statistics]]:
        """Pixel values on a scale of 0 to 1, using the batch's statistics."""
        x, measured = product(self.from_z, z).reshape(len(self.kernels[0]), self.rows, -1, z.shape[1]), []
        for norm, kernel in zip(self.norms, self.kernels, strict=True):
            x, statistics = norm(x, None)
            x = doubled(kernel, x)
            measured.append(statistics)
        return x.astype(jnp.float32) + self.bias[:, None, None, None], measured
