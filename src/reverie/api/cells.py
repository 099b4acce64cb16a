"""Doing one run of a study, from wherever it stopped, and scoring it."""

import math
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from reverie.api.collecting import collect
from reverie.api.evaluating import evaluate
from reverie.api.offline import train_offline
from reverie.api.online import train
from reverie.api.resuming import resume
from reverie.api.runs import Run
from reverie.core.cohorts import run_together
from reverie.core.options import names_code
from reverie.errors import ReverieError
from reverie.offline.rules import NAMES
from reverie.runs.config import CODE_OPTIONS
from reverie.runs.folder import RunFolder, locked
from reverie.runs.interrupts import deferred_interrupts
from reverie.studies.folder import StudyFolder, recipe_of
from reverie.studies.plan import Cell


def perform(folder: StudyFolder, cells: Sequence[Cell]) -> None:
    """Several cells are seeds of one setting, and train as one."""
    if len(cells) == 1:
        attempt(folder, cells[0])
        return
    with deferred_interrupts():
        run_together([partial(attempt, folder, cell) for cell in cells])


def attempt(folder: StudyFolder, cell: Cell) -> None:
    if folder.result(cell).exists():
        return
    folder.failure(cell).unlink(missing_ok=True)
    try:
        folder.write(folder.result(cell), **measured(trained(folder, cell), cell))
    except Exception as error:
        folder.note_failure(cell, f"{error}\n" if isinstance(error, ReverieError) else traceback.format_exc())


def code_of(cell: Cell, *names: str) -> dict[str, Any]:
    return {name: cell.options[name] for name in names if names_code(cell.options.get(name))}


def trained(folder: StudyFolder, cell: Cell) -> Run:
    out, arguments = folder.run(cell), dict[str, Any](quiet=True, report=False)
    if cell.kind == "offline":
        arguments |= {"data": cell.data or recorded(folder, cell), "shared_models": folder.models}
        arguments |= {"eval_env": cell.env, "env_kwargs": cell.env_kwargs} if "eval_every" in cell.options else {}
    else:
        arguments |= {"env": cell.env, "env_kwargs": cell.env_kwargs, "data": cell.data}
    if RunFolder(out).config.exists():
        return resume(out, **arguments, **code_of(cell, *CODE_OPTIONS, *NAMES))
    folder.write(folder.mark(out), settings=cell.settings)
    start: Any = train_offline if cell.kind == "offline" else train
    return start(out=out, seed=cell.seed, **arguments, **cell.options)


def recorded(folder: StudyFolder, cell: Cell) -> Any:
    """The task's logs, which the first run that needs them records."""
    path = folder.data(cell)
    with locked(path.parent, patience=math.inf):
        if not path.exists():
            folder.write(folder.mark(path), settings=recipe_of(cell))
            collect(cell.env, out=path, env_kwargs=cell.env_kwargs, quiet=True, **cell.collect or {})
    return path


def measured(run: Run, cell: Cell) -> dict[str, Any]:
    scores = evaluate(run, cell.env, env_kwargs=cell.env_kwargs, **msgspec.to_builtins(cell.scoring))
    result = {"score": scores.mean, "returns": scores.returns.tolist(), **run.summary(), "run": cell.name}
    if run.data:
        result |= {"logged_steps": run.data["steps"], "behaviour_return": (run.data["behaviour"] or {}).get("return")}
    if cell.probe:
        from reverie.api.probing import probe

        study = probe(run, cell.env, env_kwargs=cell.env_kwargs, seed=cell.seed, **code_of(cell, *NAMES))
        result |= {"probe_accuracy": study.accuracy, "probe_chance": study.chance}
    return result
