"""The 4x4 convolution of stride 2 and its transpose, on [batch, height, width, channels]."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from reverie.core.convolutions import Images, from_cells, to_cells
from reverie.online.storm.winograd import Kernel, at_points, doubled_by_tiles, halved_by_tiles

type Layer = Callable[[Images], Images]
LAYOUT = ("NHWC", "HWIO", "NHWC")
NARROWEST = 16
"""With fewer channels, Winograd's transforms cost more than they save."""
PIXELS_AT_ONCE = 128 * 128


def cell_kernel(kernel: Kernel) -> Float[Array, "2 2 4*fine_channels coarse_channels"]:
    """With each 2x2 cell of pixels held as channels, the kernel is 2x2 and has no stride."""
    return kernel.reshape(2, 2, 2, 2, *kernel.shape[2:]).swapaxes(1, 2).reshape(2, 2, -1, kernel.shape[3])


def padded_cells(images: Images) -> Images:
    return to_cells(jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0))))


@jax.custom_vjp
def halved_by_cells(kernel: Kernel, images: Images) -> Images:
    return jax.lax.conv_general_dilated(
        padded_cells(images), cell_kernel(kernel), (1, 1), "VALID", dimension_numbers=LAYOUT
    )


@jax.custom_vjp
def doubled_by_cells(kernel: Kernel, images: Images) -> Images:
    flipped = cell_kernel(kernel)[::-1, ::-1].mT
    cells = jax.lax.conv_general_dilated(images, flipped, (1, 1), ((1, 1), (1, 1)), dimension_numbers=LAYOUT)
    return from_cells(cells)[:, 1:-1, 1:-1]


def kernel_gradient(fine: Images, coarse: Images) -> Kernel:
    """Of both layers, as one matrix product. As a convolution it can be fifty times slower on a CPU."""
    cells, (_, rows, columns, channels) = padded_cells(fine), coarse.shape
    patches = jnp.concatenate([cells[:, a : a + rows, b : b + columns] for a in (0, 1) for b in (0, 1)], 3)
    gradient = optimization_barrier(coarse.reshape(-1, channels).T) @ patches.reshape(-1, patches.shape[3])
    return optimization_barrier(gradient).T.reshape(2, 2, 2, 2, -1, channels).swapaxes(1, 2).reshape(4, 4, -1, channels)


halved_by_cells.defvjp(
    lambda *inputs: (halved_by_cells(*inputs), inputs),
    lambda inputs, gradient: (kernel_gradient(inputs[1], gradient), doubled_by_cells(inputs[0], gradient)),
)
doubled_by_cells.defvjp(
    lambda *inputs: (doubled_by_cells(*inputs), inputs),
    lambda inputs, gradient: (kernel_gradient(gradient, inputs[1]), halved_by_cells(inputs[0], gradient)),
)


def uses_tiles(kernel: Kernel, fine_side: int) -> bool:
    suits = jax.default_backend() == "cpu" and kernel.dtype == jnp.float32
    return suits and kernel.shape[2] >= NARROWEST and fine_side % 8 == 0


def halving(kernel: Kernel, side: int) -> Layer:
    """The convolution, for square images whose `side` is given."""
    return partial(halved_by_tiles, at_points(kernel)) if uses_tiles(kernel, side) else partial(halved_by_cells, kernel)


def doubling(kernel: Kernel, side: int) -> Layer:
    """Its transpose, for results with that `side`."""
    if uses_tiles(kernel, side):
        return partial(doubled_by_tiles, optimization_barrier(at_points(kernel).mT))
    return partial(doubled_by_cells, kernel)


def in_groups(layer: Layer, side: int, images: Images) -> Images:
    """On a CPU, `layer` takes a few images at a time, so that what it makes on the way stays in the cache."""
    size = math.gcd(len(images), max(16, PIXELS_AT_ONCE // side**2))
    if jax.default_backend() != "cpu" or 4 * size > len(images):
        return layer(images)
    results = jax.lax.map(jax.checkpoint(layer, prevent_cse=False), images.reshape(-1, size, *images.shape[1:]))
    return results.reshape(-1, *results.shape[2:])
