"""Loading and saving datasets: choosing the format, and joining several sources."""

import csv
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import jax
import numpy as np
import pandas as pd

from reverie.data.config import DataConfig
from reverie.data.dataset import UNKNOWN, Dataset, concatenate
from reverie.data.endings import with_settled_endings
from reverie.data.formats import minari, tables
from reverie.data.formats.arrays import read_arrays
from reverie.data.formats.native import read_native, write_native
from reverie.data.inference import with_spaces
from reverie.data.linking import NO_ENDS, link
from reverie.data.log import Log
from reverie.errors import ReverieError
from reverie.storage import HEADER, Location, replacing

Source: TypeAlias = Location | pd.DataFrame | Mapping[str, Any] | Dataset
DataLike: TypeAlias = Source | Sequence[Source]

HDF5, TEXT, PARQUET = (".h5", ".hdf5", ".hdf"), (".csv", ".tsv", ".txt"), (".parquet", ".pq")
SUFFIXES = (*HDF5, ".npz", *TEXT, *PARQUET)


def listed(data: DataLike) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def load(data: DataLike, config: DataConfig, observation_space: Any = None, action_space: Any = None) -> Dataset:
    """One dataset from all sources. Spaces that are given override those that the sources declare."""
    names, parts = [], []
    for source in chain.from_iterable(map(members, listed(data))):
        names.append(str(source) if isinstance(source, Path) else f"the {type(source).__name__} given")
        found = read(source, names[-1], config)
        parts.append(found if isinstance(found, Dataset) else link(found, config.episode_length))
        require_alike(parts[0], parts[-1], names[0], names[-1])
    if not parts:
        raise ReverieError("No data was given. Give a file, a folder, a DataFrame or a dictionary of arrays.")
    joined = with_settled_endings(concatenate(parts), config.endings)
    if len(parts) > 1:
        joined = replace(joined, notes=tuple(note for note in joined.notes if note != NO_ENDS))
    declared = {"observation_space": observation_space, "action_space": action_space}
    for name in declared:
        if declared[name] is None and all(getattr(part, name) == getattr(joined, name) for part in parts):
            declared[name] = getattr(joined, name)
    return with_spaces(replace(joined.head(config.rows or joined.num_steps), **declared), config)


def members(source: Any) -> Iterator[Any]:
    """A plain folder stands for the logs in it, with numbers in their names in order."""
    if not isinstance(source, str | PathLike):
        yield source
        return
    path = Path(source).expanduser()
    if not path.exists():
        raise ReverieError(f"{path} does not exist. Give the path of a log.")
    if not path.is_dir() or minari.data_folder(path):
        yield path
        return
    files = [file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]
    if not files:
        raise ReverieError(f"{path} is not a Minari dataset and holds no {', '.join(SUFFIXES)} file. Give a log.")
    yield from sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file.name))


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
    except UnicodeDecodeError as error:
        raise ReverieError(f"{source} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except (OSError, ValueError, KeyError, EOFError, csv.Error, zipfile.BadZipFile) as error:
        raise ReverieError(f"Cannot read {source}: {error}. Check that the file is whole and is a log.") from error


def read_file(path: Path, config: DataConfig) -> Log | Dataset:
    if folder := minari.data_folder(path):
        if not (folder / minari.MAIN_FILE).exists():
            return minari.read_arrow(folder)
        path = folder / minari.MAIN_FILE
    suffix = path.suffix.lower()
    if suffix in HDF5:
        with h5py.File(path) as file:
            return minari.read_hdf5(file, path) if "episode_0" in file else read_arrays(file, str(path), config)
    if suffix == ".npz":
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as archive:  # type: ignore[arg-type]
            is_native = HEADER in archive and any("/" in name for name in archive)
            return read_native(path) if is_native else read_arrays(archive, str(path), config)
    if suffix in PARQUET:
        return tables.read_parquet(path, config)
    if suffix in TEXT:
        return tables.read_text(path, config)
    raise ReverieError(f"{path} is of no known kind. Give a Minari folder, or one of {', '.join(SUFFIXES)}.")


def require_alike(first: Dataset, other: Dataset, first_name: str, other_name: str) -> None:
    def outline(data: Dataset) -> dict[str, Any]:
        shapes = jax.tree.map(lambda array: array.shape[1:] or (1,), (data.pool, data.actions))
        named = {f"{role} columns": list(data.columns.get(role, ())) for role in ("observations", "actions")}
        return {"observations": shapes[0], "actions": shapes[1], "rewards": data.has_rewards} | {
            role: [name.lower() for name in names] for role, names in named.items() if len(names) > 1
        }

    ours, theirs = outline(first), outline(other)
    for part in ours:
        if ours[part] != theirs.get(part, ours[part]):
            raise ReverieError(
                f"The {part} differ between {first_name} ({ours[part]}) and {other_name} ({theirs[part]}). "
                "Give logs of one task, laid out alike."
            )


def require_writable(path: Path) -> None:
    if path.suffix.lower() in (*TEXT, *PARQUET):
        raise ReverieError(f"Cannot write {path.suffix} files. Name a folder, or a file that ends in .h5 or .npz.")
    if path.exists() and (not path.is_dir() or path.suffix.lower() in SUFFIXES or any(path.iterdir())):
        raise ReverieError(f"{path} exists, and is never overwritten. Choose another out.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise ReverieError(f"Cannot write to {parent}. Choose another out.")


def save(data: Dataset, path: Path) -> None:
    """A Minari folder, or Minari's HDF5 file alone, or Reverie's npz."""
    require_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".npz":
        write_native(data, path)
        return
    if not data.is_connected or (data.successors == UNKNOWN).any() or not data.has_rewards:
        raise ReverieError("Minari holds only whole episodes, with rewards and final observations. Save as .npz.")
    is_folder = path.suffix.lower() not in HDF5
    metadata = minari.metadata_of(data, path.absolute().name if is_folder else path.stem)
    if is_folder:
        (path / "data").mkdir(parents=True)
        with replacing(path / "data" / minari.METADATA_FILE) as file:
            file.write(json.dumps(metadata, indent=2).encode())
    with replacing(path / "data" / minari.MAIN_FILE if is_folder else path) as file:
        minari.write_hdf5(data, file, metadata)
