"""Minari datasets, read and written directly. Minari's own loader may import the code that a dataset names."""

import json
import re
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces
from PIL import Image

from reverie.data.config import Role
from reverie.data.dataset import Dataset, Ending, count_rows, join, take
from reverie.data.formats.arrays import nest_of
from reverie.data.log import Log
from reverie.errors import ReverieError
from reverie.limits import require_contained, require_shallow
from reverie.storage import read_document

MAIN_FILE, METADATA_FILE = "main_data.hdf5", "metadata.json"
KEYS: dict[Role, str] = {
    "observations": "observations",
    "actions": "actions",
    "rewards": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
WRITTEN_VERSION = "0.5.3"
"""The version of Minari's format that is written. Minari opens only versions that it lists."""


def data_folder(path: Path) -> Path | None:
    """Where the files are, if `path` is a Minari dataset or its `data` folder."""
    for folder in (path / "data", path):
        if (folder / MAIN_FILE).is_file() or ((folder / METADATA_FILE).is_file() and (folder / "0").is_dir()):
            return folder
    return None


def stored_metadata(folder: Path) -> dict[str, Any]:
    path = folder / METADATA_FILE
    if path.is_symlink():
        require_contained(folder)
    return json.loads(read_document(path)) if path.is_file() else {}


def read_hdf5(file: h5py.File, path: Path) -> Log:
    """Older datasets, and single files that Reverie writes, keep the metadata in attributes."""
    metadata = dict(file.attrs) | (stored_metadata(path.parent) if path.name == MAIN_FILE else {})
    names = sorted((name for name in file if re.fullmatch(r"episode_\d+", name)), key=lambda name: int(name[8:]))
    episodes = {name: {role: nest_of(file[name][key]) for role, key in KEYS.items()} for name in names}
    return log_of(episodes, metadata, str(path))


def read_arrow(folder: Path) -> Log:
    """Every column has a row for the final observation. In the other columns that row is padding."""
    metadata, episodes = stored_metadata(folder), {}
    for part in sorted((path for path in folder.iterdir() if path.name.isdecimal()), key=lambda path: int(path.name)):
        files = sorted(part.glob("part-*"))
        table = pa.concat_tables(
            pq.read_table(file) if file.suffix == ".parquet" else pa.ipc.open_file(file).read_all() for file in files
        )
        arrays = {role: nest_of_column(table[key].combine_chunks()) for role, key in KEYS.items()}
        episodes[f"episode {part.name}"] = take(arrays, np.s_[:-1]) | {"observations": arrays["observations"]}
    return log_of(episodes, metadata, str(folder))


def nest_of_column(column: pa.Array) -> Any:
    if pa.types.is_struct(column.type):
        parts = {field.name: nest_of_column(column.field(field.name)) for field in column.type}
        return tuple(parts.values()) if list(parts) == list(map(str, range(len(parts)))) else parts
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)


def log_of(episodes: Mapping[str, dict[Role, Any]], metadata: Mapping[str, Any], source: str) -> Log:
    for name, episode in episodes.items():
        steps = len(episode["rewards"])
        for role, key in KEYS.items():
            if (rows := count_rows(episode[role])) != steps + (role == "observations"):
                raise ReverieError(f"{source}: {name} has {rows} {key} for {steps} rewards. Write the dataset again.")
        # The episode is the group, whatever the flags inside it say.
        last = np.arange(1, steps + 1) == steps
        episode |= {"terminated": last & episode["terminated"].ravel().astype(bool), "truncated": last}
    observed, played = (
        space_of(json.loads(metadata[name])) if name in metadata else None
        for name in ("observation_space", "action_space")
    )
    kept = [episode for episode in episodes.values() if len(episode["rewards"])]
    if not kept:
        raise ReverieError(f"{source} holds no steps. Give a log with at least one.")
    for episode in kept:
        episode["observations"] = without_jpeg(episode["observations"], observed)
    behaviour = json.loads(metadata["behaviour"]) if "behaviour" in metadata else None
    return Log(
        source,
        join(kept),
        observation_space=observed,
        action_space=played,
        behaviour=behaviour,
        action_labels=tuple(json.loads(metadata.get("action_labels", "[]"))),
    )


