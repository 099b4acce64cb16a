"""Opening HDF5 files without being led to other files."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from reverie.data.frames import Frames, is_image_like
from reverie.errors import ReverieError
from reverie.limits import require_memory
from reverie.storage import reading


def leads_out(path: Any, name: str) -> ReverieError:
    return ReverieError(f"{path}: '{name}' lies in another file, and such links are never followed. Copy it in.")


def open_contained(path: Path) -> h5py.File:
    file = h5py.File(path)
    outside = file.id.links.visit(lambda name, link: name if link.type >= h5py.h5l.TYPE_EXTERNAL else None, info=True)
    if outside:
        file.close()
        raise leads_out(path, outside.decode())
    return file


class StoredRows:
    def __init__(self, array: h5py.Dataset) -> None:
        self.shape, self._path, self._name = array.shape, Path(array.file.filename).absolute(), array.name

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reading(self._path), h5py.File(self._path) as file:
            return file[self._name][rows]


def array_of(stored: h5py.Dataset) -> Any:
    layout = stored.id.get_create_plist()
    if layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
        raise leads_out(stored.file.filename, stored.name)
    if is_image_like(stored):
        return Frames.of(StoredRows(stored))
    require_memory(stored.nbytes, stored)
    return np.asarray(stored[()])
