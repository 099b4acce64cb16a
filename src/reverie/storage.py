"""Named arrays in one file that executes nothing on load, and writes that are complete or absent."""

import json
import os
import tomllib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from reverie.errors import ReverieError, WriteError
from reverie.limits import LARGEST_JSON, require_at_most, require_memory

type Location = str | PathLike[str]
type Group = Mapping[str, np.ndarray] | Iterable[tuple[str, np.ndarray]]
"""Named arrays. Pairs are made one at a time, as they are written."""

FORMAT_VERSION = 1
HEADER = "header"
PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise WriteError(f"Cannot write {path}: {cause}. Check the free space and permissions.") from error


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` survive a loss of power. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        partial.unlink(missing_ok=True)
        try:
            with partial.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)


def new_file(out: Location) -> Path:
    """A path that is free, in a folder that exists."""
    if (path := Path(out).expanduser()).exists():
        raise ReverieError(f"{path} exists, and is never overwritten. Choose another name.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_vacant(folder: Path, *debris: str) -> bool:
    return not folder.exists() or (folder.is_dir() and all(file.name in debris for file in folder.iterdir()))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_document(path).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ReverieError(f"{path} is not valid TOML: {error}. Correct it.") from None


def read_document(path: Path) -> bytes:
    with reading(path):
        require_at_most(path.stat().st_size, LARGEST_JSON, "bytes", path)
        return path.read_bytes()


def versioned(document: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT_VERSION, **document}, indent=2).encode()


def parse_versioned(text: bytes, path: Path) -> dict[str, Any]:
    try:
        document = json.loads(text)
        version = document["format"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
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
    except (OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError, MemoryError, zlib.error) as error:
        raise ReverieError(f"{path} is damaged or incomplete ({error}). Restore it from a copy.") from error


class Stored(Mapping[str, np.ndarray]):
    """The arrays of an open file whose names begin with `prefix`. Each is read when it is asked for."""

    def __init__(self, archive: Mapping[str, np.ndarray], path: Path, prefix: str = "") -> None:
        self._archive, self._path, self._prefix = archive, path, prefix

    def group(self, name: str) -> Stored:
        return Stored(self._archive, self._path, f"{self._prefix}{name}/")

    def __getitem__(self, name: str) -> np.ndarray:
        with reading(self._path):
            array = self._archive[self._prefix + name]
        return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array  # NumPy stores it as raw bytes

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._archive if name.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def save_arrays(path: Path, kind: str, header: Mapping[str, Any], **groups: Group) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def write(name: str, array: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)

        write(HEADER, np.frombuffer(versioned({"kind": kind, **header}), np.uint8))
        for group, members in groups.items():
            for name, array in members.items() if isinstance(members, Mapping) else members:
                write(f"{group}/{name}", array)


@contextmanager
def open_arrays(path: Path, kind: str) -> Iterator[tuple[dict[str, Any], Stored]]:
    """The header and the arrays of a file that `save_arrays` wrote."""
    with reading(path):
        archive = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]
    with archive:
        assert archive.zip
        require_memory(max((member.file_size for member in archive.zip.infolist()), default=0), f"An array of {path}")
        stored = Stored(archive, path)
        header = parse_versioned(stored[HEADER].tobytes(), path)
        if header.get("kind") != kind:
            raise ReverieError(f"{path} holds a {header.get('kind')}, not a {kind}. Check the path.")
        yield header, stored
