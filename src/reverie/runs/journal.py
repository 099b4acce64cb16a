"""Where work reports its steps and measurements, and learns that it should stop."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from threading import Event
from typing import Any

from reverie.core.guards import Measurements
from reverie.errors import ReverieError
from reverie.runs.metrics import MetricLog
from reverie.runs.progress import Display

MOST_SKIPPED = 10
UNREAD = 16
"""How many updates the device may be ahead of the journal."""


def diverged(metrics: Mapping[str, float]) -> str | None:
    """The name of a metric that is not finite."""
    return next((name for name, value in metrics.items() if not math.isfinite(value)), None)


@dataclass
class Position:
    """How far a run has come: the header of its checkpoint."""

    steps: int = 0
    """The decisions made, over all environments."""
    seconds: float = 0.0
    log_size: int = 0
    logged_at: int = 0
    evaluated_at: int = 0
    finished_at: int = 0
    """The latest budget that was spent to its end, the final evaluation included."""
    skipped: int = 0
    """The updates that were not finite."""
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The total and the weight of each measurement since the last periodic row."""


class Journal:
    def __init__(self, position: Position, log: MetricLog, display: Display, interrupt: Event) -> None:
        self.position, self.display, self.interrupt, self._log = position, display, interrupt, log
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=10))
        self._unread: deque[Measurements] = deque()
        self._skipped_in_a_row = 0
        self._started = time.monotonic() - position.seconds
        self._open_window()

    @property
    def seconds(self) -> float:
        """Since the run began, without the times that it stood still."""
        return time.monotonic() - self._started

    @property
    def steps(self) -> int:
        return self.position.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self.position.steps = steps

    def write(self, values: Mapping[str, Any]) -> None:
        """A row of its own."""
        self._log.write(self.steps, values)

    def average(self, values: Mapping[str, float], weight: float = 1) -> None:
        """Measurements whose means go into the next periodic row."""
        for name, value in values.items():
            total, count = self.position.sums.get(name, (0, 0))
            self.position.sums[name] = total + weight * value, count + weight

    def learned(self, measurements: Measurements) -> None:
        """The result of an update, which may still be running."""
        self._unread.append(measurements)
        self.display.note_update()
        self.catch_up(UNREAD)

    def catch_up(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            metrics = self._unread.popleft().read()
            if broken := diverged(metrics):
                self._note_skipped(broken)
            else:
                self._skipped_in_a_row = 0
                self.average(metrics)

    def show_return(self, label: str, value: float) -> None:
        self._recent[label].append(value)
        self.display.returns[label] = fmean(self._recent[label])

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds[f"time/{activity}"] += time.monotonic() - began

    def write_periodic_row(self, totals: Mapping[str, float]) -> None:
        self.catch_up()
        position, speed = self.position, (self.steps - self._steps_before) / (time.monotonic() - self._began)
        means = {name: total / count for name, (total, count) in position.sums.items()}
        skipped = {"skipped_updates": position.skipped} if position.skipped else {}
        self.write({**totals, "seconds": self.seconds, **skipped, **means, **self._seconds, "steps_per_second": speed})
        position.sums, position.logged_at = {}, self.steps
        self._open_window()

    def _note_skipped(self, broken: str) -> None:
        self.position.skipped += 1
        self._skipped_in_a_row += 1
        if self.position.skipped == 1:
            self.display.say(f"An update near step {self.steps:,} was skipped, since its {broken} was not finite.")
        if self._skipped_in_a_row >= MOST_SKIPPED:
            self._unread.clear()
            raise ReverieError(
                f"Training diverged near step {self.steps:,}: {broken} was not finite in {MOST_SKIPPED} updates in a "
                "row, which were skipped. Check the scale of rewards, or start a new run at a lower learning_rate."
            )

    def _open_window(self) -> None:
        self._steps_before, self._began = self.steps, time.monotonic()
        self._seconds: dict[str, float] = defaultdict(float)
