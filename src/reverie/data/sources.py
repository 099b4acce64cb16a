"""The logs that a path stands for, and the reader of each."""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from reverie.data.config import DataConfig
from reverie.data.dataset import Dataset
from reverie.data.formats import hdf5, minari, npy, tables
from reverie.data.formats.arrays import read_arrays
from reverie.data.formats.native import read_native
from reverie.data.log import Log
from reverie.data.names import recognise
from reverie.errors import ReverieError
from reverie.limits import require_contained
from reverie.storage import HEADER

HDF5, TEXT, PARQUET = (".h5", ".hdf5", ".hdf"), (".csv", ".tsv", ".txt"), (".parquet", ".pq")
JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*HDF5, ".npz", *TEXT, *PARQUET, *JSON_LINES)
NOT_A_LOG = re.compile(r"\.|~\$|__MACOSX|(readme|licen[cs]e|notes)(\.txt)?$", re.IGNORECASE)


def members(source: Any) -> Iterator[Any]:
    """A plain folder stands for the logs in it, with numbers in their names in order."""
    if not isinstance(source, str | PathLike):
        yield source
        return
    path = Path(source).expanduser()
    if not path.exists():
        raise ReverieError(f"{path} does not exist. Give the path of a log.")
    if path.is_dir():
        require_contained(path)
    if not (found := list(logs_in(path)) if path.is_dir() else [path]):
        raise ReverieError(f"{path} is not a Minari dataset and holds no {', '.join(SUFFIXES)} file. Give a log.")
    yield from found


def logs_in(folder: Path) -> Iterator[Path]:
    """Its own files or, if it has none, those of its folders."""
    if (folder / "meta" / "info.json").is_file() and (folder / "data").is_dir():  # LeRobot
        folder = folder / "data"
    entries = [path for path in folder.iterdir() if not NOT_A_LOG.match(path.name)]
    entries.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))
    files = [path for path in entries if path.suffix.lower() in SUFFIXES and path.is_file()]
    if (
        minari.data_folder(folder)
        or "actions" in recognise(list(npy.Folder(folder)), None, False)
        or (not files and npy.Folder(folder))
    ):
        yield folder
    elif files:
        yield from files
    else:
        for child in entries:
            yield from logs_in(child) if child.is_dir() and not child.is_symlink() else ()


def read(source: Any, name: str, config: DataConfig) -> Log | Dataset:
    if isinstance(source, Dataset):
        return source
    if isinstance(source, pd.DataFrame):
        return tables.read_frames([source], name, config)
    if isinstance(source, Mapping):
        return read_arrays(source, name, config)
    if not isinstance(source, Path):
        raise ReverieError(f"Cannot read logs from {name}. Give a path, a DataFrame or a dictionary of arrays.")
    try:
        return read_file(source, config)
    except UnicodeError as error:
        raise ReverieError(
            f"{source} is not {config.encoding} text. Save it as CSV in UTF-8, "
            "or give --encoding, such as cp1252 or utf-16."
        ) from error
    except (
        OSError,
        ValueError,
        LookupError,
        EOFError,
        MemoryError,
        RuntimeError,
        zlib.error,
        csv.Error,
        zipfile.BadZipFile,
    ) as error:
        raise ReverieError(f"Cannot read {source}: {error}. Check that the file is whole and is a log.") from error


def read_file(path: Path, config: DataConfig) -> Log | Dataset:
    if folder := minari.data_folder(path):
        if not (folder / minari.MAIN_FILE).exists():
            return minari.read_arrow(folder)
        path = folder / minari.MAIN_FILE
    suffix = path.suffix.lower()
    if path.is_dir():
        return read_arrays(npy.Folder(path), str(path), config)
    if suffix in HDF5:
        with hdf5.open_contained(path) as file:
            return minari.read_hdf5(file, path) if "episode_0" in file else read_arrays(file, str(path), config)
    if suffix == ".npz":
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as archive:  # type: ignore[arg-type]
            is_native = HEADER in archive and any("/" in name for name in archive)
            return read_native(path) if is_native else read_arrays(npy.Archive(archive, path), str(path), config)
    if suffix in PARQUET:
        return tables.read_parquet(path, config)
    if suffix in TEXT:
        return tables.read_text(path, config)
    if suffix in JSON_LINES:
        return tables.read_json_lines(path, config)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ReverieError(f"{path} is a workbook. Save its sheet as CSV, or pass pandas.read_excel's DataFrame.")
    raise ReverieError(f"{path} is of no known kind. Give a Minari folder, or one of {', '.join(SUFFIXES)}.")
