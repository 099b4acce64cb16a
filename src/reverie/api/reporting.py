"""Writing reports, from the folders of runs and studies."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from reverie.api.offline import Function, rules_for
from reverie.api.probing import probe
from reverie.api.runs import Run
from reverie.api.worlds import ensemble_world, latent_world
from reverie.core.options import suggestion
from reverie.core.spaces import stored_spaces
from reverie.errors import ReverieError
from reverie.figures import rendered, styled
from reverie.offline.rules import NAMES
from reverie.reports.page import Page, require_replaceable
from reverie.reports.run import learning_curve, run_page
from reverie.reports.scores import Scoreboard
from reverie.reports.study import study_page
from reverie.runs.folder import RunFolder
from reverie.runs.metrics import read_metrics
from reverie.storage import Location, replacing
from reverie.studies.folder import Study, StudyFolder
from reverie.worlds.comparison import Comparison


@dataclass(frozen=True)
class Report:
    """It can stand wherever the page's path can."""

    path: Path
    tables: Mapping[str, pd.DataFrame]
    """By the names of their CSV files."""
    protocol: str | None = None
    """What a score is, if the report is on several runs."""

    def __fspath__(self) -> str:
        return str(self.path)


def report(*runs: Any, out: Location | None = None, **functions: Function) -> Report:
    """Write one page on a run, on a study, or on several runs, given one by one, as a list or as their parent folder.

    An offline run's hidden states are studied first, if they have not been and its `functions`, if any, are given.
    """
    for name in functions.keys() - set(NAMES):
        raise ReverieError(f"There is no option {name}. {suggestion(name, ('out', *NAMES), 'Leave it out.')}")
    paths = [
        Path(run).expanduser() for given in runs for run in (given if isinstance(given, list | tuple) else [given])
    ]
    if not paths:
        raise ReverieError("No run is given. Name a run's folder, a study's, or several runs.")
    target = Path(out).expanduser() if out else (paths[0] if len(paths) == 1 else Path()) / "report.html"
    require_replaceable(target)
    if len(paths) == 1 and (folder := RunFolder(paths[0])).config.exists():
        stored = folder.read_config()
        if (
            folder.models.exists()
            and folder.policy.exists()
            and not folder.is_probed
            and (functions or not stored["functions"])
        ):
            probe(folder.path, **functions)  # type: ignore[arg-type]
        (page := page_of(folder)).write(target)
        return Report(target, page.tables)
    if len(paths) == 1 and StudyFolder(paths[0]).plan.exists():
        board = Scoreboard.of_study(Study(paths[0]))
    else:
        board = Scoreboard.of_runs([folder for path in paths for folder in runs_in(path)])
    if not board.entries:
        raise ReverieError("None of these runs has a score yet. Let them finish, with evaluation on.")
    with styled():
        (page := study_page(board)).write(target)
    return Report(target, page.tables, board.protocol)


def runs_in(path: Path) -> list[RunFolder]:
    return [RunFolder(file.parent) for file in sorted(path.rglob("metrics.jsonl"))] or [RunFolder(path)]


def page_of(folder: RunFolder) -> Page:
    stored = folder.read_config()
    comparison, run = comparison_of(folder, stored), Run(folder.path)
    with styled():
        return run_page(folder, stored, read_metrics(folder), run.models, run.verdict, comparison)


def comparison_of(folder: RunFolder, stored: Mapping[str, Any]) -> Comparison | None:
    """None if the run has no model to predict with, or no steps to predict, yet."""
    if folder.models.exists():
        return ensemble_world(folder, stored, rules_for(*stored_spaces(stored), {})).compare()
    if (
        stored["options"].get("agent", "custom") != "custom"
        and Run(folder.path).summary()["updates"]
        and folder.checkpoint.exists()
    ):
        return latent_world(folder, stored).compare()
    return None


def finish_run(folder: RunFolder) -> None:
    with styled(), replacing(folder.curve) as file:
        file.write(rendered(learning_curve(read_metrics(folder), folder.read_config()), "png"))
    page_of(folder).write(folder.report)
