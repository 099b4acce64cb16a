"""What every kind of run does around its work: logging, evaluation, checkpoints and stopping cleanly."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from reverie.errors import ReverieError, WriteError
from reverie.policies.evaluation import Evaluation
from reverie.policies.policy import Controller
from reverie.runs.folder import RunFolder
from reverie.runs.interrupts import deferred_interrupts
from reverie.runs.journal import Journal, Position
from reverie.runs.metrics import Callback, MetricLog, read_metrics
from reverie.runs.progress import Display
from reverie.storage import Group, Stored, open_arrays, save_arrays

Evaluator = Callable[[Controller, Callable[[], bool]], Evaluation]
"""Scores a controller, giving up early if its second argument turns true."""


class Cadence(NamedTuple):
    steps: int
    eval_every: int
    log_every: int
    checkpoint_seconds: float


class Work(Protocol):
    """One way of training."""

    @property
    def controller(self) -> Controller:
        """The policy as it is now."""

    def advance(self, journal: Journal) -> None:
        """Take a few steps and learn from them, adding them to `journal.steps`."""

    def conclude(self, journal: Journal) -> None:
        """Settle the policy to deliver, once training has ended."""

    def is_busy(self, steps: int) -> bool:
        """Whether it must advance again before the run evaluates, saves at leisure or ends."""

    def totals(self, steps: int) -> dict[str, float]:
        """Counts since the run began."""

    def snapshot(self) -> dict[str, Group]:
        """Everything that `restore` needs, as groups of named arrays."""

    def restore(self, stored: Stored) -> None: ...

    def tidy(self) -> None:
        """Delete whatever only earlier snapshots needed."""


@dataclass
class Loop:
    work: Work
    cadence: Cadence
    folder: RunFolder
    description: Mapping[str, Any]
    """The run's config, as it is stored."""
    save_policy: Callable[[Controller], None]
    evaluate: Evaluator | None
    callbacks: Sequence[Callback] = ()

    def run(self, introduction: str, quiet: bool) -> None:
        """Train, from the checkpoint if there is one. Any stop leaves a checkpoint, unless it cannot be written."""
        self._position = position = self._restore()
        if position.steps > self.cadence.steps:
            raise ReverieError(f"This run has already taken {position.steps} steps. Ask for at least that many.")
        with Display(self.cadence.steps, quiet) as display, deferred_interrupts() as stop:
            if position.finished_at == self.cadence.steps:
                if not self.folder.policy.exists():
                    self.save_policy(self.work.controller)
                display.say(f"The run is complete at {position.steps:,} steps. Raise steps to go on.")
                return
            self.folder.write_config(self.description)
            display.say(introduction)
            with closing(MetricLog(self.folder, position.steps, position.log_size, self.callbacks)) as self._log:
                self._journal = Journal(position, self._log, display, stop)
                self._saved = time.monotonic()
                self._train_and_save()
            display.update(position.steps, force=True)

    def _restore(self) -> Position:
        # A run that has logged anything has had a checkpoint. Starting over would replace its policy.
        if not (self.folder.checkpoint.exists() or read_metrics(self.folder)):
            return Position()
        with open_arrays(self.folder.checkpoint, "checkpoint") as (header, stored):
            position, log = Position(**header["position"]), self.folder.metrics
            if (log.stat().st_size if log.exists() else 0) < position.log_size:
                raise ReverieError(f"{log} is missing or cut short. Restore it from a copy.")
            self.work.restore(stored)
            return position

    def _train_and_save(self) -> None:
        position, stopped = self._position, self._journal.interrupt.is_set
        if not self.folder.checkpoint.exists():
            self._save()
        try:
            self._train()
            if not stopped():
                self.work.conclude(self._journal)
            if not stopped() and position.logged_at < position.steps:
                self._write_row()
            if position.evaluated_at < position.steps:
                self._evaluate()
        except WriteError as error:  # it may have cut a step in two
            raise WriteError(
                f"{error} Then continue from the last checkpoint with: {self.folder.resume_command}"
            ) from error
        except Exception as error:
            self._save()
            error.add_note(f"The run is saved. Continue with: {self.folder.resume_command}")
            raise
        position.finished_at = position.finished_at if stopped() else position.steps
        self._save()
        if stopped():
            raise self.folder.stopped(f"step {position.steps:,}")

    def _train(self) -> None:
        journal, position, cadence = self._journal, self._position, self.cadence
        while not journal.interrupt.is_set():
            if not self.work.is_busy(position.steps):
                if position.steps >= cadence.steps:
                    return
                self._attend()
                if self._log.stop_requested or journal.interrupt.is_set():
                    return
            self.work.advance(journal)
            journal.display.update(position.steps)

    def _attend(self) -> None:
        """Do whatever has come due. Something that an interruption put off is still due afterwards."""
        position, cadence = self._position, self.cadence
        is_periodic = cadence.eval_every <= cadence.steps
        if is_periodic and position.evaluated_at // cadence.eval_every < position.steps // cadence.eval_every:
            with self._journal.timing("eval"):
                self._evaluate()
            if self._journal.interrupt.is_set():
                return
        if position.logged_at // cadence.log_every < position.steps // cadence.log_every:
            self._write_row()
        if time.monotonic() - self._saved >= cadence.checkpoint_seconds:
            with self._journal.timing("save"):
                self._save()

    def _evaluate(self) -> None:
        journal = self._journal
        if self.evaluate is None or journal.interrupt.is_set():
            return
        result = self.evaluate(self.work.controller, journal.interrupt.is_set)
        if journal.interrupt.is_set():
            return
        self._position.evaluated_at = journal.steps
        journal.write({"eval/return": result.mean, "eval/returns": result.returns.tolist()})
        journal.display.returns["eval"] = result.mean
        if result.unfinished:
            journal.display.say(
                f"{result.unfinished} evaluation episodes were cut after {result.lengths.max():,} steps. "
                "If episodes need not end, give the environment a time limit."
            )

    def _write_row(self) -> None:
        self._journal.write_periodic_row(self.work.totals(self._journal.steps))

    def _save(self) -> None:
        self._journal.catch_up()
        position, controller = self._position, self.work.controller
        if not all(np.isfinite(weights).all() for weights in jax.tree.leaves(controller) if weights.ndim):
            raise WriteError("The weights are not finite, so they were not saved. Lower learning_rate in a new run.")
        # The policy goes first: a checkpoint that says the run is over must not stand beside an older policy.
        self.save_policy(controller)
        position.log_size, position.seconds = self._log.sync(), self._journal.seconds
        save_arrays(self.folder.checkpoint, "checkpoint", {"position": asdict(position)}, **self.work.snapshot())
        self.work.tidy()
        self._saved = time.monotonic()
