"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

PLAIN_SECONDS = 10.0
LIVE_SECONDS = 0.25
WINDOW_SECONDS = 60.0


def aligned(lines: Mapping[str, object]) -> str:
    """Labelled texts in one column, without those that are empty."""
    texts = {label: str(text).replace("\n", "\n" + " " * 14) for label, text in lines.items()}
    return "\n".join(f"{label:<14}{text}" for label, text in texts.items() if text)


def column_list(columns: Mapping[str, Sequence[str]]) -> str:
    """In the form that --columns takes."""
    return " ".join(f"{role}={','.join(names)}" for role, names in columns.items())


def preset_line(preset: str | None, departures: Mapping[str, Mapping[str, object]]) -> dict[str, str]:
    changes = ", ".join(f"{name} {values['used']} (not {values['preset']})" for name, values in departures.items())
    return {"preset": f"{preset}, except {changes}" if changes else preset or ""}


class Display:
    def __init__(self, total: int, quiet: bool = False, unit: str = "steps") -> None:
        self._total, self._unit = total, unit
        self._console = Console(file=sys.stderr, quiet=quiet, markup=False, emoji=False, highlight=False)
        self._live = self._console.is_interactive and not quiet
        columns = (BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=self._console, disable=not self._live, redirect_stdout=False, expand=True
        )
        self._task = self._bar.add_task("", total=total)
        self._history: deque[tuple[float, int]] = deque()
        self._shown, self._has_updated = -float("inf"), False
        self.returns: dict[str, float] = {}
        """The latest returns to show, by label."""

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def note_update(self) -> None:
        """The first update is compiled, so the speed until then says nothing about what follows, and is forgotten."""
        if not self._has_updated:
            self._has_updated = True
            self._history.clear()

    def update(self, steps: int, force: bool = False) -> None:
        now = time.monotonic()
        if not self._history:
            self._history.append((now, steps))
        if not force and now - self._shown < (LIVE_SECONDS if self._live else PLAIN_SECONDS):
            return
        self._shown = now
        self._history.append((now, steps))
        while len(self._history) > 2 and now - self._history[1][0] > WINDOW_SECONDS:
            self._history.popleft()
        parts = [f"{steps:,}/{self._total:,}", *(f"{label} {value:.5g}" for label, value in self.returns.items())]
        then, earlier = self._history[0]
        if steps > earlier and now > then:
            speed = (steps - earlier) / (now - then)
            left = timedelta(seconds=round((self._total - steps) / speed))
            parts += [f"{speed:,.{0 if speed >= 10 else 2}f} {self._unit}/s", f"{left} left"]
        if self._live:
            self._bar.update(self._task, completed=steps, description="  ".join(parts))
        else:
            self.say("  ".join(parts))
