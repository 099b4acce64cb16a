"""Loading and saving datasets: several sources joined into one."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import jax
import pandas as pd

from reverie.data.config import DataConfig
from reverie.data.dataset import UNKNOWN, Dataset, concatenate
from reverie.data.endings import with_settled_endings
from reverie.data.formats import minari
from reverie.data.formats.native import write_native
from reverie.data.inference import with_spaces
from reverie.data.labels import with_shared_labels
from reverie.data.linking import NO_ENDS, link
from reverie.data.sources import HDF5, JSON_LINES, PARQUET, SUFFIXES, TEXT, members, read
from reverie.errors import ReverieError
from reverie.storage import Location, replacing

Source: TypeAlias = Location | pd.DataFrame | Mapping[str, Any] | Dataset
DataLike: TypeAlias = Source | Sequence[Source]


def listed(data: DataLike) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def load(data: DataLike, config: DataConfig, observation_space: Any = None, action_space: Any = None) -> Dataset:
    """One dataset from all sources. Spaces that are given override those that the sources declare."""
    names, parts = [], []
    for source in chain.from_iterable(map(members, listed(data))):
        names.append(str(source) if isinstance(source, Path) else f"the {type(source).__name__} given")
        found = read(source, names[-1], config)
        parts.append(found if isinstance(found, Dataset) else link(found, config))
        require_alike(parts[0], parts[-1], names[0], names[-1])
    if not parts:
        raise ReverieError("No data was given. Give a file, a folder, a DataFrame or a dictionary of arrays.")
    parts = list(with_shared_labels(parts, config.action_labels))
    joined = with_settled_endings(concatenate(parts), config.endings)
    if len(parts) > 1:
        joined = replace(joined, notes=tuple(note for note in joined.notes if note != NO_ENDS))
    declared = {"observation_space": observation_space, "action_space": action_space}
    for name in declared:
        if declared[name] is None and all(getattr(part, name) == getattr(joined, name) for part in parts):
            declared[name] = getattr(joined, name)
    return with_spaces(replace(joined.head(config.rows or joined.num_steps), **declared), config)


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
    if path.suffix.lower() in (*TEXT, *PARQUET, *JSON_LINES):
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
