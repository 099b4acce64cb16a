"""Observations to embeddings."""

from itertools import pairwise

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, UInt8

from reverie.core.convolutions import Conv
from reverie.core.images import IMAGE_STRIDE
from reverie.core.layers import MLP, Activations, NormAct, Rng
from reverie.core.layouts import ObservationLayout, Observations
from reverie.online.dreamer.config import DreamerConfig
from reverie.online.vectors import vector_inputs

CHANNEL_MULTIPLES = (2, 3, 4, 4)


class ImageEncoder(eqx.Module):
    stages: tuple[tuple[Conv, NormAct], ...]

    def __init__(self, channels: int, base: int, rng: Rng) -> None:
        widths = (channels, *(base * multiple for multiple in CHANNEL_MULTIPLES))
        self.stages = tuple((Conv(inputs, outputs, rng), NormAct(outputs)) for inputs, outputs in pairwise(widths))

    def __call__(self, images: UInt8[Array, "batch height width channels"], dtype: DTypeLike) -> Activations:
        x = (images / 255 - 0.5).astype(dtype)
        for conv, norm in self.stages:
            x = norm(conv.then_pool(x), axis=-1)
        return x.reshape(len(x), -1).T


class Encoder(eqx.Module):
    vector: MLP | None
    image: ImageEncoder | None
    layout: ObservationLayout = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, layout: ObservationLayout, config: DreamerConfig, rng: Rng) -> None:
        self.layout, self.vector, self.image, self.width = layout, None, None, 0
        if layout.vector_width:
            self.vector = MLP(layout.vector_width, config.width, config.depth, rng)
            self.width += config.width
        if layout.image:
            height, width, channels = layout.image
            self.image = ImageEncoder(channels, config.conv_channels, rng)
            self.width += height * width // IMAGE_STRIDE**2 * CHANNEL_MULTIPLES[-1] * config.conv_channels

    def __call__(self, observations: Observations, dtype: DTypeLike) -> Activations:
        parts = []
        if self.vector:
            parts.append(self.vector(vector_inputs(observations, self.layout).astype(dtype)))
        if self.image:
            parts.append(self.image(observations["image"], dtype))
        return jnp.concatenate(parts)
