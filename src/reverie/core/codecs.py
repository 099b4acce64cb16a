"""The one place where observations become arrays and arrays become actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from PIL import Image

from reverie.core.spaces import Leaf, Path, assemble, leaves
from reverie.errors import ReverieError

Observations: TypeAlias = dict[str, Any]
"""Encoded observations, batch first: "reals" (float32), "classes" (int32) and "image" (uint8), where present."""

Matrix: TypeAlias = Any
"""[batch, width], in NumPy or in JAX. What takes one works with both, so it can run inside compiled code."""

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
    def real_width(self) -> int:
        return sum(size for _, size in self.reals)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of classes of each integer column."""
        return tuple(count for _, counts in self.classes for count in counts)

    @property
    def vector_width(self) -> int:
        return self.real_width + sum(self.counts)

    def vectors(self, observations: Observations) -> Matrix:
        """The real entries, and then a one-hot vector for each integer one."""
        parts = [observations["reals"]] if self.reals else []
        return side_by_side(parts + ([one_hots(observations["classes"], self.counts)] if self.classes else []))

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


def side_by_side(parts: Sequence[Matrix]) -> Matrix:
    return parts[0] if len(parts) == 1 else parts[0].__array_namespace__().concat(parts, axis=1)


def one_hots(indices: Matrix, counts: Sequence[int]) -> Matrix:
    """The one-hot vectors of columns with `counts` classes, end to end."""
    columns = np.repeat(np.arange(len(counts)), counts)
    return (indices[:, columns] == np.concatenate([np.arange(count) for count in counts])).astype(np.float32)


def columns_of(leaf: Leaf, batch: Any) -> Matrix:
    """One leaf of members that are batched as by a Gymnasium vector environment."""
    return leaf.of(batch).reshape(-1, leaf.size)


def class_indices(parts: Sequence[Leaf], batch: Any) -> Matrix:
    return side_by_side([(columns_of(leaf, batch) - leaf.start).astype(np.int32) for leaf in parts])


def leaf_values(reals: Sequence[Leaf], classes: Sequence[Leaf], vectors: Matrix) -> dict[Path, Any]:
    """Each leaf's batch, cut from real columns that are followed by one-hot ones."""
    values, start = {}, 0
    for leaf in reals:
        values[leaf.path] = vectors[:, start : start + leaf.size].reshape(-1, *leaf.space.shape)
        start += leaf.size
    for leaf in classes:
        indices = []
        for count in leaf.classes:
            indices.append(vectors[:, start : start + count].argmax(1)[:, None])
            start += count
        values[leaf.path] = (side_by_side(indices) + leaf.start).reshape(-1, *leaf.space.shape)
    return values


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

    def __init__(self, space: spaces.Space, image_size: int = 64, from_logs: bool = False) -> None:
        """A space `from_logs` may lack classes that occur. Their one-hot vectors are all zeros."""
        self.space, self._from_logs = space, from_logs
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

    def to_vectors(self, batch: Any) -> Matrix:
        """`layout.vectors` of observations without images, batched as by a vector environment. Nothing is checked."""
        encoded = {"classes": class_indices(self._classes, batch)} if self._classes else {}
        if self._reals:
            encoded["reals"] = side_by_side([columns_of(leaf, batch).astype(np.float32) for leaf in self._reals])
        return self.layout.vectors(encoded)

    def from_vectors(self, vectors: Matrix) -> Any:
        """The inverse of `to_vectors`."""
        return assemble(self.space, leaf_values(self._reals, self._classes, vectors))

    def _real_columns(self, leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
        values = self._gather(leaf, observations, np.float32).reshape(len(observations), -1)
        if not np.isfinite(values).all():
            raise ReverieError(f"The observation '{leaf.name}' holds NaN or infinity. It must be finite in float32.")
        return values

    def _class_columns(self, leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
        indices = self._gather(leaf, observations, np.int64).reshape(len(observations), -1) - leaf.start
        if not self._from_logs and ((indices < 0) | (indices >= leaf.classes)).any():
            raise ReverieError(f"The observation '{leaf.name}' lies outside {leaf.space}. Correct it or the space.")
        return indices.astype(np.int32)

    @staticmethod
    def _gather(leaf: Leaf, observations: Sequence[Any], dtype: type) -> np.ndarray:
        batch: np.ndarray = np.empty((len(observations), *leaf.space.shape), dtype)
        for row, observation in enumerate(observations):
            try:
                value = np.asarray(leaf.of(observation))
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
        batches, members = self._leaf_batches(actions.astype(np.float64)), {}
        for leaf in (*self._reals, *self._classes):
            values = batches[leaf.path].astype(leaf.space.dtype)
            is_number = isinstance(leaf.space, spaces.Discrete)
            members[leaf.path] = values.tolist() if is_number else [np.asarray(value) for value in values]
        rows = zip(*members.values(), strict=True)
        return [assemble(self.space, dict(zip(members, row, strict=True))) for row in rows]

    def from_vectors(self, actions: Matrix) -> Any:
        """The actions, batched as for a Gymnasium vector environment."""
        return assemble(self.space, self._leaf_batches(actions))

    def to_vectors(self, batch: Any) -> Matrix:
        """The inverse of `from_vectors`. What lies outside the bounds is clipped to them."""
        parts = []
        for leaf in self._reals:
            low, high = (bound.ravel().astype(np.float64) for bound in (leaf.space.low, leaf.space.high))
            share = (columns_of(leaf, batch) - low) / np.where(high > low, high - low, 1)
            parts.append((2 * share - 1).clip(-1, 1).astype(np.float32))
        if self._classes:
            parts.append(one_hots(class_indices(self._classes, batch), self.layout.classes))
        return side_by_side(parts)

    def _leaf_batches(self, actions: Matrix) -> dict[Path, Any]:
        values = leaf_values(self._reals, self._classes, actions)
        for _, path, box in self._reals:
            share = (values[path].clip(-1, 1) + 1) / 2
            scaled = box.low * (1 - share) + box.high * share
            values[path] = (scaled if np.issubdtype(box.dtype, np.floating) else scaled.round()).clip(box.low, box.high)
        return values
