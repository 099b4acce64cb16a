"""Running a study's cells in processes on this machine."""

import os
import shutil
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from threading import Event
from typing import NamedTuple

from reverie.errors import ReverieError
from reverie.processes import Remote, available_cores
from reverie.runs.interrupts import deferred_interrupts
from reverie.studies.plan import Cell

type Perform = Callable[[Sequence[Cell]], None]
"""Does cells that differ only in their seed, and leaves each one's result or failure in the study's folder."""


class Slot(NamedTuple):
    """What one process has to itself."""

    cores: list[int]
    gpu: str | None


def visible_gpus() -> list[str]:
    """Asked of another process, since one that has looked at a GPU keeps most of its memory."""
    if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return []
    script = "import jax; print(jax.local_device_count() * (jax.default_backend() == 'gpu'))"
    variables = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    count = int(subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, env=variables).stdout or 0)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else list(map(str, range(count))))[:count]


def slots_for(runs: int, workers: int | None, cores: int | None, gpus: Sequence[str]) -> list[Slot]:
    """A run's result depends on its number of cores, so that follows from the whole study and not from what is left."""
    available = available_cores()
    share = min(len(available), cores or max(1, len(available) // min(runs, len(gpus) or runs)))
    count = workers or len(gpus) or len(available) // share
    if gpus and count > len(gpus):
        raise ReverieError(f"workers cannot exceed the {len(gpus)} GPUs. Small runs share a GPU within one process.")
    return [
        Slot(
            [available[(index * share + core) % len(available)] for core in range(share)], gpus[index] if gpus else None
        )
        for index in range(count)
    ]


def started(perform: Perform, slot: Slot) -> Remote:
    variables = {"OMP_NUM_THREADS": str(len(slot.cores))} | ({"CUDA_VISIBLE_DEVICES": slot.gpu} if slot.gpu else {})
    return Remote(partial(partial, perform), variables, slot.cores)


def run_locally(
    jobs: Sequence[Sequence[Cell]],
    perform: Perform,
    slots: Sequence[Slot],
    ended: Callable[[Sequence[Cell], str | None], None],
) -> bool:
    """`ended` is told of each job, and why its process died if it did. Returns whether the user interrupted."""
    waiting, remotes = deque(jobs), dict[int, Remote]()

    def work(index: int, stop: Event) -> None:
        while waiting and not stop.is_set():
            try:
                job = waiting.popleft()
            except IndexError:
                break
            try:
                if index not in remotes:
                    remotes[index] = started(perform, slots[index])
                    remotes[index].receive()
                remotes[index].send("__call__", job)
                remotes[index].receive()
                ended(job, None)
            except (Exception, KeyboardInterrupt) as error:
                if index in remotes:
                    remotes.pop(index).close()
                if not stop.is_set():
                    ended(job, "".join(traceback.format_exception_only(error)))
        if index in remotes:
            remotes.pop(index).close()

    with deferred_interrupts() as stop, ThreadPoolExecutor(len(slots)) as pool:
        threads, told = [pool.submit(work, index, stop) for index in range(len(slots))], set[Remote]()
        while wait(threads, timeout=0.2).not_done:
            for remote in set(remotes.copy().values()) - told if stop.is_set() else ():
                remote.process.send_signal(signal.SIGTERM)  # which makes a run save itself
                told.add(remote)
        for thread in threads:
            thread.result()
        return stop.is_set()
