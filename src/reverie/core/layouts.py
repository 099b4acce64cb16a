"""What networks need to know about encoded observations and actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

type Observations = dict[str, Any]
"""Encoded observations, batch first: "reals" (float32), "classes" (int32) and "image" (uint8), where present."""

type Matrix = Any
"""[batch, width], in NumPy or in JAX. What takes one works with both, so it can run inside compiled code."""


@dataclass(frozen=True)
class ObservationLayout:
    reals: tuple[tuple[str, int], ...] = ()
    """The name and size of each real entry, in the order of their columns."""
    classes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name of each integer entry, and the number of classes of each of its columns."""
    image: tuple[int, int, int] | None = None
    """Height, width and channels of all images, joined on the channel axis."""
    mask: int = 0
    """How many of the last integer columns are an action mask."""
    gains: tuple[float, ...] = ()
    """For each real column, what would make bounds that lie within ±1 reach it. Empty if none do."""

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

    def from_vectors(self, vectors: Matrix) -> Observations:
        """The inverse of `vectors`. Of scores in place of a one-hot vector, the highest is taken."""
        encoded = {"reals": vectors[:, : self.real_width]} if self.reals else {}
        if self.classes:
            ends = self.real_width + np.cumsum(self.counts)
            spans = zip(ends - self.counts, ends, strict=True)
            encoded["classes"] = side_by_side(
                [vectors[:, start:end].argmax(1)[:, None] for start, end in spans]
            ).astype(np.int32)
        return encoded

    def allowed(self, observations: Observations) -> Any:
        """[classes, batch]: the discrete actions that may be taken. None if there is no mask."""
        return observations["classes"][:, -self.mask :].T > 0 if self.mask else None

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
