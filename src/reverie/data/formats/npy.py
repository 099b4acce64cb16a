"""NumPy's files as named arrays. Images are mapped and not read."""

import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reverie.limits import require_memory


class Archive(Mapping[str, np.ndarray]):
    """An npz file."""

    def __init__(self, archive: Any, path: Path) -> None:
        self._archive, self._path = archive, path

    def __getitem__(self, name: str) -> np.ndarray:
        members = self._archive.zip.NameToInfo
        member = members.get(f"{name}.npy") or members[name]
        if member.compress_type == zipfile.ZIP_STORED:
            with self._path.open("rb") as file:
                file.seek(member.header_offset + 26)  # the lengths of the member's name and extra field
                file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
                    if dtype == np.uint8 and len(shape) >= 3 and not is_fortran and all(shape):
                        return np.memmap(self._path, dtype, "r", file.tell(), shape)
        require_memory(member.file_size, f"'{name}' of {self._path}")
        return self._archive[name]

    def __contains__(self, name: object) -> bool:
        return name in self._archive

    def __iter__(self) -> Iterator[str]:
        return iter(self._archive)

    def __len__(self) -> int:
        return len(self._archive)


class Folder(Mapping[str, np.ndarray]):
    """An npy file for each array."""

    def __init__(self, path: Path) -> None:
        self._files = {file.stem: file for file in sorted(path.glob("*.npy"))}

    def __getitem__(self, name: str) -> np.ndarray:
        return np.lib.format.open_memmap(self._files[name], "r")

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
