"""Loading, saving and describing datasets."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from reverie.core.options import checked_fields
from reverie.data import files
from reverie.data.config import DataConfig
from reverie.data.dataset import UNKNOWN, Dataset, Ending
from reverie.data.inference import inferred_horizon, leaf_arrays
from reverie.storage import Location


def load_dataset(
    data: files.DataLike,
    *,
    observation_space: gym.Space | None = None,
    action_space: gym.Space | None = None,
    **options: Any,
) -> Dataset:
    """Read logs: a file, a folder, a DataFrame, a dictionary of arrays, a `Dataset`, or a list of them.

    `options` are those of `reverie inspect --help`, with underscores. Spaces that are not given are inferred.
    """
    config = DataConfig(**checked_fields(fields(DataConfig), options))
    return files.load(data, config, observation_space, action_space)


def save_dataset(data: Dataset, out: Location) -> None:
    """Write a Minari folder, or one file if `out` ends in .h5 or .npz. Only npz holds unconnected transitions."""
    files.save(data, Path(out).expanduser())


def inspect(data: files.DataLike, **options: Any) -> dict[str, Any]:
    """What `load_dataset` understands of logs, as data for JSON."""
    logs = load_dataset(data, **options)
    lengths, returns = logs.episode_lengths, logs.episode_returns if logs.has_rewards else np.empty(0)
    horizon, reason = inferred_horizon(logs)
    return {
        "episodes": logs.num_episodes,
        "steps": logs.num_steps,
        "mean_return": logs.mean_return,
        "return_range": [returns.min().item(), returns.max().item()] if returns.size else None,
        "length_range": [lengths.min().item(), lengths.max().item()] if lengths.size else None,
        "endings": {
            ending.name.lower(): int(np.count_nonzero(logs.endings == ending))
            for ending in (Ending.TERMINATED, Ending.TRUNCATED, Ending.UNFINISHED, Ending.UNEXPLAINED)
        },
        "steps_without_next_observation": int(np.count_nonzero(logs.successors == UNKNOWN)),
        "observation_space": str(logs.observation_space),
        "action_space": str(logs.action_space),
        "horizon": horizon,
        "horizon_reason": reason,
        "columns": {role: list(names) for role, names in logs.columns.items()},
        "behaviour": logs.behaviour,
        "notes": [*logs.notes, *remarks(logs)],
    }


def remarks(data: Dataset) -> list[str]:
    notes = [] if data.has_rewards else ["There are no rewards. Name their column with --columns, or give --reward-fn."]
    for leaf, values in leaf_arrays(data.pool, data.observation_space, "observation"):
        if values.ndim <= 2 and (constant := np.flatnonzero(values.min(0) == values.max(0))).size:
            notes.append(f"Entries {constant.tolist()} of '{leaf.name}' never change, so a policy ignores them.")
    return notes
