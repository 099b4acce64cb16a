"""STORM's image encoder and decoder: four convolutions each, with batch norm."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from reverie.core.convolutions import Images
from reverie.core.images import IMAGE_STRIDE
from reverie.core.layers import Activations, Rng, constant, product
from reverie.online.storm.convolutions import Layer, doubling, halving, in_groups
from reverie.online.storm.layers import uniform
from reverie.online.storm.winograd import Kernel


class Statistics(NamedTuple):
    mean: Float[Array, " channels"]
    variance: Float[Array, " channels"]


def channel_means(maps: Images) -> Float[Array, " channels"]:
    """Images are summed first, which adds long runs of memory however few the channels are."""
    return maps.reshape(len(maps), -1).mean(0, jnp.float32).reshape(-1, maps.shape[3]).mean(0)


def along_rows(per_channel: Array, maps: Images) -> Array:
    return jnp.tile(per_channel, maps[0].size // len(per_channel))


def batch_statistics(maps: Images) -> Statistics:
    mean = channel_means(maps)
    centred = maps.reshape(len(maps), -1) - along_rows(mean, maps)
    return Statistics(mean, channel_means((centred * centred).reshape(maps.shape)))


def unbiased(statistics: Statistics, maps: Images) -> Statistics:
    count = maps.size // maps.shape[3]
    return statistics._replace(variance=statistics.variance * (count / max(1, count - 1)))


class BatchNormReLU(eqx.Module):
    gain: Float[Array, " channels"]
    offset: Float[Array, " channels"]

    def __init__(self, channels: int) -> None:
        self.gain, self.offset = constant(1, channels), constant(0, channels)

    def __call__(self, statistics: Statistics, maps: Images) -> Images:
        scale = self.gain * jax.lax.rsqrt(statistics.variance + 1e-5)
        x = maps.reshape(len(maps), -1) * along_rows(scale, maps) + along_rows(
            self.offset - scale * statistics.mean, maps
        )
        return jax.nn.relu(x).reshape(maps.shape).astype(maps.dtype)


def initial_statistics(norms: Sequence[BatchNormReLU]) -> list[Statistics]:
    return [Statistics(constant(0, len(norm.gain)), constant(1, len(norm.gain))) for norm in norms]


def stages(channels: int, base: int) -> list[tuple[int, int]]:
    """The channels on the fine and the coarse side of each convolution."""
    return list(pairwise([channels, base, 2 * base, 4 * base, 8 * base]))


def embedding_width(shape: tuple[int, int, int], base: int) -> int:
    return shape[0] * shape[1] // IMAGE_STRIDE**2 * 8 * base


def transposed(matrix: Array) -> Array:
    """Kept apart from the products on either side, which it would otherwise send down a slow path."""
    return optimization_barrier(optimization_barrier(matrix).T)


def chained(*layers: Layer) -> Layer:
    return lambda x: reduce(lambda x, layer: layer(x), layers, x)


class ImageEncoder(eqx.Module):
    kernels: tuple[Kernel, ...]
    norms: tuple[BatchNormReLU, ...]

    def __init__(self, channels: int, base: int, rng: Rng) -> None:
        self.kernels = tuple(uniform(rng, 16 * fine, 4, 4, fine, coarse) for fine, coarse in stages(channels, base))
        self.norms = tuple(BatchNormReLU(coarse) for _, coarse in stages(channels, base))

    def __call__(
        self, images: UInt8[Array, "batch side side channels"], dtype: DTypeLike, running: Sequence[Statistics] | None
    ) -> tuple[Activations, list[Statistics]]:
        """Without `running` statistics it uses the batch's, and returns those too."""
        x, measured = images, []
        pending: Layer = lambda x: (x / 255).astype(dtype)  # noqa: E731
        for index, (kernel, norm) in enumerate(zip(self.kernels, self.norms, strict=True)):
            side = images.shape[1] >> index
            pending = partial(in_groups, chained(pending, halving(kernel.astype(dtype), side)), side)
            if running:  # nothing depends on the whole batch, so no layer's maps are ever all held at once
                pending = chained(pending, partial(norm, running[index]))
            else:
                statistics = batch_statistics(x := pending(x))
                pending = partial(norm, statistics)
                measured.append(unbiased(statistics, x))
        return transposed(pending(x).reshape(len(images), -1)), measured


class ImageDecoder(eqx.Module):
    from_z: Float[Array, "outputs inputs"]
    norms: tuple[BatchNormReLU, ...]
    kernels: tuple[Kernel, ...]
    bias: Float[Array, " channels"]
    side: int = eqx.field(static=True)

    def __init__(self, shape: tuple[int, int, int], latent_width: int, base: int, rng: Rng) -> None:
        self.from_z = uniform(rng, latent_width, embedding_width(shape, base), latent_width)
        self.norms = tuple(BatchNormReLU(coarse) for _, coarse in stages(shape[2], base)[::-1])
        self.kernels = tuple(
            uniform(rng, 16 * fine, 4, 4, fine, coarse) for fine, coarse in stages(shape[2], base)[::-1]
        )
        self.bias, self.side = uniform(rng, 16 * shape[2], shape[2]), shape[0] // IMAGE_STRIDE

    def __call__(self, z: Activations, running: Sequence[Statistics] = ()) -> tuple[Images, list[Statistics]]:
        """Pixel values on a scale of 0 to 1, and the batch's statistics, which it uses if none are `running`."""
        x, measured = transposed(product(self.from_z, z)).reshape(z.shape[1], self.side, self.side, -1), []
        for index, (norm, kernel) in enumerate(zip(self.norms, self.kernels, strict=True)):
            statistics, side = running[index] if running else batch_statistics(x), 2 * x.shape[1]
            measured.append(unbiased(statistics, x))
            x = in_groups(chained(partial(norm, statistics), doubling(kernel.astype(x.dtype), side)), side, x)
        return x.astype(jnp.float32) + self.bias, measured
