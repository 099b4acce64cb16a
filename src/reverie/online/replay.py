"""Replay: one unbroken stream of steps per environment, with the model's latent state stored beside each."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.core.trees import named_arrays, stored_array
from reverie.envs.stream import Step
from reverie.online.frontier import Frontier
from reverie.online.tables import Files, Table, row_bytes

BLOCK_BYTES = 2**24
"""About how much is handled at a time when replay is saved or restored."""


class Row(NamedTuple):
    """A step, and the action chosen after seeing it."""

    step: Step
    action: Any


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

    def window(self, length: int) -> np.ndarray:
        return self.rows + np.arange(length)[:, None]


class Notes(NamedTuple):
    """What an update found out about its sequences, as [time, batch, ...]."""

    memory: Mapping[str, Any]
    novelty: Any = None
    """This may leave out equally many steps at both ends."""


class Tables(NamedTuple):
    log: Files
    """Every step is written here once, and stays as it is."""
    steps: Table
    """The same steps where they are sampled, which may be `log` itself."""
    memory: Table
    rows: int
    """How many of each stream they keep. A ring has room for one more."""


def as_sequences(rows: Row) -> tuple[Step, Any]:
    """An episode that was abandoned, as by a restart, counts as cut by a time limit."""
    steps, length = jax.tree.map(lambda x: x[1:], rows.step), len(rows.action) - 1
    following = np.arange(1, length + 1)
    abandoned = steps.is_first[following % length] & (following < length)[:, None] & ~steps.terminated
    return steps._replace(truncated=steps.truncated | abandoned), rows.action[:-1]


def first_row(memory: Any) -> Any:
    return jax.tree.map(lambda x: x[0], memory)


def addresses(oldest: np.ndarray, added: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows of `size` bytes of all streams, as addresses for a table. Few lengths occur, so few are compiled."""
    for stream, (row, end) in enumerate(zip(oldest.tolist(), added.tolist(), strict=True)):
        while row < end:
            length = 1 << (min(end - row, BLOCK_BYTES // (size + 1) + 1).bit_length() - 1)
            yield np.arange(row, row + length)[:, None], np.array([stream])
            row += length


class Replay:
    """An item is any `length` + 1 consecutive rows of a stream, the first being context.

    Batches take fresh items first, if there is an `online_queue` (it covers each stream once), and then uniform ones.
    If updates note novelty, the last few come from the frontier.
    """

    def __init__(
        self, example: Row, memory: Mapping[str, Any], tables: Tables, length: int, online_queue: bool
    ) -> None:
        self._example, self._memory, self._tables = example, memory, tables
        self._length, self._online_queue = length, online_queue
        self._streams = np.arange(len(example.action))
        self._added, self._oldest = np.zeros((2, len(self._streams)), np.int64)
        self._queue: deque[tuple[int, int]] = deque()
        self._refreshed: tuple[Places, Notes] | None = None
        self._frontier = Frontier()

    def __len__(self) -> int:
        """The number of items."""
        return int(self._items(self._length).sum())

    def add(self, row: Row, memory: Mapping[str, Any], moved: np.ndarray) -> None:
        """One more row for the streams that have `moved`."""
        row = row._replace(action=row.action * ~row.step.is_last[:, None])
        rows, tables = self._added[None], self._settled()
        new = jax.tree.map(lambda x: x[None], row)
        tables.log.write(rows[:, moved], self._streams[moved], jax.tree.map(lambda x: x[:, moved], new))
        # The other streams are written too, beyond their ends, so that a table on a device meets one shape only.
        if tables.steps is not tables.log:
            tables.steps.write(rows, self._streams, new)
        if memory:
            tables.memory.write(rows, self._streams, memory)
        self._grow(moved)
        starts = self._added - self._length - 1
        fresh = moved & (starts % (self._length + 1) == 1) & (starts > 0) & self._online_queue
        self._queue.extend(zip(starts[fresh].tolist(), self._streams[fresh].tolist(), strict=True))
        while self._queue and self._queue[0][0] < self._oldest[self._queue[0][1]]:
            self._queue.popleft()

    def extend(self, stream: int, rows: Row) -> None:
        """Logged rows, as [time, 1, ...]. The model has not seen them, so its memory of them is zeros."""
        tables, count = self._tables, len(rows.action)
        address = (self._added[stream] + np.arange(count))[:, None], np.array([stream])
        for table in {tables.log, tables.steps}:
            table.write(*address, rows)
        if self._memory:
            tables.memory.write(
                *address, jax.tree.map(lambda x: np.zeros((count, 1, *x.shape[1:]), x.dtype), self._memory)
            )
        self._grow(count * (self._streams == stream))

    def sample(self, size: int, rng: np.random.Generator, length: int | None = None) -> tuple[Sequences, Places]:
        """`length` may ask for shorter sequences than items."""
        length, tables = length or self._length, self._settled()
        ends = self._items(length).cumsum()
        items = rng.integers(ends[-1], size=size)
        streams = ends.searchsorted(items, "right")
        places = Places(self._added[streams] - length - (ends[streams] - items), streams)
        if len(self._frontier.steps):
            rows, streams = self._frontier.draw(size, rng)
            rows = rows - 1 - rng.integers(length, size=len(rows))
            places.rows[size - len(rows) :] = rows.clip(self._oldest[streams], self._added[streams] - length - 1)
            places.streams[size - len(rows) :] = streams
        for index in range(min(size, len(self._queue))):
            row, stream = self._queue.popleft()
            places.rows[index], places.streams[index] = max(row, self._oldest[stream]), stream
        rows = places.window(length + 1)
        memory = tables.memory.read(rows[:1], places.streams, first_row) if self._memory else {}
        steps, actions = tables.steps.read(rows, places.streams, as_sequences)
        return Sequences(steps, actions, memory), places

    def refresh(self, places: Places, notes: Notes) -> None:
        """Take in the notes on the latest sample, once replay is next used.

        The update that computes them may still be running, and the environments can be stepped meanwhile.
        """
        self._refreshed = places, notes

    def snapshot(self) -> Iterator[tuple[str, np.ndarray]]:
        """All but the steps, which are in the log."""
        tables = self._settled()
        tables.log.sync()
        yield from {"oldest": self._oldest, "added": self._added, "span": np.array(tables.log.span)}.items()
        yield "queue", np.array(self._queue, np.int64).reshape(-1, 2)
        yield "frontier", self._frontier.steps
        for index, address in enumerate(
            addresses(self._oldest, self._added, row_bytes(self._memory)) if self._memory else ()
        ):
            yield from named_arrays({"memory": {index: tables.memory.read(*address)}}).items()

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        tables = self._tables
        self._oldest, self._added = (stored_array(arrays, name, self._streams.shape) for name in ("oldest", "added"))
        tables.log.span = max(1, int(arrays["span"]))
        self._queue = deque(map(tuple, arrays["queue"].tolist()))
        self._frontier.steps = arrays["frontier"]
        for address in addresses(self._oldest, self._added, row_bytes(self._example)):
            steps = tables.log.read(*address)
            if tables.steps is not tables.log:
                tables.steps.write(*address, steps)
        for index, address in enumerate(
            addresses(self._oldest, self._added, row_bytes(self._memory)) if self._memory else ()
        ):
            shapes = {name: (*address[0].shape, *x.shape[1:]) for name, x in self._memory.items()}
            tables.memory.write(
                *address, {name: stored_array(arrays, f"memory/{index}/{name}", shapes[name]) for name in shapes}
            )
        self._grow(0)

    def tidy(self) -> None:
        """Delete the files that neither replay nor its latest snapshot, which must have been saved, needs."""
        for files in self._files():
            files.keep_only(self._oldest, self._added)

    def close(self) -> None:
        for files in self._files():
            files.close()
            if files is not self._tables.log:
                files.keep_only(*np.zeros((2, 0), int))

    def _files(self) -> list[Files]:
        return [table for table in (self._tables.log, self._tables.memory) if isinstance(table, Files)]

    def _grow(self, rows: Any) -> None:
        self._added = self._added + rows
        self._oldest = np.maximum(self._oldest, self._added - self._tables.rows)

    def _items(self, length: int) -> np.ndarray:
        return np.maximum(0, self._added - self._oldest - length)

    def _settled(self) -> Tables:
        if self._refreshed:
            (places, notes), self._refreshed = self._refreshed, None
            if notes.memory:
                self._tables.memory.write(places.window(self._length + 1)[1:], places.streams, notes.memory)
            if notes.novelty is not None:
                first_rows = places.rows + 1 + (self._length - len(notes.novelty)) // 2
                self._frontier.update(first_rows, places.streams, np.asarray(notes.novelty))
                self._frontier.forget(self._oldest)
        return self._tables
