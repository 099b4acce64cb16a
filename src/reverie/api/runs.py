"""A run as users see it, and the folder and options that it starts or resumes with."""

import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from reverie.api.own_models import ModelFactory
from reverie.api.policies import load_policy
from reverie.core.options import checked_options
from reverie.errors import ReverieError
from reverie.policies.policy import Policy
from reverie.runs.config import ADJUSTABLE
from reverie.runs.folder import RunFolder
from reverie.runs.metrics import read_metrics
from reverie.runs.verdicts import Verdict, candidates_in
from reverie.storage import Location, open_arrays, reading


class Run:
    """A run folder, finished or not. It can stand wherever its path can."""

    def __init__(self, path: Location, agent: ModelFactory | str | None = None) -> None:
        self.agent = agent
        """The run's world model, if that is the user's own."""
        self._folder = RunFolder(path)
        self.path = self._folder.path
        stored = self._folder.read_config()
        self.env: str | None = stored["env"]["name"] if stored["env"] else None
        self.data: dict[str, Any] | None = stored.get("data")
        """What was read from its logs, if it had any."""
        self._loaded: tuple[tuple[int, int], Policy] | None = None

    @property
    def policy(self) -> Policy:
        """The same object each time, since it holds an episode's state, until training saves a newer one."""
        with reading(self._folder.policy):
            file = self._folder.policy.stat()
        if self._loaded is None or self._loaded[0] != (file.st_ino, file.st_mtime_ns):
            self._loaded = (file.st_ino, file.st_mtime_ns), load_policy(self)
        return self._loaded[1]

    @property
    def options(self) -> dict[str, Any]:
        """Every setting, as keywords that `reverie.train` or `reverie.train_offline` accepts."""
        return self._folder.read_config()["options"] | ({"agent": self.agent} if self.agent else {})

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return read_metrics(self._folder)

    @property
    def models(self) -> list[dict[str, Any]]:
        """Of an offline run: each fitted model's held-out `error`, whether it was `kept`, and if it is a `judge`."""
        if not self._folder.models.exists():
            return []
        with open_arrays(self._folder.models, "ensemble") as (header, _):
            return header["fits"]

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """Of an offline run: the judges' estimate for each policy that it chose from, with that policy's `path`."""
        return [row | {"path": self._folder.candidates / f"{row['number']}.npz"} for row in candidates_in(self.metrics)]

    @property
    def verdict(self) -> Verdict | None:
        """Of a run on logs alone: how its policy compares with them. In an ensemble, None until the run has ended."""
        if self.data and self._folder.read_config()["kind"] == "latent":
            return Verdict(logged_return=self.data["mean_return"])
        return Verdict.latest(self.metrics)

    def summary(self) -> dict[str, Any]:
        """Where the run is, and its latest figures. One that has not been logged yet is None."""
        latest: dict[str, Any] = {}
        for row in self.metrics:
            latest |= row | ({"eval/step": row["step"]} if "eval/return" in row else {})
        figures = {"steps": "step", "frames": "frames", "updates": "updates", "seconds": "seconds"}
        figures |= {"eval_return": "eval/return", "eval_step": "eval/step"}
        summary = {"run": str(self.path), "env": self.env, **{name: latest.get(key) for name, key in figures.items()}}
        if self.data:
            summary |= {"data": self.data["name"], "logged_return": self.data["mean_return"]}
        if self._folder.models.exists():
            summary |= {"models": self.models, "horizon": self.options["horizon"]}
            summary |= {"imagined_return": latest.get("imagined/episode_return")}
        if verdict := self.verdict:
            summary |= {"verdict": verdict.summary()}
        return summary

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def load_run(path: Location, agent: ModelFactory | str | None = None) -> Run:
    """Open a run folder. `agent` is as for `load_policy`."""
    return Run(path, agent)


def vacant_folder(out: Location | None, task: str) -> RunFolder:
    """`out`, or by default a new folder that is named after the task and the time."""
    name = re.sub(r"[^\w.-]+", "-", task).strip("-")
    folder = RunFolder(Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]) if out is None else out)
    folder.require_vacant()
    return folder


def adjusted_options(folder: RunFolder, config: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """The run's stored options, with those changes that a resumed run allows. `config` is their class."""
    stored, given = checked_options(config, folder.read_config()["options"]), checked_options(config, options)
    for name, value in given.items():
        if name not in ADJUSTABLE and value != stored[name]:
            raise ReverieError(
                f"{name} is {stored[name]} in this run and cannot become {value}. "
                f"Only {', '.join(ADJUSTABLE)} can change; otherwise start a new run."
            )
    return stored | given
