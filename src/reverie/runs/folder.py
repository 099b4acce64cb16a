"""The files of a run."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

from filelock import FileLock, Timeout

from reverie.errors import ReverieError
from reverie.limits import require_contained
from reverie.storage import PARTIAL, Location, is_vacant, parse_versioned, read_document, replacing, versioned

LOCK, WANDB_ID = ".lock", ".wandb-id"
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


@contextmanager
def locked(folder: Path, patience: float = 1.0) -> Iterator[None]:
    """Hold a folder, creating it if need be, against other processes. One that is dying gets a moment to do so."""
    lock = FileLock(folder / LOCK, timeout=patience)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ReverieError(f"Another process is writing to {folder}. Wait for it, or stop it.") from None
    except OSError as error:
        raise ReverieError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoint = self.path / "checkpoint.npz"
        self.replay = self.path / "replay"
        self.policy = self.path / "policy.npz"
        self.models = self.path / "models.npz"
        self.candidates = self.path / "candidates"
        self.fitting = self.path / "fitting.npz"
        self.hidden_states = self.path / "hidden-states.png"
        self.held_out = self.path / "held-out.npz"
        self.report = self.path / "report.html"
        self.curve = self.path / "curve.png"

    @property
    def is_probed(self) -> bool:
        """Whether the picture of the hidden states is that of the present policy."""
        return self.hidden_states.exists() and self.hidden_states.stat().st_mtime >= self.policy.stat().st_mtime

    @property
    def resume_command(self) -> str:
        return f"reverie resume {shlex.quote(str(self.path))}"

    def require_vacant(self) -> None:
        """A run that was killed before it had a config has left nothing worth keeping."""
        if not is_vacant(self.path, LOCK, WANDB_ID, f".{self.config.name}{PARTIAL}"):
            resume = f", or continue it with: {self.resume_command}" if self.config.exists() else ""
            raise ReverieError(
                f"{self.path} is not an empty folder, and is never overwritten. Choose another out{resume}"
            )

    @contextmanager
    def writing(self, new: bool) -> Iterator[None]:
        with locked(self.path):
            if new:
                self.require_vacant()  # again, now that no other process can claim it
            yield

    def stopped(self, place: str) -> KeyboardInterrupt:
        return KeyboardInterrupt(f"Stopped at {place}. Continue with: {self.resume_command}")

    def write_config(self, config: Mapping[str, Any]) -> None:
        with replacing(self.config) as file:
            file.write(versioned(config))

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise ReverieError(f"{self.path} is not a run: it has no config.json. Give the out folder of a run.")
        require_contained(self.path)
        return parse_versioned(read_document(self.config), self.config)
