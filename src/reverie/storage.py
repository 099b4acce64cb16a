"""Named arrays in one file that executes nothing on load, and writes that are complete or absent."""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any, TypeAlias

import ml_dtypes
import numpy as np

from reverie.errors import ReverieError

Location: TypeAlias = str | PathLike[str]

FORMAT_VERSION = 1
HEADER = "header"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ReverieError(f"Cannot write {path}: {error.strerror}. Check the free space and permissions.") from error
    finally:
        partial.unlink(missing_ok=True)


def versioned(document: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT_VERSION, **document}, indent=2).encode()


def parse_versioned(text: bytes, path: Path) -> dict[str, Any]:
    try:
        document = json.loads(text)
        version = document["format"]
    except (ValueError, LookupError, TypeError) as error:
        raise ReverieError(f"{path} is damaged or was not written by Reverie. Restore it from a copy.") from error
    if version != FORMAT_VERSION:
        raise ReverieError(f"{path} has format {version}, and this Reverie reads {FORMAT_VERSION}. Upgrade Reverie.")
    return document


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise ReverieError(f"{path} does not exist. Give the folder of a run that has been saved.") from error
    except (OSError, zipfile.BadZipFile, ValueError, KeyError) as error:
        raise ReverieError(f"{path} is damaged or incomplete ({error}). Restore it from a copy.") from error


class Stored(Mapping[str, np.ndarray]):
    """The arrays of an open file whose names begin with `prefix`. Each is read when it is asked for."""

    def __init__(self, archive: Mapping[str, np.ndarray], path: Path, prefix: str = "") -> None:
        self._archive, self._path, self._prefix = archive, path, prefix

    def group(self, name: str) -> "Stored":
        return Stored(self._archive, self._path, f"{self._prefix}{name}/")

    def __getitem__(self, name: str) -> np.ndarray:
        with reading(self._path):
            array = self._archive[self._prefix + name]
        return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array  # NumPy stores it as raw bytes

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._archive if name.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def save_arrays(path: Path, kind: str, header: Mapping[str, Any], **groups: Mapping[str, np.ndarray]) -> None:
    arrays = {f"{group}/{name}": array for group, members in groups.items() for name, array in members.items()}
    arrays[HEADER] = np.frombuffer(versioned({"kind": kind, **header}), np.uint8)
    with replacing(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


@contextmanager
def open_arrays(path: Path, kind: str) -> Iterator[tuple[dict[str, Any], Stored]]:
    """The header and the arrays of a file that `save_arrays` wrote."""
    with reading(path):
        archive = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]
    with archive:
        stored = Stored(archive, path)
        header = parse_versioned(stored[HEADER].tobytes(), path)
        if header.get("kind") != kind:
            raise ReverieError(f"{path} holds a {header.get('kind')}, not a {kind}. Check the path.")
        yield header, stored