def without_jpeg(values: Any, space: Any) -> Any:
    """By default Minari stores each image as the bytes of a JPEG file."""
    if isinstance(space, spaces.Dict):
        return {key: without_jpeg(values[key], part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(without_jpeg(*pair) for pair in zip(values, space.spaces, strict=True))
    if (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and values.ndim <= 2
        and bytes(values[0])[:3] == b"\xff\xd8\xff"
    ):
        is_raw = np.size(values[0]) == space.low.size
        return (
            values
            if is_raw
            else np.stack([np.asarray(Image.open(BytesIO(bytes(frame)), formats=["JPEG"])) for frame in values])
        )
    return values


def space_of(stored: Mapping[str, Any], depth: int = 0) -> spaces.Space:
    require_shallow(depth, "A stored space")
    match stored["type"]:
        case "Dict":
            return spaces.Dict({key: space_of(part, depth + 1) for key, part in stored["subspaces"].items()})
        case "Tuple":
            return spaces.Tuple([space_of(part, depth + 1) for part in stored["subspaces"]])
        case "Box":
            low, high = (np.array(stored[end], stored["dtype"]).reshape(stored["shape"]) for end in ("low", "high"))
            return spaces.Box(low, high, dtype=stored["dtype"])
        case "Discrete":
            return spaces.Discrete(stored["n"], start=stored["start"], dtype=stored.get("dtype", "int64"))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(stored["nvec"], stored.get("dtype", "int64"), start=stored.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(stored["n"])
    raise ValueError(f"a {stored['type']} space has no fixed size")


def stored_space(space: Any) -> dict[str, Any]:
    """The inverse of `space_of`."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "subspaces": {key: stored_space(part) for key, part in space.spaces.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [stored_space(part) for part in space.spaces]}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Discrete():
            details = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            details = {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case _:
            details = {"type": "Box", "shape": space.shape, "low": space.low.tolist(), "high": space.high.tolist()}
    return {**details, "dtype": str(space.dtype)}


def metadata_of(data: Dataset, name: str) -> dict[str, Any]:
    name = re.sub(r"[^\w-]", "-", name)
    metadata = {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": WRITTEN_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(data.episodes.lengths),
        "total_steps": data.num_steps,
        "observation_space": json.dumps(stored_space(data.observation_space)),
        "action_space": json.dumps(stored_space(data.action_space)),
    }
    return metadata | {
        name: json.dumps(value) for name in ("behaviour", "action_labels") if (value := getattr(data, name))
    }


def flattened(nest: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(nest, tuple):
        nest = {f"_index_{index}": part for index, part in enumerate(nest)}
    if isinstance(nest, dict):
        for key, part in nest.items():
            yield from flattened(part, f"{name}/{key}")
    else:
        yield name, nest


def write_hdf5(data: Dataset, target: IO[bytes], metadata: Mapping[str, Any]) -> None:
    with h5py.File(target, "w", libver=("v110", "v110")) as file:
        file.attrs.update(metadata)
        ends = np.cumsum(data.episodes.lengths)
        for index, (first, end) in enumerate(zip(ends - data.episodes.lengths, ends, strict=True)):
            steps, group = np.s_[first:end], file.create_group(f"episode_{index}")
            group.attrs.update({"id": index, "total_steps": end - first})
            arrays = {
                "observations": take(data.pool, np.append(data.origins[steps], data.successors[end - 1])),
                "actions": take(data.actions, steps),
                "rewards": data.rewards[steps],
                "terminations": data.endings[steps] == Ending.TERMINATED,
                "truncations": data.endings[steps] > Ending.TERMINATED,
            }
            for name, array in flattened(arrays, "."):
                group[name] = np.asarray(array)
