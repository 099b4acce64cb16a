"""Running a study's cells as Slurm jobs, which save themselves and are queued again when they lose their node."""

import getpass
import json
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reverie.errors import ReverieError
from reverie.extras import require_extra
from reverie.storage import read_json, replacing
from reverie.studies.folder import StudyFolder
from reverie.studies.local import Perform
from reverie.studies.plan import Cell

DEFAULTS = {"job_name": "reverie", "time": 24 * 60, "cpus_per_task": 1, "signal_delay_s": 120}
LARGEST_ARRAY = 1000
MOST_TIMEOUTS = 1000


class Job:
    def __init__(self, perform: Perform, cells: Sequence[Cell]) -> None:
        self._perform, self._cells = perform, cells

    def __call__(self) -> None:
        """submitit would requeue at once on Slurm's warning. The run saves itself first."""
        requeue: Any = signal.getsignal(signal.SIGUSR2)

        def stop(*_: object) -> None:
            raise KeyboardInterrupt

        signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGTERM))
        signal.signal(signal.SIGTERM, stop)
        try:
            self._perform(self._cells)
        except KeyboardInterrupt:
            requeue(signal.SIGUSR2, None)

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def executor_for(folder: StudyFolder, parameters: Mapping[str, Any]) -> Any:
    require_extra("submitit", "slurm")
    import submitit

    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise ReverieError(
            "Slurm's sbatch and squeue are not on the PATH. Run this on a login node, or without --slurm."
        )
    executor = submitit.SlurmExecutor(folder.slurm, max_num_timeout=MOST_TIMEOUTS)
    try:
        executor.update_parameters(**DEFAULTS | dict(parameters))
    except ValueError as error:
        raise ReverieError(f"slurm: {error}") from None
    return executor


def queued() -> set[str] | None:
    """The ids of this user's jobs that wait or run, or None if Slurm does not answer just now."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


def run_on_slurm(
    jobs: Sequence[Sequence[Cell]],
    perform: Perform,
    executor: Any,
    folder: StudyFolder,
    ended: Callable[[Sequence[Cell], str | None], None],
) -> None:
    """Submit the jobs that are not in the queue already, and wait for all. Their results are read from the runs."""
    import submitit

    record = folder.slurm / "jobs.json"
    if (active := queued()) is None:
        raise ReverieError("squeue fails, so Slurm cannot be reached. Try it by hand.")
    ids = {
        name: job for name, job in (json.loads(read_json(record)) if record.exists() else {}).items() if job in active
    }
    fresh = [left for job in jobs if (left := [cell for cell in job if cell.name not in ids])]
    for first in range(0, len(fresh), LARGEST_ARRAY):
        array = fresh[first : first + LARGEST_ARRAY]
        try:
            submitted = executor.submit_array([Job(perform, job) for job in array])
        except submitit.core.utils.FailedJobError as error:
            raise ReverieError(f"Slurm refused the jobs: {error} Correct the study's [slurm] table.") from None
        ids |= {cell.name: job.job_id for cells, job in zip(array, submitted, strict=True) for cell in cells}
        with replacing(record) as file:
            file.write(json.dumps(ids).encode())
    waiting, pause = [cell for job in jobs for cell in job], 1.0
    while waiting:
        time.sleep(pause := min(30, 1.1 * pause))
        if (active := queued()) is not None:
            for cell in (cell for cell in waiting if ids[cell.name] not in active):
                ended([cell], f"Slurm job {ids[cell.name]} ended early. See its log in {folder.slurm}.")
            waiting = [cell for cell in waiting if ids[cell.name] in active]
