"""A run as users see it."""

from typing import Any

from reverie.api.policies import load_policy
from reverie.online.policy import Policy
from reverie.runs.folder import Location, RunFolder
from reverie.runs.metrics import read_metrics


class Run:
    """A run folder, finished or not. It can stand wherever its path can."""

    def __init__(self, path: Location) -> None:
        self._folder = RunFolder(path)
        self.path = self._folder.path
        self.env: str = self._folder.read_config()["env"]["name"]
        self._loaded: tuple[tuple[int, int], Policy] | None = None

    @property
    def policy(self) -> Policy:
        """The same object each time, since it holds an episode's state, until training saves a newer one."""
        file = self._folder.policy.stat()
        if self._loaded is None or self._loaded[0] != (file.st_ino, file.st_mtime_ns):
            self._loaded = (file.st_ino, file.st_mtime_ns), load_policy(self.path)
        return self._loaded[1]

    @property
    def options(self) -> dict[str, Any]:
        """Every setting, as keywords that `reverie.train` accepts."""
        return self._folder.read_config()["options"]

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return read_metrics(self._folder)

    def summary(self) -> dict[str, Any]:
        """Where the run is, and its latest figures. One that has not been logged yet is None."""
        latest: dict[str, Any] = {}
        for row in self.metrics:
            latest |= row | ({"eval/step": row["step"]} if "eval/return" in row else {})
        figures = {"steps": "step", "frames": "frames", "updates": "updates", "seconds": "seconds"}
        figures |= {"eval_return": "eval/return", "eval_step": "eval/step"}
        return {"run": str(self.path), "env": self.env, **{name: latest.get(key) for name, key in figures.items()}}

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def load_run(path: Location) -> Run:
    """Open a run folder."""
    return Run(path)
