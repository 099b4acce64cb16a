"""Loading and saving datasets: several sources joined into one."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from reverie.data.alignment import is_open, reading_of
from reverie.data.config import DataConfig
from reverie.data.dataset import UNKNOWN, Dataset, concatenate
from reverie.data.endings import with_settled_endings
from reverie.data.formats import minari
from reverie.data.formats.native import write_native
from reverie.data.inference import with_spaces
from reverie.data.jumps import with_settled_jumps
from reverie.data.labels import with_shared_labels
from reverie.data.linking import NO_ENDS, link, tidied
from reverie.data.log import Log
from reverie.data.sources import HDF5, JSON_LINES, PARQUET, SUFFIXES, TEXT, members, read
from reverie.errors import ReverieError
from reverie.storage import Location, replacing

type Source = Location | pd.DataFrame | Mapping[str, Any] | Dataset
type DataLike = Source | Sequence[Source]


def listed(data: DataLike) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def load(data: DataLike, config: DataConfig, observation_space: Any = None, action_space: Any = None) -> Dataset:
    """One dataset from all sources. Spaces that are given override those that the sources declare."""
    sources = list(chain.from_iterable(map(members, listed(data))))
    if not sources:
        raise ReverieError("No data was given. Give a file, a folder, a DataFrame or a dictionary of arrays.")
    names = [str(source) if isinstance(source, Path) else f"the {type(source).__name__} given" for source in sources]
    parts, may_hide_resets = linked([read(*pair, config) for pair in zip(sources, names, strict=True)], config)
    for part, name in zip(parts, names, strict=True):
        require_alike(parts[0], part, names[0], name)
    parts = with_shared_labels(parts, config.action_labels)
    joined = concatenate(parts)
    joined = with_settled_jumps(joined, config.jumps) if may_hide_resets or config.jumps == "resets" else joined
    joined = with_settled_endings(joined, config.endings)
    if len(parts) > 1:
        notes = tuple(note for note in joined.notes if note != NO_ENDS) + twins_note(sources)
        joined = replace(joined, notes=notes)
    declared = {"observation_space": observation_space, "action_space": action_space}
    for name in declared:
        if declared[name] is None and all(getattr(part, name) == getattr(joined, name) for part in parts):
            declared[name] = getattr(joined, name)
    return with_spaces(replace(joined.head(config.rows or joined.num_steps), **declared), config)


def linked(found: list[Any], config: DataConfig) -> tuple[Sequence[Dataset], bool]:
    """What is judged from the rows is judged once, for all sources. Also returns whether resets may be unmarked."""
    for index, part in enumerate(found):  # in place, so that no log is held twice
        found[index] = tidied(part) if isinstance(part, Log) else part
    reading = reading_of([part for part in found if isinstance(part, Log)], config.alignment)
    unmarked = all(
        isinstance(x, Log) and is_open(x) and not x.arrays.keys() & {"episode", "first", "truncated"} for x in found
    )
    for index, part in enumerate(found):
        found[index] = link(part, config, reading) if isinstance(part, Log) else part
    return found, unmarked and not config.episode_length


def twins_note(sources: Sequence[Any]) -> tuple[str, ...]:
    stems = Counter(source.with_suffix("") for source in sources if isinstance(source, Path) and source.name)
    return tuple(
        f"{stem} is there {count} times, and each is read as more steps." for stem, count in stems.items() if count > 1
    )[:1]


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
