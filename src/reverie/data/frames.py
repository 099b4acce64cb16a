"""Images that stay in their files until they are needed, so that logs may be larger than memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


def is_image_like(array: Any) -> bool:
    return array.dtype == np.uint8 and len(array.shape) >= 3


@dataclass(frozen=True, eq=False)
class Frames:
    """Rows of `sources`, which lie end to end. Choosing rows reads nothing, and `np.asarray` reads them all."""

    sources: Sequence[Any]
    """Each has a `shape`, and gives arrays for slices of its rows."""
    rows: np.ndarray
    dtype = np.dtype(np.uint8)

    @classmethod
    def of(cls, source: Any) -> Frames:
        return source if isinstance(source, Frames) else cls([source], np.arange(source.shape[0]))

    @classmethod
    def joined(cls, parts: Sequence[Any]) -> Frames:
        sources: list[Any] = []
        rows, offset = [], 0
        for part in map(cls.of, parts):
            if part.shape[1:] != parts[0].shape[1:]:
                raise ValueError(f"images of shapes {parts[0].shape[1:]} and {part.shape[1:]} cannot be joined")
            sources += part.sources
            rows.append(part.rows + offset)
            offset += sum(source.shape[0] for source in part.sources)
        return cls(sources, np.concatenate(rows))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.sources[0].shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows[index]
        return replace(self, rows=rows) if rows.ndim else np.asarray(replace(self, rows=rows[None]))[0]

    def reshape(self, *shape: int) -> Any:
        return self if shape == self.shape else np.asarray(self).reshape(shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        result = np.empty(self.shape, self.dtype)
        firsts = np.cumsum([0, *(source.shape[0] for source in self.sources)])
        homes = firsts.searchsorted(self.rows, "right") - 1
        order = np.argsort(self.rows, kind="stable")  # so that neighbours are read together
        rows, homes = self.rows[order], homes[order]
        breaks = np.flatnonzero((np.diff(rows) > 1) | (np.diff(homes) != 0)) + 1
        for start, end in zip([0, *breaks], [*breaks, len(self)], strict=True) if len(self) else ():
            span = rows[start:end] - firsts[homes[start]]
            result[order[start:end]] = self.sources[homes[start]][span[0] : span[-1] + 1][span - span[0]]
        return result.astype(dtype or self.dtype, copy=False)
