"""Replay: one unbroken stream of steps per environment, with the model's latent state stored beside each."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.core.trees import named_arrays, stored_array
from reverie.envs.stream import Step

PARTS = 32


class Row(NamedTuple):
    """A step, the action chosen after seeing it, and the model's memory after seeing it. Batch first."""

    step: Step
    action: Any
    memory: dict[str, Any]


class Sequences(NamedTuple):
    """Consecutive steps as [time, batch, ...]. They may cross from one episode into the next."""

    steps: Step
    previous_actions: Any
    """The action that led to each step."""
    memory: dict[str, Any]
    """The model's memory of the step before the first, as [batch, ...]."""


class Places(NamedTuple):
    """Where sampled sequences lie: the number of each one's context row, and its stream."""

    rows: np.ndarray
    streams: np.ndarray


class Replay:
    """A ring of `rows` rows. An item is any `length` + 1 consecutive rows of a stream, the first being context.

    Batches take fresh items first, if there is an `online_queue` (it covers each stream once), and then uniform ones.
    """

    def __init__(self, example: Row, rows: int, length: int, online_queue: bool = True) -> None:
        self._rows, self._length, self._online_queue = rows, length, online_queue
        self._streams = len(example.action)
        self._data = jax.tree.map(lambda x: np.zeros((rows, *x.shape), x.dtype), example)
        self._arrays = jax.tree.leaves(self._data)
        self._added = self._oldest = 0
        self._queue: deque[tuple[int, int]] = deque()

    def __len__(self) -> int:
        """The number of items."""
        return max(0, self._added - self._oldest - self._length) * self._streams

    def add(self, row: Row) -> None:
        slot, before = self._added % self._rows, (self._added - 1) % self._rows
        for array, value in zip(self._arrays, jax.tree.leaves(row), strict=True):
            array[slot] = value
        self._data.action[slot, row.step.is_last] = 0
        if self._added:  # an episode that was abandoned, as by a restart, counts as cut by a time limit
            self._data.step.truncated[before] |= row.step.is_first & ~self._data.step.terminated[before]
        self._added += 1
        self._oldest = max(self._oldest, self._added - self._rows)
        start = self._added - self._length - 1
        if self._online_queue and start % (self._length + 1) == 1 and start > 0:
            self._queue.extend((start, stream) for stream in range(self._streams))
        while self._queue and self._queue[0][0] < self._oldest:
            self._queue.popleft()

    def sample(self, size: int, rng: np.random.Generator, length: int | None = None) -> tuple[Sequences, Places]:
        """`length` may ask for shorter sequences than items."""
        length = length or self._length
        places = Places(rng.integers(self._oldest, self._added - length, size), rng.integers(self._streams, size=size))
        for index in range(min(size, len(self._queue))):
            places.rows[index], places.streams[index] = self._queue.popleft()
        slots = self._slots(places, length)
        steps = jax.tree.map(lambda x: x[slots[1:], places.streams], self._data.step)
        memory = {name: x[slots[0], places.streams] for name, x in self._data.memory.items()}
        return Sequences(steps, self._data.action[slots[:-1], places.streams], memory), places

    def refresh(self, places: Places, memory: Mapping[str, Any]) -> None:
        """Overwrite the memory of the trained steps of the latest sample."""
        slots = self._slots(places, self._length)[1:]
        for name, values in memory.items():
            self._data.memory[name][slots, places.streams] = values

    def snapshot(self) -> dict[str, np.ndarray]:
        """Views of the ring, in parts so that restoring needs little memory beside it."""
        used = min(self._rows, self._added)
        parts = {name: np.array_split(array[:used], PARTS) for name, array in named_arrays(self._data).items()}
        span, queue = np.array([self._oldest, self._added, used]), np.array(self._queue, np.int64).reshape(-1, 2)
        return {**named_arrays(parts), "span": span, "queue": queue}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take over a snapshot, whose ring may have had another length."""
        oldest, self._added, used = stored_array(arrays, "span", (3,)).tolist()
        self._oldest = max(oldest, self._added - self._rows)
        self._queue = deque((row, stream) for row, stream in arrays["queue"].tolist() if row >= self._oldest)
        row_in_slot = np.roll(np.arange(self._added - used, self._added), self._added)
        for name, array in named_arrays(self._data).items():
            for part, rows in enumerate(np.array_split(row_in_slot, PARTS)):
                kept = rows >= self._oldest
                stored = stored_array(arrays, f"{name}/{part}", (len(rows), *array.shape[1:]))
                array[rows[kept] % self._rows] = stored[kept]

    def _slots(self, places: Places, length: int) -> np.ndarray:
        return (places.rows + np.arange(length + 1)[:, None]) % self._rows
