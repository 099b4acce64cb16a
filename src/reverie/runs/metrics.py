"""Metrics as JSON lines, mirrored to TensorBoard."""

import json
from collections.abc import Mapping
from typing import Any

from tensorboardX import SummaryWriter

from reverie.runs.folder import RunFolder


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """Every whole row. The last line may be unfinished, if the run is still going or was killed."""
    lines = folder.metrics.read_bytes().split(b"\n") if folder.metrics.exists() else []
    return [json.loads(line) for line in lines[:-1]]


class MetricLog:
    """Appends to a run's metrics, after dropping what followed its checkpoint at `step`, when the log had `size`."""

    def __init__(self, folder: RunFolder, step: int, size: int) -> None:
        self._lines = folder.metrics.open("ab")
        self._lines.truncate(min(size, self._lines.tell()))
        self._lines.seek(0, 2)
        # The suffix keeps a resumed run from overwriting events written within the same second.
        suffix = f".{len(list(folder.tensorboard.glob('*')))}"
        self._events = SummaryWriter(
            str(folder.tensorboard), purge_step=step + 1 if step else None, filename_suffix=suffix
        )

    @property
    def size(self) -> int:
        return self._lines.tell()

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        self._lines.write(json.dumps({"step": step, **values}).encode() + b"\n")
        self._lines.flush()
        for name, value in values.items():
            if not isinstance(value, list):
                self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._lines.close()
        self._events.close()
