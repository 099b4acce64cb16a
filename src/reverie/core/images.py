"""Which observations are images, and their way to and from squares of bytes with the channels last."""

from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from reverie.core.spaces import Leaf

IMAGE_STRIDE = 16
"""Four halvings must leave whole pixels. Anything narrower than this is treated as a vector."""


def channels_last(image: np.ndarray) -> np.ndarray:
    """The channel axis is the first if that is the shortest or the other two form a square, and otherwise the last."""
    if image.ndim == 2:
        return image[..., None]
    if image.ndim == 4:  # a stack of frames
        return np.concatenate([channels_last(frame) for frame in image], -1)
    first, middle, last = image.shape
    return np.moveaxis(image, 0, -1) if first < min(middle, last) or first != middle == last else image


def image_shape(leaf: Leaf) -> tuple[int, ...] | None:
    """Height, width and channels, if the leaf is an image: uint8, or bounded by [0, 1], [-1, 1] or [0, 255]."""
    box = leaf.space
    if not (isinstance(box, spaces.Box) and 2 <= len(box.shape) <= 4):
        return None
    spans = len(box.shape) > 2 and (box.low.min(), box.high.max()) in ((0, 1), (-1, 1), (0, 255))
    shape = channels_last(box.low).shape
    return shape if (box.dtype == np.uint8 or spans) and min(shape[:2]) >= IMAGE_STRIDE else None


def brightness(leaf: Leaf) -> tuple[float, float]:
    """The value that is black, and the steps of a byte in each unit above it."""
    low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
    return low, 255 / (high - low or 1)


def resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize [height, width, channels] with Pillow's bilinear filter, which antialiases."""
    if image.shape[:2] == (height, width):
        return image
    planes = [image] if image.shape[2] == 3 else np.moveaxis(image, 2, 0)
    scaled = (Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in scaled])


class Camera:
    """One image of an observation."""

    def __init__(self, leaf: Leaf, size: int) -> None:
        self.leaf, self.size = leaf, size
        self.height, self.width, self.channels = image_shape(leaf)  # type: ignore[misc]
        self.black, self.gain = brightness(leaf)

    @property
    def places(self) -> np.ndarray:
        """Where in the flattened observation each entry of [height, width, channels] lies."""
        return channels_last(np.arange(self.leaf.size).reshape(self.leaf.space.shape))

    def pixels(self, frame: np.ndarray) -> np.ndarray:
        if frame.dtype != np.uint8 or (self.black, self.gain) != (0, 1):
            frame = np.rint((frame.astype(np.float32) - self.black) * self.gain).clip(0, 255).astype(np.uint8)
        return resized(channels_last(frame), self.size, self.size)

    def batch_pixels(self, frames: Any) -> np.ndarray:
        """`frames` may still be in their file, and are then read a few at a time."""
        parts = (np.asarray(frames[first : first + 64]) for first in range(0, len(frames), 64))
        return np.stack([self.pixels(frame) for part in parts for frame in part])

    def frames(self, pixels: np.ndarray) -> np.ndarray:
        """The inverse of `pixels`, for a batch."""
        values = np.empty((len(pixels), self.leaf.size), np.float32)
        values[:, self.places] = [resized(square, self.height, self.width) for square in pixels]
        return (values / self.gain + self.black).reshape(-1, *self.leaf.space.shape)
