"""An object that lives in another process.

The child is a fresh interpreter, since forking JAX can deadlock, and it does not run the user's script again.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from reverie.errors import ReverieError


class Remote:
    """The first `receive` waits for `make` to return. Each later one answers a `send`."""

    def __init__(self, make: Callable[[], Any], variables: Mapping[str, str], cores: Sequence[int] = ()) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path), **variables},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which decides what stops when
        )
        if cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(self.process.pid, cores)
        try:
            self._put(make)
        except (TypeError, pickle.PicklingError) as error:
            self.close()
            raise ReverieError(f"This cannot be sent to another process ({error}). Give it as module:name.") from error

    def send(self, method: str, *arguments: Any) -> None:
        self._put((method, arguments))

    def receive(self) -> Any:
        assert self.process.stdout
        try:
            result, error = pickle.load(self.process.stdout)
        except EOFError, pickle.UnpicklingError:
            raise ReverieError(
                f"A worker process died with status {self.process.wait()}. Check its output, and the free memory."
            ) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        try:
            self.process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.communicate()

    def _put(self, message: Any) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `receive` reports the death
            self.process.stdin.write(cloudpickle.dumps(message))
            self.process.stdin.flush()


def answer(replies: IO[bytes], call: Callable[[], Any]) -> None:
    try:
        reply = pickle.dumps((call(), None))
    except (Exception, KeyboardInterrupt) as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        try:
            pickle.loads(reply := cloudpickle.dumps((None, error)))
        except Exception:  # not every exception can be rebuilt
            reply = pickle.dumps((None, RuntimeError(error.__notes__[-1])))
    replies.write(reply)
    replies.flush()


def end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def serve() -> None:
    threading.Thread(target=end_with_parent, args=(os.getppid(),), daemon=True).start()
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the object prints must not pass for a reply
    made: list[Any] = []
    answer(replies, lambda: made.append(pickle.load(requests)()))
    while made and requests.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(requests)
        answer(replies, lambda: getattr(made[0], method)(*arguments))  # noqa: B023


if __name__ == "__main__":
    serve()


def available_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
