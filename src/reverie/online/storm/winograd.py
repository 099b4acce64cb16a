"""The 4x4 convolution of stride 2 by Winograd's minimal filtering, which is exact with 39% of the multiplications.

Along one axis, even pixels and odd pixels each meet two of the four taps, and F(4, 2) gets four outputs of such a
two-tap filter from five products. So a tile of 8x8 pixels becomes 5x5 points, at each of which the layer is one matrix
product. Each transform works along one axis, and `run` stands for whatever lies behind that axis in memory.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from reverie.core.convolutions import Images
from reverie.core.layers import product

type Kernel = Float[Array, "4 4 fine_channels coarse_channels"]

# F(4, 2) at the points 0, 1, -1, 1/2 and ∞: outputs = OUTPUTS.T @ ((TAPS @ taps) * (INPUTS @ inputs)).
POWERS = np.vander([0, 1, -1, 0.5], 5, increasing=True)
TAPS, OUTPUTS, VANDERMONDE = (np.vstack([POWERS[:, :n], np.eye(n)[-1]]).astype(np.float32) for n in (2, 4, 5))
INPUTS = np.linalg.inv(VANDERMONDE).T
# A tile's even pixels are inputs 0 to 3, with the next tile's first pixel as input 4. Its odd pixels are inputs 1 to
# 4, with the previous tile's last pixel as input 0. Both tables are [point, ..., parity].
OWN, BORROWED = np.stack([INPUTS[:, :4], INPUTS[:, 1:]], -1), INPUTS[:, [4, 0]]


def transposes(forward: Callable[[Array], Array], backward: Callable[[Array], Array]) -> tuple[Any, Any]:
    """Two linear maps, each as the other's gradient. Those that JAX would derive compile to slow loops."""

    def paired(function: Callable[[Array], Array], transpose: Callable[[Array], Array]) -> Any:
        linear = jax.custom_vjp(lambda x: optimization_barrier(function(x)))
        linear.defvjp(lambda x: (linear(x), None), lambda _, gradient: (optimization_barrier(transpose(gradient)),))
        return linear

    return paired(forward, backward), paired(backward, forward)


def total(terms: Iterable[Any]) -> Array:
    """As a chain of additions, which fuses into one loop. A reduction would not."""
    return reduce(add, terms)


def shifted(x: Array, by: int) -> Array:
    """Along axis 1, with zeros coming in."""
    return optimization_barrier(
        jax.lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (by, -by, 0), *[(0, 0, 0)] * (x.ndim - 2)])
    )


def pixels_to_points(x: Float[Array, "batch tiles 4 2 columns run"]) -> Float[Array, "5 batch tiles columns 2 run"]:
    borrowed = jnp.stack([shifted(x[:, :, 0, 0], -1), shifted(x[:, :, 3, 1], 1)], 3)
    terms = [(OWN[:, index], x[:, :, index].swapaxes(2, 3)) for index in range(4)] + [(BORROWED, borrowed)]
    return total(weights[:, None, None, None, :, None] * part for weights, part in terms)


def points_to_pixels(x: Float[Array, "5 batch tiles columns 2 run"]) -> Float[Array, "batch tiles 4 2 columns run"]:
    lent = [
        total(
            BORROWED[point, parity] * x[point, :, :, :, parity]
            for point in range(5)
            if abs(BORROWED[point, parity]) > 1e-6
        )
        for parity in (0, 1)
    ]
    first, last = np.eye(8, dtype=np.float32)[[0, 7]].reshape(2, 4, 2, 1, 1)
    own = total(OWN[point, :, :, None, None] * x[point].swapaxes(2, 3)[:, :, None] for point in range(5))
    return own + first * shifted(lent[0], 1)[:, :, None, None] + last * shifted(lent[1], -1)[:, :, None, None]


def points_to_outputs(x: Float[Array, "5 batch run"]) -> Float[Array, "batch 4 run"]:
    return total(OUTPUTS[point, :, None] * x[point, :, None] for point in range(5))


def outputs_to_points(x: Float[Array, "batch 4 run"]) -> Float[Array, "5 batch run"]:
    return total(OUTPUTS[:, index, None, None] * x[:, index] for index in range(4))


from_fine, to_fine = transposes(pixels_to_points, points_to_pixels)
to_coarse, from_coarse = transposes(points_to_outputs, outputs_to_points)


def at_points(kernel: Kernel) -> Float[Array, "25 4*fine_channels coarse_channels"]:
    by_parity = np.einsum("ra,pq->rpaq", TAPS, [[0, 1], [1, 0]]).reshape(5, 2, 4)  # even pixels meet taps 1 and 3
    mixing = np.einsum("rpk,cql->rcpqkl", by_parity, by_parity).reshape(100, 16).astype(np.float32)
    return optimization_barrier(product(jnp.asarray(mixing), kernel.reshape(16, -1)).reshape(25, -1, kernel.shape[3]))


def halved_by_tiles(weights: Array, images: Images) -> Images:
    batch, height, width, channels = images.shape
    rows, columns = height // 8, width // 8
    x = from_fine(optimization_barrier(images).reshape(-1, columns, 4, 2, 1, channels))
    x = from_fine(x.reshape(-1, rows, 4, 2, columns, 2 * channels))
    x = product(x.reshape(25, -1, 4 * channels), weights)
    x = to_coarse(x.reshape(5, 5 * batch * rows, -1))
    x = to_coarse(x.reshape(5, -1, weights.shape[2]))
    return x.reshape(batch, height // 2, width // 2, -1)


def doubled_by_tiles(weights: Array, images: Images) -> Images:
    """The transpose of `halved_by_tiles`, given the transposed weights."""
    batch, height, width, channels = images.shape
    rows, columns, fine = height // 4, width // 4, weights.shape[2] // 4
    x = from_coarse(optimization_barrier(images).reshape(-1, 4, channels))
    x = from_coarse(x.reshape(-1, 4, columns * channels))
    x = product(x.reshape(25, -1, channels), weights)
    x = to_fine(x.reshape(5, -1, rows, columns, 2, 2 * fine))
    x = to_fine(x.reshape(5, -1, columns, 1, 2, fine))
    return x.reshape(batch, 2 * height, 2 * width, fine)
