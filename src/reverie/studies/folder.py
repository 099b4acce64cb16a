"""The files of a study, and the study as users see it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from reverie.errors import ReverieError
from reverie.limits import require_contained
from reverie.runs.folder import LOCK
from reverie.storage import PARTIAL, Location, is_vacant, parse_versioned, read_document, reading, replacing, versioned
from reverie.studies.plan import Cell, Plan, file_name


class StudyFolder:
    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser()
        self.plan = self.path / "study.json"
        self.models = self.path / "models"
        self.slurm = self.path / "slurm"
        self.report = self.path / "report.html"

    def run(self, cell: Cell) -> Path:
        return self.path / "runs" / cell.name

    def result(self, cell: Cell) -> Path:
        return self.run(cell) / "result.json"

    def failure(self, cell: Cell) -> Path:
        return self.path / "failures" / f"{cell.name}.txt"

    def data(self, cell: Cell) -> Path:
        return self.path / "data" / file_name(cell.task) / "logs.npz"

    def read(self) -> tuple[Plan, list[Cell]]:
        require_contained(self.path)
        stored = parse_versioned(read_document(self.plan), self.plan)
        with reading(self.plan):
            return msgspec.convert(stored["plan"], Plan), msgspec.convert(stored["cells"], list[Cell])

    def require_usable(self, cells: Sequence[Cell]) -> None:
        """A study may grow or shrink, but a run that has begun keeps its settings."""
        if not self.plan.exists():
            if not is_vacant(self.path, LOCK, f".{self.plan.name}{PARTIAL}"):
                raise ReverieError(
                    f"{self.path} is neither empty nor a study, and is never overwritten. Choose another out."
                )
            return
        require_contained(self.path)
        for cell in cells:
            for path, wanted in ((self.run(cell), cell.settings), (self.data(cell), recipe_of(cell))):
                if path.exists() and (mark := self.mark(path)).exists():
                    stored = flat(parse_versioned(read_document(mark), mark)["settings"])
                    for key in sorted(stored.keys() | (now := flat(wanted)).keys()):
                        if stored.get(key) != now.get(key):
                            raise ReverieError(
                                f"{path} was begun with {key} = {stored.get(key)}, and the study now says "
                                f"{now.get(key)}. Change it back, or choose another out."
                            )

    def mark(self, path: Path) -> Path:
        """Where the settings are noted that a run or a dataset was begun with."""
        return path.with_name(f"{path.name}.json")

    def write(self, path: Path, **document: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(versioned(msgspec.to_builtins(document)))

    def note_failure(self, cell: Cell, text: str) -> None:
        self.failure(cell).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.failure(cell)) as file:
            file.write(text.encode())


def recipe_of(cell: Cell) -> dict[str, Any]:
    return {"env": cell.env, "env_kwargs": cell.env_kwargs, "collect": cell.collect}


def flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    parts = (flat(v, f"{prefix}{k}.") if isinstance(v, Mapping) else {prefix + k: v} for k, v in table.items())
    return {key: value for part in parts for key, value in part.items()}


class Study:
    """A study's folder, finished or not. It can stand wherever its path can."""

    def __init__(self, path: Location) -> None:
        self.folder = StudyFolder(path)
        self.path = self.folder.path
        self.plan, self.cells = self.folder.read()

    @property
    def results(self) -> list[tuple[Cell, dict[str, Any]]]:
        """Each finished run, with what was measured of it."""
        paths = ((cell, self.folder.result(cell)) for cell in self.cells)
        return [(cell, parse_versioned(read_document(path), path)) for cell, path in paths if path.exists()]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each finished run: its task, variant, values of the grid, seed and score."""
        rows = [
            {"task": cell.task, "variant": cell.variant, **cell.setting, "seed": cell.seed, "score": result["score"]}
            for cell, result in self.results
        ]
        return pd.DataFrame(rows)

    @property
    def failures(self) -> dict[str, str]:
        """Why each run stopped that failed when it was last tried."""
        paths = {cell.name: self.folder.failure(cell) for cell in self.cells if not self.folder.result(cell).exists()}
        return {name: path.read_text() for name, path in paths.items() if path.exists()}

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r})"
