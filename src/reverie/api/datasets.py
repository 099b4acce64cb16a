"""Loading, saving and describing datasets."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from reverie.api import logs
from reverie.data import files
from reverie.data.dataset import Dataset
from reverie.storage import Location


def load_dataset(
    data: files.DataLike,
    *,
    observation_space: gym.Space | None = None,
    action_space: gym.Space | None = None,
    **options: Any,
) -> Dataset:
    """Read logs: a file, a folder, an online run, a DataFrame, a dictionary of arrays, a `Dataset`, or a list of them.

    `options` are those of `reverie inspect --help`, with underscores. Spaces that are not given are inferred.
    """
    return logs.load(data, logs.data_config(options), observation_space, action_space)


def save_dataset(data: Dataset, out: Location) -> None:
    """Write a Minari folder, or one file if `out` ends in .h5 or .npz. Only npz holds unconnected transitions."""
    files.save(data, Path(out).expanduser())
