"""A run as users see it, and how its environment is recorded."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reverie.envs.source import EnvLike, EnvSource
from reverie.errors import ReverieError
from reverie.runs.folder import RunFolder
from reverie.runs.metrics import read_metrics

if TYPE_CHECKING:
    from reverie.online.policy import Policy


class Run:
    """A run folder, finished or not."""

    def __init__(self, path: str | Path) -> None:
        self._folder = RunFolder(path)
        self.path = self._folder.path
        stored = self._folder.read_config()
        self.env: str = stored["env"]["name"]
        self.options: dict[str, Any] = stored["options"]
        """Every setting, as keywords that `reverie.train` accepts."""

    @cached_property
    def policy(self) -> "Policy":
        from reverie.api.policies import load_policy

        return load_policy(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return read_metrics(self._folder)

    def summary(self) -> dict[str, Any]:
        """Where the run is, and its latest figures. One that has not been logged yet is None."""
        latest = {name: value for row in self.metrics for name, value in row.items()}
        figures = {"steps": "step", "frames": "frames", "updates": "updates", "seconds": "seconds"}
        figures["eval_return"] = "eval/return"
        return {"run": str(self.path), "env": self.env, **{name: latest.get(key) for name, key in figures.items()}}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def load_run(path: str | Path) -> Run:
    """Open a run folder."""
    return Run(path)


def is_plain_id(env: Any) -> bool:
    """Whether `env` names an environment without naming a module to import."""
    return isinstance(env, str) and ":" not in env


def describe_env(source: EnvSource) -> dict[str, Any]:
    """What a run records of its environment. Code, and keywords that JSON would alter, must be given again."""
    try:
        storable = json.loads(json.dumps(source.kwargs, allow_nan=False)) == source.kwargs
    except (TypeError, ValueError):
        storable = False
    return {"name": source.name, "is_id": is_plain_id(source.env), "kwargs": source.kwargs if storable else None}


def stored_env(description: Mapping[str, Any]) -> str:
    if not (description["is_id"] and is_plain_id(description["name"])):
        raise ReverieError(
            f"The environment {description['name']} was given as code, and a run never imports code by itself. "
            "Give it again with --env, or env= in Python."
        )
    return description["name"]


def stored_env_kwargs(
    description: Mapping[str, Any], env: EnvLike, given: Mapping[str, Any] | None
) -> Mapping[str, Any] | None:
    """The keywords given, or else the recorded ones if `env` is the id or factory that they were for."""
    name = env if isinstance(env, str) else getattr(env, "__name__", "") if callable(env) else ""
    if given is not None or name.rpartition(":")[2] != description["name"].rpartition(":")[2]:
        return given
    if description["kwargs"] is None:
        raise ReverieError("This run's env_kwargs could not be stored as JSON. Give env_kwargs again.")
    return description["kwargs"]
