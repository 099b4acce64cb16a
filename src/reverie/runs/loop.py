"""What every kind of run does around its work: logging, evaluation, checkpoints and stopping cleanly."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from statistics import fmean
from threading import Event
from typing import Any, NamedTuple, Protocol

import numpy as np

from reverie.errors import ReverieError
from reverie.policies.evaluation import Evaluation
from reverie.policies.policy import Controller
from reverie.runs.folder import RunFolder
from reverie.runs.interrupts import deferred_interrupts
from reverie.runs.metrics import MetricLog, read_metrics
from reverie.runs.progress import Display
from reverie.storage import Stored, open_arrays, save_arrays

Evaluator = Callable[[Controller, Callable[[], bool]], Evaluation]
"""Scores a controller, giving up early if its second argument turns true."""


class Diverged(ReverieError):
    """The weights are no longer finite, so they must not be saved."""


def require_finite(metrics: Mapping[str, float], update: int) -> None:
    if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
        raise Diverged(
            f"Training diverged at update {update}: {broken[0]} is not finite. Those weights were not saved. "
            "Check the scale of rewards, or start a new run at a lower learning_rate."
        )


class Cadence(NamedTuple):
    steps: int
    eval_every: int
    log_every: int
    checkpoint_seconds: float


@dataclass
class Position:
    """How far a run has come: the header of its checkpoint."""

    steps: int = 0
    """The decisions made, over all environments."""
    seconds: float = 0.0
    log_size: int = 0
    finished_at: int = 0
    """The latest budget that was spent to its end, the final evaluation included."""


def stored_position(folder: RunFolder) -> Position:
    with open_arrays(folder.checkpoint, "checkpoint") as (header, _):
        return Position(**header["position"])


class Journal:
    """Where work reports its steps and measurements, and learns that it should stop."""

    def __init__(self, steps: int, log: MetricLog, display: Display, interrupt: Event) -> None:
        self.steps, self.display, self.interrupt = steps, display, interrupt
        self._log = log
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=10))
        self._open_window()

    def write(self, values: Mapping[str, Any]) -> None:
        """A row of its own."""
        self._log.write(self.steps, values)

    def average(self, values: Mapping[str, float]) -> None:
        """Measurements whose means go into the next periodic row."""
        for name, value in values.items():
            self._measured[name].append(value)

    def show_return(self, label: str, value: float) -> None:
        self._recent[label].append(value)
        self.display.returns[label] = fmean(self._recent[label])

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds[f"time/{activity}"] += time.monotonic() - began

    def write_periodic_row(self, totals: Mapping[str, float]) -> None:
        speed = (self.steps - self._steps_before) / (time.monotonic() - self._began)
        means = {name: fmean(values) for name, values in self._measured.items()}
        self.write({**totals, **means, **self._seconds, "steps_per_second": speed})
        self._open_window()

    def _open_window(self) -> None:
        self._steps_before, self._began = self.steps, time.monotonic()
        self._measured: dict[str, list[float]] = defaultdict(list)
        self._seconds: dict[str, float] = defaultdict(float)


class Work(Protocol):
    """One way of training."""

    @property
    def controller(self) -> Controller:
        """The policy as it is now."""

    def advance(self, journal: Journal) -> None:
        """Take a few steps and learn from them, adding them to `journal.steps`."""

    def totals(self, steps: int) -> dict[str, float]:
        """Counts since the run began."""

    def snapshot(self) -> dict[str, Mapping[str, np.ndarray]]:
        """Everything that `restore` needs, as groups of named arrays."""

    def restore(self, stored: Stored) -> None: ...


@dataclass
class Loop:
    work: Work
    cadence: Cadence
    folder: RunFolder
    description: Mapping[str, Any]
    """The run's config, as it is stored."""
    save_policy: Callable[[Controller], None]
    evaluate: Evaluator | None

    def run(self, introduction: str, quiet: bool) -> None:
        """Train, from the checkpoint if there is one. Unless the weights diverge, any stop leaves a checkpoint."""
        self._position = position = self._restore()
        if position.steps > self.cadence.steps:
            raise ReverieError(f"This run has already taken {position.steps} steps. Ask for at least that many.")
        with Display(self.cadence.steps, quiet) as display:
            if position.finished_at == self.cadence.steps:
                display.say(f"The run is complete at {position.steps:,} steps. Raise steps to go on.")
                return
            self.folder.write_config(self.description)
            display.say(introduction)
            with (
                closing(MetricLog(self.folder, position.steps, position.log_size)) as log,
                deferred_interrupts() as stop,
            ):
                self._log, self._journal = log, Journal(position.steps, log, display, stop)
                self._began, self._saved = time.monotonic() - position.seconds, time.monotonic()
                self._train_and_save()
            display.update(position.steps, force=True)

    def _restore(self) -> Position:
        # A run that has logged anything has had a checkpoint. Starting over would replace its policy.
        if not (self.folder.checkpoint.exists() or read_metrics(self.folder)):
            return Position()
        with open_arrays(self.folder.checkpoint, "checkpoint") as (header, stored):
            self.work.restore(stored)
            return Position(**header["position"])

    def _train_and_save(self) -> None:
        if not self.folder.checkpoint.exists():
            self._save()
        try:
            self._train()
            self._evaluate()
        except Diverged:
            raise
        except Exception:
            self._save()
            raise
        if self._journal.interrupt.is_set():
            self._save()
            raise self.folder.stopped(f"step {self._journal.steps:,}")
        self._position.finished_at = self._journal.steps
        self._save()

    def _train(self) -> None:
        journal, cadence = self._journal, self.cadence
        while journal.steps < cadence.steps and not journal.interrupt.is_set():
            before = journal.steps
            self.work.advance(journal)
            if journal.steps == cadence.steps:
                self._write_row()
                return
            if before // cadence.eval_every < journal.steps // cadence.eval_every:
                with journal.timing("eval"):
                    self._evaluate()
            if before // cadence.log_every < journal.steps // cadence.log_every:
                self._write_row()
            if time.monotonic() - self._saved >= cadence.checkpoint_seconds:
                self._save()
            journal.display.update(journal.steps)

    def _evaluate(self) -> None:
        journal = self._journal
        if self.evaluate is None or journal.interrupt.is_set():
            return
        result = self.evaluate(self.work.controller, journal.interrupt.is_set)
        if journal.interrupt.is_set():
            return
        journal.write({"eval/return": result.mean, "eval/returns": result.returns.tolist()})
        journal.display.returns["eval"] = result.mean
        if result.unfinished:
            journal.display.say(
                f"{result.unfinished} evaluation episodes were cut after {result.lengths.max():,} steps. "
                "If episodes need not end, give the environment a time limit."
            )

    def _write_row(self) -> None:
        totals = self.work.totals(self._journal.steps)
        self._journal.write_periodic_row({**totals, "seconds": time.monotonic() - self._began})

    def _save(self) -> None:
        # The policy goes first: a checkpoint that says the run is over must not stand beside an older policy.
        self.save_policy(self.work.controller)
        position = self._position
        position.steps, position.log_size = self._journal.steps, self._log.size
        position.seconds = time.monotonic() - self._began
        save_arrays(self.folder.checkpoint, "checkpoint", {"position": asdict(position)}, **self.work.snapshot())
        self._saved = time.monotonic()
