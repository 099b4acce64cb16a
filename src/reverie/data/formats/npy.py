"""NumPy's files as named arrays. Images are mapped and not read."""

import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from reverie.data.frames import Frames
from reverie.limits import require_memory
from reverie.storage import reading


class MappedRows:
    """The file is mapped anew for each read, so a thousand of them keep none open, and read pages are given back."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...]) -> None:
        self._path, self._offset, self.shape = path.absolute(), offset, shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reading(self._path):
            return np.array(np.memmap(self._path, np.uint8, "r", self._offset, self.shape)[rows])


def frames_at(path: Path, file: IO[bytes]) -> Frames | None:
    """The array that begins where `file` stands, if it holds images."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype == np.uint8 and len(shape) >= 3 and not is_fortran and all(shape):
            return Frames.of(MappedRows(path, file.tell(), shape))
    return None


class Archive(Mapping[str, Any]):
    """An npz file."""

    def __init__(self, archive: Any, path: Path) -> None:
        self._archive, self._path = archive, path

    def __getitem__(self, name: str) -> Any:
        members = self._archive.zip.NameToInfo
        member = members.get(f"{name}.npy") or members[name]
        if member.compress_type == zipfile.ZIP_STORED:
            with self._path.open("rb") as file:
                file.seek(member.header_offset + 26)  # the lengths of the member's name and extra field
                file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                if frames := frames_at(self._path, file):
                    return frames
        require_memory(member.file_size, f"'{name}' of {self._path}")
        return self._archive[name]

    def __contains__(self, name: object) -> bool:
        return name in self._archive

    def __iter__(self) -> Iterator[str]:
        return iter(self._archive)

    def __len__(self) -> int:
        return len(self._archive)


class Folder(Mapping[str, Any]):
    """An npy file for each array."""

    def __init__(self, path: Path) -> None:
        self._files = {file.stem: file for file in sorted(path.glob("[!.]*.npy"))}

    def __getitem__(self, name: str) -> Any:
        with (path := self._files[name]).open("rb") as file:
            if frames := frames_at(path, file):
                return frames
        require_memory(path.stat().st_size, path)
        return np.load(path, allow_pickle=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
