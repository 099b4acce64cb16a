"""Putting Ctrl-C and SIGTERM off until a run can stop cleanly."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_active: list[threading.Event] = []


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second Ctrl-C acts as it usually would. A second SIGTERM does not,
    because Slurm sends two for one preemption.

    Only the main thread may handle signals. Another thread gets that one's event, if it has one.
    """
    requested = _active[0] if _active else threading.Event()
    if _active or threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, previous[signal.SIGINT])

    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    _active.append(requested)
    try:
        yield requested
    finally:
        _active.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
