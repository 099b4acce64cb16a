"""Where replay keeps its rows: in memory, on the accelerator or in files.

A table is addressed by `rows`, [time, batch] numbers that rise by one in time, and each column's stream.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from reverie.errors import ReverieError
from reverie.storage import reading, sync_folder, writing

OPEN_FILES = 64


def unchanged(rows: Any) -> Any:
    return rows


def row_bytes(example: Any) -> int:
    """Of one stream, in a nest of arrays that have a row for each."""
    return sum(x.size // x.shape[0] * x.dtype.itemsize for x in jax.tree.leaves(example))


class Table(Protocol):
    def read(self, rows: np.ndarray, streams: np.ndarray, then: Callable[[Any], Any] = unchanged) -> Any:
        """`then` of the arrays as [time, batch, ...]. It must work in both NumPy and JAX."""

    def write(self, rows: np.ndarray, streams: np.ndarray, values: Any) -> None: ...


class Ring:
    """The latest `length` rows of each stream. Those that are never written take no memory."""

    def __init__(self, example: Any, length: int) -> None:
        self._length, self._data = length, jax.tree.map(lambda x: np.zeros((length, *x.shape), x.dtype), example)

    def read(self, rows: np.ndarray, streams: np.ndarray, then: Callable[[Any], Any] = unchanged) -> Any:
        slots = rows % self._length
        return then(jax.tree.map(lambda x: x[slots, streams], self._data))

    def write(self, rows: np.ndarray, streams: np.ndarray, values: Any) -> None:
        slots = (rows % self._length).T  # so that where sequences overlap the last one wins, as it does in files
        for array, value in zip(jax.tree.leaves(self._data), jax.tree.leaves(values), strict=True):
            array[slots, streams[:, None]] = np.asarray(value).swapaxes(0, 1)


@partial(jax.jit, static_argnums=3)
def _gather(data: Any, slots: Any, streams: Any, then: Callable[[Any], Any]) -> Any:
    return then(jax.tree.map(lambda x: x[slots, streams], data))


@partial(jax.jit, donate_argnums=0)
def _scatter(data: Any, slots: Any, streams: Any, values: Any) -> Any:
    return jax.tree.map(lambda x, value: x.at[slots, streams].set(value), data, values)


class DeviceRing:
    """A `Ring` on the accelerator. Neither reading nor writing waits for it."""

    def __init__(self, example: Any, length: int) -> None:
        self._length, self._data = length, jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), example)

    def read(self, rows: np.ndarray, streams: np.ndarray, then: Callable[[Any], Any] = unchanged) -> Any:
        return _gather(self._data, rows % self._length, streams, then)

    def write(self, rows: np.ndarray, streams: np.ndarray, values: Any) -> None:
        self._data = _scatter(self._data, rows % self._length, streams, values)


class Files:
    """Row n of stream s is a record in `folder`/s-k, where k = n // `span`: its arrays' bytes, and their CRC-32.

    The files are read and written, never mapped, so they do not count towards the process's memory.
    """

    def __init__(self, example: Any, folder: Path, span: int) -> None:
        self.folder, self.span = folder, span
        self._leaves, self._structure = jax.tree.flatten(example)
        self._ends = np.cumsum([row_bytes(leaf) for leaf in self._leaves], dtype=int)
        self._width = row_bytes(example) + 4
        self._open: dict[str, IO[bytes]] = {}
        self._unsynced: set[str] = set()

    def read(self, rows: np.ndarray, streams: np.ndarray, then: Callable[[Any], Any] = unchanged) -> Any:
        records = np.empty((len(streams), len(rows), self._width), np.uint8)
        for name, offset, part in self._parts(rows[0], streams, records):
            with reading(self.folder / name):
                file: Any = self._file(name)
                file.seek(offset)
                if file.readinto(part) != part.size or (checksums(part) != part[:, -4:]).any():
                    raise ValueError("some steps are missing or changed")
        arrays = (
            np.ascontiguousarray(records[..., end - row_bytes(leaf) : end].swapaxes(0, 1))
            .view(leaf.dtype)
            .reshape(*rows.shape, *leaf.shape[1:])
            for leaf, end in zip(self._leaves, self._ends, strict=True)
        )
        return then(jax.tree.unflatten(self._structure, arrays))

    def write(self, rows: np.ndarray, streams: np.ndarray, values: Any) -> None:
        records = np.empty((len(streams), len(rows), self._width), np.uint8)
        for leaf, end, value in zip(self._leaves, self._ends, jax.tree.leaves(values), strict=True):
            raw = np.ascontiguousarray(value, leaf.dtype).reshape(*rows.shape, -1).view(np.uint8)
            records[..., end - raw.shape[2] : end] = raw.swapaxes(0, 1)
        with writing(self.folder):
            for name, offset, part in self._parts(rows[0], streams, records):
                part[:, -4:] = checksums(part)
                file = self._file(name, create=True)
                if file.tell() != offset:  # seeking would empty the buffer
                    file.seek(offset)
                file.write(part.data)
                self._unsynced.add(name)

    def sync(self) -> None:
        with writing(self.folder):
            for name in self._unsynced:
                file = self._file(name)
                file.flush()
                os.fsync(file.fileno())
            if self._unsynced:
                sync_folder(self.folder)
        self._unsynced.clear()

    def keep_only(self, oldest: np.ndarray, added: np.ndarray) -> None:
        """Delete the files that hold no row from each stream's `oldest` up to its `added`."""
        spans = enumerate(zip(oldest // self.span, -(-added // self.span), strict=True))
        kept = {f"{stream}-{number}" for stream, (first, end) in spans for number in range(first, end)}
        for path in self.folder.glob("[0-9]*-[0-9]*"):
            if path.name not in kept:
                self._unsynced.discard(path.name)
                with writing(path):
                    if path.name in self._open:
                        self._open.pop(path.name).close()
                    path.unlink()

    def close(self) -> None:
        while self._open:
            with suppress(OSError):  # whatever a checkpoint relies on has been synced
                self._open.popitem()[1].close()

    def _parts(self, firsts: np.ndarray, streams: np.ndarray, records: np.ndarray) -> Iterator[tuple[str, int, Any]]:
        """The runs of `records` that lie in one file, each with that file's name and its offset there."""
        for row, stream, rest in zip(firsts.tolist(), streams.tolist(), records, strict=True):
            while len(rest):
                number, place = divmod(row, self.span)
                part, rest = rest[: self.span - place], rest[self.span - place :]
                yield f"{stream}-{number}", place * self._width, part
                row += len(part)

    def _file(self, name: str, create: bool = False) -> IO[bytes]:
        if name not in self._open:
            if len(self._open) >= OPEN_FILES:
                with writing(self.folder):
                    self._open.pop(next(iter(self._open))).close()
            path = self.folder / name
            if create and not path.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                path.touch()
            if not path.exists():
                raise ReverieError(f"{path}, a part of the run's replay, is missing. Restore it from a copy.")
            self._open[name] = path.open("r+b" if os.access(path, os.W_OK) else "rb")
        return self._open[name]


def checksums(records: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(record) for record in records[:, :-4]], "<u4").view(np.uint8).reshape(-1, 4)
