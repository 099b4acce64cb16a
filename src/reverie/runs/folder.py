"""The files of a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

from filelock import FileLock, Timeout

from reverie.errors import ReverieError
from reverie.storage import Location, parse_versioned, replacing, versioned

LIBRARIES = (
    "reverie",
    "jax",
    "jaxlib",
    "equinox",
    "optax",
    "numpy",
    "gymnasium",
    "ale-py",
    "dm-control",
    "mujoco",
    "gymnax",
    "brax",
)


def library_versions() -> dict[str, str]:
    versions = {"python": python_version()}
    for name in LIBRARIES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


def is_offline(description: Mapping[str, Any]) -> bool:
    """Whether a stored config, or a policy's header, is that of a run on logs."""
    return "data" in description


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoint = self.path / "checkpoint.npz"
        self.policy = self.path / "policy.npz"
        self.models = self.path / "models.npz"
        self.fitting = self.path / "fitting.npz"
        self.hidden_states = self.path / "hidden-states.png"
        self.curve = self.path / "curve.png"
        self._lock = self.path / ".lock"

    def require_vacant(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(file != self._lock for file in self.path.iterdir())):
            resume = f", or continue it with: reverie resume {self.path}" if self.config.exists() else ""
            raise ReverieError(
                f"{self.path} is not an empty folder, and is never overwritten. Choose another out{resume}"
            )

    @contextmanager
    def writing(self, new: bool) -> Iterator[None]:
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
            if new:
                self.require_vacant()  # again, now that no other process can claim it
            yield
        finally:
            lock.release()

    def stopped(self, place: str) -> KeyboardInterrupt:
        return KeyboardInterrupt(f"Stopped at {place}. Continue with: reverie resume {self.path}")

    def write_config(self, config: Mapping[str, Any]) -> None:
        with replacing(self.config) as file:
            file.write(versioned(config))

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise ReverieError(f"{self.path} is not a run: it has no config.json. Give the out folder of a run.")
        return parse_versioned(self.config.read_bytes(), self.config)
