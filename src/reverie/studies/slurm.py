"""Running a study's cells as Slurm jobs, which save themselves and are queued again when they lose their node."""

import getpass
import json
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from threading import Event
from typing import Any

from reverie.core.options import suggestion
from reverie.errors import ReverieError
from reverie.extras import require_extra
from reverie.storage import read_document, replacing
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
        """submitit would requeue at once on Slurm's warning. The run saves itself first. A bare SIGTERM means that
        Slurm has decided already, to requeue the job or to cancel it."""
        requeue: Any = signal.getsignal(signal.SIGUSR2)
        warned = Event()

        def warn(*_: object) -> None:
            warned.set()
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGUSR2, warn)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._perform(self._cells)
        except KeyboardInterrupt:
            if warned.is_set():
                requeue(signal.SIGUSR2, None)
            raise SystemExit(128 + signal.SIGTERM) from None

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def require_known(parameters: Mapping[str, Any]) -> None:
    """Without the extra, there is nothing to check against, and nothing to submit with."""
    if parameters and find_spec("submitit"):
        from submitit import SlurmExecutor

        for key in parameters.keys() - (valid := SlurmExecutor._valid_parameters()):
            raise ReverieError(f"slurm.{key}: submitit has no such keyword. {suggestion(key, valid, 'Remove it.')}")


def executor_for(folder: StudyFolder, parameters: Mapping[str, Any]) -> Any:
    require_extra("submitit", "slurm")
    import submitit

    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise ReverieError(
            "Slurm's sbatch and squeue are not on the PATH. Run this on a login node, or without --slurm."
        )
    executor = submitit.SlurmExecutor(folder.slurm, max_num_timeout=MOST_TIMEOUTS)
    executor.update_parameters(**DEFAULTS | dict(parameters))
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
    known = json.loads(read_document(record)) if record.exists() else {}
    known = {name: (job, settings) for name, (job, settings) in known.items() if job in active}
    for cell in (cell for job in jobs for cell in job if cell.name in known and known[cell.name][1] != cell.settings):
        raise ReverieError(
            f"{cell.name} is queued with other settings. Change them back, or: scancel {known[cell.name][0]}"
        )
    fresh = [left for job in jobs if (left := [cell for cell in job if cell.name not in known])]
    for first in range(0, len(fresh), LARGEST_ARRAY):
        array = fresh[first : first + LARGEST_ARRAY]
        try:
            submitted = executor.submit_array([Job(perform, job) for job in array])
        except submitit.core.utils.FailedJobError as error:
            raise ReverieError(f"Slurm refused the jobs: {error} Correct the study's [slurm] table.") from None
        known |= {
            cell.name: (job.job_id, cell.settings)
            for cells, job in zip(array, submitted, strict=True)
            for cell in cells
        }
        with replacing(record) as file:
            file.write(json.dumps(known).encode())
    waiting, pause = [cell for job in jobs for cell in job], 1.0
    while waiting:
        time.sleep(pause := min(30, 1.1 * pause))
        if (active := queued()) is not None:
            for cell in (cell for cell in waiting if known[cell.name][0] not in active):
                ended([cell], f"Slurm job {known[cell.name][0]} ended early. See its log in {folder.slurm}.")
            waiting = [cell for cell in waiting if known[cell.name][0] in active]
