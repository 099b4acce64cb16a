"""The logs that a run learns from: reading them, runs' replays among them, and what the run records of them."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from reverie.api.policies import stored_codecs
from reverie.core.options import checked_fields
from reverie.core.spaces import described_spaces, stored_spaces
from reverie.data import files
from reverie.data.config import DataConfig
from reverie.data.dataset import Dataset, Ending
from reverie.data.frames import Frames
from reverie.errors import ReverieError
from reverie.online.logs import blank_row, dataset_of
from reverie.online.tables import Files
from reverie.runs.folder import RunFolder
from reverie.runs.words import column_list
from reverie.storage import open_arrays


def data_config(options: Mapping[str, Any]) -> DataConfig:
    return DataConfig(**checked_fields(fields(DataConfig), options))


def replay_of(folder: RunFolder, latest: int | None = None) -> Dataset:
    """The steps that a run's checkpoint holds, or about the `latest` of them."""
    if (stored := folder.read_config())["kind"] == "offline":
        raise ReverieError(f"{folder.path} was trained in an ensemble, so it has no replay. Give its logs.")
    with open_arrays(folder.checkpoint, "checkpoint") as (_, arrays):
        oldest, added, span = (arrays[f"replay/{name}"] for name in ("oldest", "added", "span"))
    codecs, oldest = stored_codecs(stored), np.maximum(oldest, added - latest // len(added) if latest else 0)
    return dataset_of(Files(blank_row(codecs, 1), folder.replay, int(span)), codecs, oldest, added)


def load(data: files.DataLike, config: DataConfig, observation_space: Any = None, action_space: Any = None) -> Dataset:
    def opened(source: Any) -> Any:
        is_run = isinstance(source, str | PathLike) and RunFolder(source).config.is_file()
        return replay_of(RunFolder(source)) if is_run and RunFolder(source).checkpoint.exists() else source

    return files.load(list(map(opened, files.listed(data))), config, observation_space, action_space)


def paths_of(data: files.DataLike) -> list[Path]:
    return [Path(source).expanduser().absolute() for source in files.listed(data) if isinstance(source, str | PathLike)]


def name_of(data: files.DataLike) -> str:
    return next((path.stem for path in paths_of(data)), "data")


def open_questions(data: Dataset, has_reward_fn: bool = False, has_termination_fn: bool = False) -> Iterator[str]:
    """What the logs leave open about what is to be learned."""
    if not (data.has_rewards or has_reward_fn):
        yield "The logs have no rewards. Name their column with --columns rewards=NAME, or give --reward-fn."
    if data.doubt:
        yield data.doubt
    unexplained = np.count_nonzero(data.endings[:-1] == Ending.UNEXPLAINED)
    if unexplained and not has_termination_fn and np.ptp(data.episodes.lengths[:-1]) > 0:
        yield (
            f"{unexplained:,} episodes end early, and the logs do not say why. Give --endings terminal if the task "
            "ended them (a failure or a goal), or --endings time-limit if they were only cut short."
        )


def require_settled(data: Dataset, has_reward_fn: bool = False, has_termination_fn: bool = False) -> None:
    for question in open_questions(data, has_reward_fn, has_termination_fn):
        raise ReverieError(question)


def checksum(data: Dataset) -> int:
    """Of images that stay in their files, only a sample counts."""
    total = 0
    for array in jax.tree.leaves((data.pool, data.actions, data.rewards, data.endings)):
        array = array[:: 1 + len(array) // 100] if isinstance(array, Frames) else array
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def record_of(data: files.DataLike, logs: Dataset, config: DataConfig) -> dict[str, Any]:
    paths = list(map(str, paths_of(data)))
    return {
        "name": name_of(data),
        "paths": paths if len(paths) == len(files.listed(data)) else None,
        "options": {name: value for name, value in asdict(config).items() if value != getattr(DataConfig, name)},
        "checksum": checksum(logs),
        "episodes": logs.num_episodes,
        "steps": logs.num_steps,
        "mean_return": logs.mean_return,
        **{name: getattr(logs, name) for name in ("behaviour", "columns", "notes", "action_labels")},
        **described_spaces(logs),
    }


def loaded_again(
    record: Mapping[str, Any], data: files.DataLike | None, prepare: Callable[[Dataset], Dataset] = lambda logs: logs
) -> Dataset:
    if data is None and not record["paths"]:
        raise ReverieError(
            "This run stopped before it had learned its data, which was not in a file. Give it again as data=."
        )
    config = data_config(record["options"] | {"action_kind": None})
    logs = prepare(load(record["paths"] if data is None else data, config, *stored_spaces(record)))
    if checksum(logs) != record["checksum"]:
        raise ReverieError("This is not the data that the run began with. Give that with --data, or start anew.")
    return logs


def lines_of(record: Mapping[str, Any]) -> dict[str, str]:
    """For a run's introduction."""
    logged = "" if record["mean_return"] is None else f", mean return {record['mean_return']:.5g}"
    return {
        "data": f"{record['name']}: {record['steps']:,} steps, {record['episodes']:,} episodes{logged}",
        "columns": column_list(record["columns"]),
        "notes": "\n".join(record["notes"]),
    }
