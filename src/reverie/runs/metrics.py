"""Metrics as JSON lines, passed on to TensorBoard and to callbacks."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from reverie.runs.folder import RunFolder
from reverie.runs.mirrors import TensorBoard
from reverie.storage import reading, writing

type Callback = Callable[[dict[str, Any]], Any]
"""Takes each row of metrics. Returning True ends the run early."""


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """Every whole row. The last line may be unfinished, if the run is still going or was killed."""
    with reading(folder.metrics):
        lines = folder.metrics.read_bytes().split(b"\n") if folder.metrics.exists() else []
        return json.loads(b"[%s]" % b",".join(lines[:-1]))


class MetricLog:
    """Appends to a run's metrics, after dropping what followed its checkpoint at `step`, when the log had `size`."""

    def __init__(self, folder: RunFolder, step: int, size: int, callbacks: Sequence[Callback]) -> None:
        self._path = folder.metrics
        with writing(self._path):
            self._lines = self._path.open("ab")
            self._lines.truncate(min(size, self._lines.tell()))
            self._lines.seek(0, 2)
        self._board = TensorBoard(folder.tensorboard, step)
        self._callbacks, self._failed = list[Callback]([self._board, *callbacks]), set[int]()
        self.stop_requested = False

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        row = {"step": step, **values}
        with writing(self._path):
            self._lines.write(json.dumps(row).encode() + b"\n")
            self._lines.flush()
        for callback in self._callbacks:
            try:
                answer = callback(dict(row))
            except Exception as error:
                if id(callback) not in self._failed:
                    self._failed.add(id(callback))
                    name = getattr(callback, "__name__", type(callback).__name__)
                    warnings.warn(
                        f"The logger {name} failed at step {step}, and training goes on: {error!r}", stacklevel=1
                    )
            else:
                self.stop_requested |= getattr(answer, "tolist", lambda: answer)() is True  # noqa: B023

    def sync(self) -> int:
        """Returns the size of the log."""
        with writing(self._path):
            os.fsync(self._lines.fileno())
        return self._lines.tell()

    def close(self) -> None:
        for close in (self._lines.close, self._board.flush):
            with suppress(OSError):
                close()
