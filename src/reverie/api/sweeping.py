"""Checking a study, stating its cost and running it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from threading import Lock
from typing import Any

from reverie.api.cells import perform
from reverie.api.trials import cost_of
from reverie.core.options import Count, checked
from reverie.errors import ReverieError
from reverie.runs.folder import locked
from reverie.runs.progress import Display
from reverie.runs.words import last_line
from reverie.storage import Location
from reverie.studies.folder import Study, StudyFolder
from reverie.studies.local import run_locally, slots_for, visible_gpus
from reverie.studies.plan import Cell, blaming, cells_of, read_plan
from reverie.studies.slurm import executor_for, require_known, run_on_slurm

SEEDS_ON_A_GPU = 10


def sweep(
    study: Location,
    *,
    out: Location | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    cores: int | None = None,
    together: int | None = None,
    slurm: bool = False,
    quiet: bool = False,
) -> Any:
    """Do the runs of a study's TOML file that `out`, by default runs/NAME, lacks. Returns the `Study`.

    A run that fails is listed in its `failures`, and is tried again by the next call. With `dry_run`, nothing is
    written, and what the study would cost is returned as a dictionary. `workers` run at once, on `cores` each.
    Each trains up to `together` seeds as one: by default 10 of a small model on a GPU, and otherwise one.
    """
    counts = {"workers": workers, "cores": cores, "together": together}
    workers, cores, together = (checked(name, value, Count | None) for name, value in counts.items())
    path = Path(study).expanduser()
    plan, folder = read_plan(path), StudyFolder(Path("runs", path.stem) if out is None else out)
    with blaming(path):
        cells = cells_of(plan)
        require_known(plan.slurm)
        folder.require_usable(cells)
        missing = [cell for cell in cells if not folder.result(cell).exists()]
        cost, small = cost_of(missing)
    if dry_run:
        return {"title": plan.title, "runs": len(cells), "to_do": len(missing), **cost}
    if slurm and (workers or cores):
        raise ReverieError("On Slurm, the study's [slurm] table sets array_parallelism and cpus_per_task. Use those.")
    if not slurm and any(int(cell.options.get("devices", 1)) > 1 for cell in cells):
        raise ReverieError("A local sweep gives each run one device. Leave out devices, or use --slurm.")
    work, gpus = partial(perform, StudyFolder(folder.path.absolute())), [] if slurm else visible_gpus()
    on_gpus = bool(gpus) or (slurm and any(key.startswith("gpus") or "gpu" in str(x) for key, x in plan.slurm.items()))
    jobs = jobs_of(missing, lambda cell: together or (SEEDS_ON_A_GPU if on_gpus and cell.group in small else 1))
    with locked(folder.path), Display(len(cells), quiet, unit="runs") as display:
        executor = executor_for(folder, plan.slurm) if slurm else None
        folder.write(folder.plan, plan=plan, cells=cells)
        display.say(f"{plan.title}: {len(missing):,} of {len(cells):,} runs to do, in {folder.path}")
        ended = Tally(folder, display, len(cells) - len(missing))
        if jobs and executor:
            run_on_slurm(jobs, work, executor, folder, ended)
        elif jobs and run_locally(jobs, work, slots_for(len(cells), workers, cores, gpus), ended):
            raise KeyboardInterrupt("Stopped, with every run saved. Give the same command again to go on.")
        from reverie.api.reporting import report  # Matplotlib is slow to import

        if (finished := Study(folder.path)).results:
            report(finished)
    return finished


def jobs_of(cells: Sequence[Cell], size_of: Callable[[Cell], int]) -> list[list[Cell]]:
    groups = (list(group) for _, group in groupby(cells, lambda cell: cell.group))
    return [
        group[first : first + size]
        for group in groups
        if (size := size_of(group[0]))
        for first in range(0, len(group), size)
    ]


class Tally:
    """Notes each job that has ended."""

    def __init__(self, folder: StudyFolder, display: Display, done: int) -> None:
        self._folder, self._display, self._done, self._lock = folder, display, done, Lock()
        display.update(done)

    def __call__(self, cells: Sequence[Cell], death: str | None) -> None:
        with self._lock:
            for cell in cells:
                if not self._folder.result(cell).exists():
                    if not (failure := self._folder.failure(cell)).exists():
                        self._folder.note_failure(cell, death or "It left no result.")
                    self._display.say(f"{cell.name} failed: {last_line(failure.read_text())}")
                self._done += 1
                self._display.update(self._done, force=True)
