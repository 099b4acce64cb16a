"""The one place where observations become arrays and arrays become actions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from reverie.core.images import Camera, channels_last, image_shape
from reverie.core.layouts import ActionLayout, Matrix, ObservationLayout, Observations, one_hots, side_by_side
from reverie.core.spaces import Leaf, Path, assemble, leaves, mask_leaves, open_ends
from reverie.errors import ReverieError

OPEN_REACH = 3.0
"""An action with no bound on one side goes up to the sinh of this, about 10, from its other bound or from zero."""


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


def members_of(space: spaces.Space, batches: dict[Path, np.ndarray]) -> list[Any]:
    """One member of `space` for each row of its leaves' batches, rounded and clipped into it."""
    columns: dict[Path, Any] = {}
    for leaf in leaves(space, "value"):
        values, dtype = batches[leaf.path].reshape(-1, *leaf.space.shape), leaf.space.dtype
        if not leaf.classes:
            values = (values if dtype.kind == "f" else values.round()).clip(leaf.space.low, leaf.space.high)
        values, is_number = values.astype(dtype), isinstance(leaf.space, spaces.Discrete)
        columns[leaf.path] = values.tolist() if is_number else [np.asarray(value) for value in values]
    return [assemble(space, dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


class ObservationCodec:
    """Turns members of any nested, fixed-size space into `Observations`. Images become `image_size` squares."""

    def __init__(self, space: spaces.Space, image_size: int = 64, from_logs: bool = False, choices: int = 0) -> None:
        """`choices` is the number of discrete actions, which is the size of a mask for them.

        A space `from_logs` may lack classes that occur, whose one-hot vectors are then all zeros, and its images may
        have been resized.
        """
        self.space, self._from_logs = space, from_logs
        masks = mask_leaves(space, choices)
        parts = [leaf for leaf in leaves(space, "observation") if leaf.path not in [mask.path for mask in masks]]
        if not (parts or masks):
            raise ReverieError(f"The observation space {space} is empty. Give the agent something to observe.")
        self.cameras = [Camera(leaf, image_size) for leaf in parts if image_shape(leaf)]
        self._classes = [leaf for leaf in parts if leaf.classes] + masks
        self._reals = [leaf for leaf in parts if not leaf.classes and not image_shape(leaf)]
        channels = sum(camera.channels for camera in self.cameras)
        self.layout = ObservationLayout(
            reals=tuple((leaf.name, leaf.size) for leaf in self._reals),
            classes=tuple((leaf.name, leaf.classes) for leaf in self._classes),
            image=(image_size, image_size, channels) if channels else None,
            mask=choices if masks else 0,
            gains=gains_of(self._reals),
        )

    def encode(self, observations: Sequence[Any]) -> Observations:
        encoded = {}
        if self._reals:
            encoded["reals"] = np.hstack([self._real_columns(leaf, observations) for leaf in self._reals])
        if self._classes:
            encoded["classes"] = np.hstack([self._class_columns(leaf, observations) for leaf in self._classes])
        if self.cameras:
            frames = [[self._pixels(camera, member) for member in observations] for camera in self.cameras]
            encoded["image"] = np.concatenate(frames, -1)
        return encoded

    def decode(self, observations: Observations) -> list[Any]:
        """The inverse of `encode`, but for what resizing has lost."""
        batches = self.leaf_batches(observations)
        for camera in self.cameras:
            batches[camera.leaf.path] = camera.frames(batches[camera.leaf.path])
        return members_of(self.space, batches)

    def leaf_batches(self, observations: Observations) -> dict[Path, Any]:
        """Each leaf's share of `observations`. Images stay as the agent sees them."""
        batches = {}
        for name, parts in (("reals", self._reals), ("classes", self._classes)):
            for leaf, end in zip(parts, np.cumsum([leaf.size for leaf in parts]), strict=True):
                values = observations[name][:, end - leaf.size : end]
                batches[leaf.path] = (values + leaf.start if leaf.classes else values).reshape(-1, *leaf.space.shape)
        for camera, end in zip(self.cameras, np.cumsum([camera.channels for camera in self.cameras]), strict=True):
            batches[camera.leaf.path] = observations["image"][..., end - camera.channels : end]
        return batches

    def encode_batch(self, batch: Any, pixels: Callable[[Camera, Any], Any] = Camera.batch_pixels) -> Observations:
        """`encode` for observations batched as by a vector environment. Nothing is checked."""
        encoded = {"classes": class_indices(self._classes, batch)} if self._classes else {}
        if self._reals:
            encoded["reals"] = side_by_side([columns_of(leaf, batch).astype(np.float32) for leaf in self._reals])
        if self.cameras:
            frames = [pixels(camera, camera.leaf.of(batch)) for camera in self.cameras]
            encoded["image"] = frames[0].__array_namespace__().concat(frames, axis=-1)
        return encoded

    def to_vectors(self, batch: Any) -> Matrix:
        return self.layout.vectors(self.encode_batch(batch))

    def from_vectors(self, vectors: Matrix) -> Any:
        """The inverse of `to_vectors`."""
        return assemble(self.space, leaf_values(self._reals, self._classes, vectors))

    def _real_columns(self, leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = np.array([self._value(leaf, member).ravel() for member in observations], np.float32)
        return finite(leaf, values)

    def _class_columns(self, leaf: Leaf, observations: Sequence[Any]) -> np.ndarray:
        values = np.array([self._value(leaf, member).ravel() for member in observations])
        indices = whole(leaf, values).astype(np.int64) - leaf.start
        if not self._from_logs and ((indices < 0) | (indices >= leaf.classes)).any():
            raise ReverieError(f"The observation '{leaf.name}' lies outside {leaf.space}. Correct it or the space.")
        return indices.astype(np.int32)

    def _pixels(self, camera: Camera, observation: Any) -> np.ndarray:
        frame = self._value(camera.leaf, observation, camera.channels if self._from_logs else None)
        frame = (finite if camera.leaf.space.dtype.kind == "f" else whole)(camera.leaf, frame)
        if frame.dtype != camera.leaf.space.dtype == np.uint8 or camera.gain != 1:
            require_scale(camera, frame)
        return camera.pixels(frame)

    @staticmethod
    def _value(leaf: Leaf, observation: Any, channels: int | None = None) -> np.ndarray:
        """Any image with that many `channels` will do."""
        try:
            value = np.asarray(leaf.of(observation))
            if value.dtype.kind not in "biuf":
                value = value.astype(np.float64)
            # A number stands for an array of one entry, and the reverse.
            if value.shape == leaf.space.shape or value.size == leaf.size == 1:
                return value
            if channels and 2 <= value.ndim <= 4 and channels_last(value).shape[2] == channels:
                return value
            problem = f"has shape {value.shape}"
        except (LookupError, TypeError, ValueError) as error:
            problem = f"is missing or is not a numeric array ({type(error).__name__}: {error})"
        raise ReverieError(
            f"The observation '{leaf.name}' {problem}, but its space declares shape {leaf.space.shape}. "
            "Make the two agree."
        )


def gains_of(reals: Sequence[Leaf]) -> tuple[float, ...]:
    reach = np.hstack([[], *(np.abs([leaf.space.low, leaf.space.high], dtype=float).max(0).ravel() for leaf in reals)])
    gains = 1 / np.where(reach > 1e-30, reach, 1).clip(max=1)
    return tuple(gains.tolist()) if (gains > 1).any() else ()


def finite(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ReverieError(f"The observation '{leaf.name}' holds NaN or infinity. It must be finite in float32.")
    return values


def whole(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (finite(leaf, values) % 1).any():
        raise ReverieError(f"The observation '{leaf.name}' holds fractions, but is {leaf.space}. Make the two agree.")
    return values


def require_scale(camera: Camera, frame: np.ndarray) -> None:
    """Some noise beyond black or white is clipped. An image on another scale would be left blank."""
    if not -255 <= (frame.min() - camera.black) * camera.gain <= (frame.max() - camera.black) * camera.gain <= 2 * 255:
        raise ReverieError(
            f"The image '{camera.leaf.name}' spans {frame.min()} to {frame.max()}, but is {camera.leaf.space}. "
            "Make the two agree."
        )


class Scale(NamedTuple):
    """Maps [-1, 1] linearly onto `low` to `high`. Where `is_open`, the action is `origin` plus the sinh of that."""

    low: np.ndarray
    high: np.ndarray
    origin: np.ndarray
    is_open: np.ndarray

    @classmethod
    def of(cls, box: spaces.Box) -> Scale:
        (below, above), low, high = open_ends(box), box.low.astype(np.float64), box.high.astype(np.float64)
        is_open, origin = below | above, np.where(below, np.where(above, 0, high), low)
        return cls(
            np.where(is_open, -OPEN_REACH * below, low), np.where(is_open, OPEN_REACH * above, high), origin, is_open
        )

    def values(self, encoded: Any) -> Any:
        xp, share = encoded.__array_namespace__(), (encoded.clip(-1, 1) + 1) / 2
        scaled = self.low * (1 - share) + self.high * share
        return (
            xp.where(self.is_open, self.origin + xp.sinh(scaled * self.is_open), scaled)
            if self.is_open.any()
            else scaled
        )

    def encoded(self, values: Any) -> Any:
        if self.is_open.any():
            xp = values.__array_namespace__()
            values = xp.where(self.is_open, xp.asinh(values - self.origin), values)
        return 2 * (values - self.low) / np.where(self.high > self.low, self.high - self.low, 1) - 1


class ActionCodec:
    """Turns encoded actions into members of any nested, fixed-size space."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        parts = list(leaves(space, "action"))
        if not parts:
            raise ReverieError(f"The action space {space} is empty. Give the agent something to choose.")
        self._reals = [leaf for leaf in parts if not leaf.classes]
        self._classes = [leaf for leaf in parts if leaf.classes]
        self._scales = [(leaf, Scale.of(leaf.space)) for leaf in self._reals]
        self.layout = ActionLayout(
            reals=sum(leaf.size for leaf in self._reals),
            classes=tuple(count for leaf in self._classes for count in leaf.classes),
        )

    def __str__(self) -> str:
        unbounded = ", ".join(f"'{leaf.name}'" for leaf, scale in self._scales if scale.is_open.any())
        reach = f"; {unbounded} has no bound, so it spans 10 on its open sides (see --action-bounds)"
        return f"{self.layout}{reach if unbounded else ''}"

    def decode(self, actions: np.ndarray) -> list[Any]:
        """One member of the space for each row of [batch, width]."""
        return members_of(self.space, self._leaf_batches(actions.astype(np.float64)))

    def from_vectors(self, actions: Matrix) -> Any:
        """The actions, batched as for a Gymnasium vector environment."""
        return assemble(self.space, self._leaf_batches(actions))

    def to_vectors(self, batch: Any, reach: float = 1) -> Matrix:
        """The inverse of `from_vectors`. Entries are clipped to ±`reach`, which by default is the bounds."""
        parts = [
            scale.encoded(leaf.of(batch).reshape(-1, *leaf.space.shape)).reshape(-1, leaf.size).astype(np.float32)
            for leaf, scale in self._scales
        ]
        parts = [part.clip(-reach, reach) for part in parts]
        if self._classes:
            parts.append(one_hots(class_indices(self._classes, batch), self.layout.classes))
        return side_by_side(parts)

    def _leaf_batches(self, actions: Matrix) -> dict[Path, Any]:
        values = leaf_values(self._reals, self._classes, actions)
        for (_, path, box), scale in self._scales:
            scaled = scale.values(values[path])
            values[path] = (scaled if box.dtype.kind == "f" else scaled.round()).clip(box.low, box.high)
        return values


class Codecs(NamedTuple):
    observations: ObservationCodec
    actions: ActionCodec

    @property
    def observation_space(self) -> Any:
        return self.observations.space

    @property
    def action_space(self) -> Any:
        return self.actions.space

    def random_actions(self, observations: Observations, rng: np.random.Generator) -> np.ndarray:
        """What decodes to uniform actions, among those that a mask allows."""
        scores = rng.uniform(-1, 1, (len(next(iter(observations.values()))), self.actions.layout.width))
        if mask := self.observations.layout.mask:
            scores[:, -mask:] += 3 * self.observations.layout.allowed(observations).T
        return scores.astype(np.float32)

    @classmethod
    def of(cls, observation_space: Any, action_space: Any, image_size: int = 64, from_logs: bool = False) -> Codecs:
        actions = ActionCodec(action_space)
        return cls(ObservationCodec(observation_space, image_size, from_logs, sum(actions.layout.classes)), actions)
