"""The one place where observations become arrays and arrays become actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from PIL import Image

from reverie.core.spaces import Leaf, assemble, leaves
from reverie.errors import ReverieError

Observations: TypeAlias = dict[str, Any]
"""Encoded observations, batch first: "reals" (float32), "classes" (int32) and "image" (uint8), where present."""

IMAGE_STRIDE = 16
"""Four halvings must leave whole pixels. Anything narrower than this is treated as a vector."""


@dataclass(frozen=True)
class ObservationLayout:
    """What a network needs to know about encoded observations."""

    reals: tuple[tuple[str, int], ...] = ()
    """The name and size of each real entry, in the order of their columns."""
    classes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name of each integer entry, and the number of classes of each of its columns."""
    image: tuple[int, int, int] | None = None
    """Height, width and channels of all images, joined on the channel axis."""

    @property
    def vector_width(self) -> int:
        return sum(size for _, size in self.reals) + sum(sum(counts) for _, counts in self.classes)

    def __str__(self) -> str:
        parts = [f"{name} ({size} real)" for name, size in self.reals]
        parts += [f"{name} ({len(counts)} discrete)" for name, counts in self.classes]
        return ", ".join(parts + ([f"pixels ({'x'.join(map(str, self.image))})"] if self.image else []))


@dataclass(frozen=True)
class ActionLayout:
    """An encoded action is `reals` numbers scaled to [-1, 1], then a one-hot vector for each of `classes`."""

    reals: int = 0
    classes: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return self.reals + sum(self.classes)

    def __str__(self) -> str:
        parts = [f"{self.reals} continuous"] if self.reals else []
        return ", ".join(parts + [f"1 of {count}" for count in self.classes])


def channels_last(image: np.ndarray) -> np.ndarray:
    """The channel axis is taken to be the first if that is the shortest, and otherwise the last."""
    if image.ndim == 2:
        return image[..., None]
    if image.ndim == 4:  # a stack of frames
        return np.concatenate([channels_last(frame) for frame in image], -1)
    return np.moveaxis(image, 0, -1) if image.shape[0] < min(image.shape[1:]) else image


def image_shape(leaf: Leaf) -> tuple[int, ...] | None:
    """Height, width and channels, if the leaf is an image."""
    if isinstance(leaf.space, spaces.Box) and leaf.space.dtype == np.uint8 and 2 <= len(leaf.space.shape) <= 4:
        shape = channels_last(leaf.space.low).shape
        return shape if min(shape[:2]) >= IMAGE_STRIDE else None
    return None


def resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize [height, width, channels] with Pillow's bilinear filter, which antialiases."""
    if image.shape[:2] == (height, width):
        return image
    planes = [image] if image.shape[2] == 3 else np.moveaxis(image, 2, 0)
    scaled = (Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in scaled])


