"""The files of a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from os import PathLike
from pathlib import Path
from platform import python_version
from typing import Any, TypeAlias

from filelock import FileLock, Timeout

from reverie.errors import ReverieError
from reverie.runs.arrays import parse_versioned, replacing, versioned

Location: TypeAlias = str | PathLike[str]

LIBRARIES = ("reverie", "jax", "jaxlib", "equinox", "optax", "numpy", "gymnasium", "ale-py", "dm-control", "mujoco")


def library_versions() -> dict[str, str]:
    versions = {"python": python_version()}
    for name in LIBRARIES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoint = self.path / "checkpoint.npz"
        self.policy = self.path / "policy.npz"
        self.curve = self.path / "curve.png"
        self._lock = self.path / ".lock"

    def require_vacant(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(file != self._lock for file in self.path.iterdir())):
            resume = f", or continue it with: reverie resume {self.path}" if self.config.exists() else ""
            raise ReverieError(
                f"{self.path} is not an empty folder, and is never overwritten. Choose another out{resume}"
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder, creating it if need be, against other processes."""
        lock = FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise ReverieError(f"Another process is writing to {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise ReverieError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from error
        try:
            yield
        finally:
            lock.release()

    def write_config(self, config: Mapping[str, Any]) -> None:
        with replacing(self.config) as file:
            file.write(versioned(config))

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise ReverieError(f"{self.path} is not a run: it has no config.json. Give the out folder of a run.")
        return parse_versioned(self.config.read_bytes(), self.config)
