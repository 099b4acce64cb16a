"""Other places that a run's metrics go to. Each is a callback."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reverie.errors import ReverieError
from reverie.runs.folder import WANDB_ID
from reverie.storage import replacing


def scalars(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if not isinstance(value, list)}


class TensorBoard:
    """It writes in the caller's thread. tensorboardX's own would die on a full disk, and leave the caller waiting."""

    def __init__(self, folder: Path, step: int) -> None:
        """Events after `step`, from before a restart, are withdrawn."""
        self._folder, self._step = folder, step
        self._rows: list[tuple[float, dict[str, float]]] = []
        self._writer: Any = None

    def __call__(self, row: Mapping[str, Any]) -> None:
        self._rows.append((time.time(), scalars(row)))
        if "episode/return" not in row:
            self.flush()

    def flush(self) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog  # slow to import
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter

        events, rows, self._rows = [], self._rows, []
        if self._writer is None:
            self._folder.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{time.time():.0f}.{len(list(self._folder.iterdir()))}"
            self._writer = RecordWriter(str((self._folder / name).absolute()))
            events.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
            events.append(
                Event(wall_time=time.time(), step=self._step + 1, session_log=SessionLog(status=SessionLog.START))
            )
        for when, row in rows:
            step, values = row.pop("step"), [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
            events.append(Event(wall_time=when, step=step, summary=Summary(value=values)))
        for event in events:
            self._writer.write(event.SerializeToString())
        self._writer.flush()


@contextmanager
def weights_and_biases(project: str, folder: Path, description: Mapping[str, Any]) -> Iterator[Callable[..., None]]:
    """Of the description, only the options are sent. A resumed run continues the same run there."""
    import wandb

    name, options = folder.absolute().name, description["options"]
    mark = folder / WANDB_ID
    if not mark.exists():
        with replacing(mark) as file:
            file.write(uuid.uuid4().hex.encode())
    try:
        run = wandb.init(
            project=project, id=mark.read_text(), name=name, config=options, resume="allow", reinit="create_new"
        )
    except wandb.Error as error:
        raise ReverieError(f"Weights & Biases refused the run: {error} Log in, or set WANDB_MODE=offline.") from error
    run.define_metric("*", step_metric="step")  # its own step could not go back to a checkpoint
    with run:
        yield lambda row: run.log(scalars(row))
