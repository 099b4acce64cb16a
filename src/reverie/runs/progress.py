"""Progress on standard error: a live bar on a terminal or in a notebook, and plain lines elsewhere."""

import html
import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

PLAIN_SECONDS = 10.0
LIVE_SECONDS = 0.25
WINDOW_SECONDS = 60.0


class Display:
    def __init__(self, total: int, quiet: bool = False, unit: str = "steps") -> None:
        self._total, self._unit = total, unit
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
        self._live = self._console.is_interactive and not quiet and not self._console.is_jupyter
        columns = (BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=self._console, disable=not self._live, redirect_stdout=False, expand=True
        )
        self._task = self._bar.add_task("", total=total)
        self._cell: Any = None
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
        if not force and now - self._shown < (
            LIVE_SECONDS if self._live or self._console.is_jupyter else PLAIN_SECONDS
        ):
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
        elif self._console.is_jupyter and not self._console.quiet:
            self._show_in_notebook(steps, "  ".join(parts))
        else:
            self.say("  ".join(parts))

    def _show_in_notebook(self, steps: int, text: str) -> None:
        """One output that is replaced, which needs no widgets."""
        from IPython.display import display

        markup = f'<progress value="{steps}" max="{self._total}"></progress> {html.escape(text)}'
        content = {"text/html": markup, "text/plain": text}
        if self._cell is None:
            self._cell = display(content, raw=True, display_id=True)
        else:
            self._cell.update(content, raw=True)