class ObservationCodec:
    """Turns members of any nested, fixed-size space into `Observations`. Images become `image_size` squares."""

    def __init__(self, space: spaces.Space, image_size: int = 64) -> None:
        self.space = space
        parts = list(leaves(space, "observation"))
        if not parts:
            raise ReverieError(f"The observation space {space} is empty. Give the agent something to observe.")
        self._images = [leaf for leaf in parts if image_shape(leaf)]
        self._classes = [leaf for leaf in parts if leaf.classes]
        self._reals = [leaf for leaf in parts if not leaf.classes and not image_shape(leaf)]
        channels = sum(shape[2] for leaf in parts if (shape := image_shape(leaf)))
        self.layout = ObservationLayout(
            reals=tuple((leaf.name, leaf.size) for leaf in self._reals),
            classes=tuple((leaf.name, leaf.classes) for leaf in self._classes),
            image=(image_size, image_size, channels) if channels else None,
        )

    def encode(self, observations: Sequence[Any]) -> Observations:
        encoded = {}
        if self._reals:
            encoded["reals"] = np.hstack([self._real_columns(leaf, observations) for leaf in self._reals])
        if self._classes:
            encoded["classes"] = np.hstack([self._class_columns(leaf, observations) for leaf in self._classes])
        if self.layout.image:
            height, width, _ = self.layout.image
            cameras = [self._gather(leaf, observations, np.uint8) for leaf in self._images]
            frames = [np.stack([resized(channels_last(frame), height, width) for frame in c]) for c in cameras]
            encoded["image"] = np.concatenate(frames, -1)
        return encoded

    def _real_columns(self, leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
        values = self._gather(leaf, observations, np.float32).reshape(len(observations), -1)
        if not np.isfinite(values).all():
            raise ReverieError(f"The observation '{leaf.name}' holds NaN or infinity. It must be finite in float32.")
        return values

    def _class_columns(self, leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
        indices = self._gather(leaf, observations, np.int64).reshape(len(observations), -1) - leaf.start
        if ((indices < 0) | (indices >= leaf.classes)).any():
            raise ReverieError(f"The observation '{leaf.name}' lies outside {leaf.space}. Correct it or the space.")
        return indices.astype(np.int32)

    @staticmethod
    def _gather(leaf: Leaf, observations: Sequence[Any], dtype: type) -> np.ndarray:
        batch: np.ndarray = np.empty((len(observations), *leaf.space.shape), dtype)
        for row, observation in enumerate(observations):
            try:
                value = np.asarray(reduce(getitem, leaf.path, observation))
                # A number stands for an array of one entry, and the reverse.
                if value.shape == leaf.space.shape or value.size == leaf.size == 1:
                    batch[row] = value.reshape(leaf.space.shape)
                    continue
                problem = f"has shape {value.shape}"
            except (LookupError, TypeError, ValueError) as error:
                problem = f"is missing or is not a numeric array ({type(error).__name__}: {error})"
            raise ReverieError(
                f"The observation '{leaf.name}' {problem}, but its space declares shape {leaf.space.shape}. "
                "Make the two agree."
            )
        return batch


class ActionCodec:
    """Turns encoded actions into members of any nested, fixed-size space."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        parts = list(leaves(space, "action"))
        if not parts:
            raise ReverieError(f"The action space {space} is empty. Give the agent something to choose.")
        self._reals = [leaf for leaf in parts if not leaf.classes]
        self._classes = [leaf for leaf in parts if leaf.classes]
        for leaf in self._reals:
            if not leaf.space.is_bounded():
                raise ReverieError(f"The action '{leaf.name}' is unbounded. Give its Box a finite low and high.")
        self.layout = ActionLayout(
            reals=sum(leaf.size for leaf in self._reals),
            classes=tuple(count for leaf in self._classes for count in leaf.classes),
        )

    def decode(self, actions: np.ndarray) -> list[Any]:
        """One member of the space for each row of [batch, width]."""
        columns: dict[tuple[str | int, ...], Any] = {}
        start = 0
        for leaf in self._reals:
            scaled = self._scaled(leaf.space, actions[:, start : start + leaf.size])
            columns[leaf.path] = [np.asarray(value) for value in scaled]
            start += leaf.size
        for leaf in self._classes:
            indices = np.empty((len(actions), leaf.size), np.int64)
            for column, count in enumerate(leaf.classes):
                indices[:, column] = actions[:, start : start + count].argmax(1)
                start += count
            values = (indices + leaf.start).astype(leaf.space.dtype).reshape(-1, *leaf.space.shape)
            columns[leaf.path] = values.tolist() if isinstance(leaf.space, spaces.Discrete) else values
        rows = zip(*columns.values(), strict=True)
        return [assemble(self.space, dict(zip(columns, row, strict=True))) for row in rows]

    @staticmethod
    def _scaled(box: spaces.Box, actions: np.ndarray) -> np.ndarray:
        share = (np.clip(actions.astype(np.float64), -1, 1).reshape(-1, *box.shape) + 1) / 2
        values = box.low * (1 - share) + box.high * share
        if not np.issubdtype(box.low.dtype, np.floating):
            values = np.rint(values)
        return np.clip(values, box.low, box.high).astype(box.dtype)
