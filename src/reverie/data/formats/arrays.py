"""Named arrays: a dictionary, an npz file, or an HDF5 file of D4RL or d3rlpy."""

import re
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
from gymnasium.spaces import Box

from reverie.data.config import DataConfig, Role
from reverie.data.dataset import count_rows, join
from reverie.data.formats.hdf5 import array_of
from reverie.data.frames import Frames, is_image_like
from reverie.data.log import Log
from reverie.data.names import normalised, recognise, require_roles, unused_note, without_next
from reverie.errors import ReverieError
from reverie.limits import MOST_COLUMNS, require_at_most, require_shallow


def nest_of(node: Any, depth: int = 0) -> Any:
    """Arrays in dictionaries and tuples. Minari stores a tuple as a group of `_index_0`, `_index_1`, …."""
    require_shallow(depth, "A log")
    if isinstance(node, Mapping):
        if node and all(re.fullmatch(r"_index_\d+", str(key)) for key in node):
            return tuple(nest_of(node[f"_index_{index}"], depth + 1) for index in range(len(node)))
        return {key: nest_of(node[key], depth + 1) for key in node}
    if isinstance(node, tuple):
        return tuple(nest_of(part, depth + 1) for part in node)
    if isinstance(node, list) and node and isinstance(node[0], Mapping):
        return {key: nest_of([row[key] for row in node], depth + 1) for key in node[0]}
    if isinstance(node, h5py.Dataset):
        return array_of(node)
    return Frames.of(node) if isinstance(node, np.memmap | Frames) and is_image_like(node) else np.asarray(node)


def read_arrays(stored: Mapping[str, Any], source: str, config: DataConfig) -> Log:
    """Only the keys that have a role are read, since another may hold pickled objects."""
    if "num_episodes" in stored and "terminated_0" in stored:
        return read_d3rlpy_episodes(stored, source)
    keys = [key for key in stored if isinstance(key, str) and key not in ("discrete_action", "indices")]
    require_at_most(len(keys), MOST_COLUMNS, "arrays", source)
    roles = recognise(keys, config.columns, rest_are_observations=False)
    require_roles(roles, keys, source)

    def read(key: str) -> Any:
        try:
            return nest_of(stored[key])
        except (ValueError, KeyError) as error:
            raise ReverieError(
                f"{source}: '{key}' is not an array of numbers ({error}). Store it as one, with a row for each step."
            ) from error

    arrays: dict[Role, Any] = {}
    for role, names in roles.items():
        parts = [read(name) for name in names]
        if len(parts) > 1 and len({np.shape(part)[:1] for part in parts}) > 1:
            raise ReverieError(f"{source}: {', '.join(names)} differ in length. Give each a row for each step.")
        if len(parts) > 1 and any(map(is_image_like, parts)):
            arrays[role] = {
                without_next(normalised(name)) or normalised(name): part
                for name, part in zip(names, parts, strict=True)
            }
            continue
        arrays[role] = parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(part), -1) for part in parts])
    if "indices" in stored and "acts" in stored:
        arrays |= imitation_endings(arrays, read("indices"), source)
    space = None
    if "discrete_action" in stored and not read("discrete_action"):
        space = Box(-np.inf, np.inf, arrays["actions"].shape[1:] or (1,), np.float32)
    return Log(source, arrays, roles, action_space=space, notes=unused_note(roles, keys))


def imitation_endings(arrays: Mapping[Role, Any], splits: np.ndarray, source: str) -> dict[Role, Any]:
    """The imitation library stores where episodes split, and one flag for each that a time limit sets too."""
    steps = count_rows(arrays["actions"])
    lasts = np.append(splits, steps) - 1
    flags = arrays.get("terminated", np.zeros(len(lasts), bool))
    if splits.dtype.kind not in "iu" or (np.diff(lasts, prepend=-1) <= 0).any() or flags.shape != lasts.shape:
        raise ReverieError(f"{source}: 'indices' and 'terminal' do not split {steps:,} actions. Write the file again.")
    terminated = np.zeros(steps, bool)
    terminated[lasts] = flags
    return {"episode": np.repeat(np.arange(len(lasts)), np.diff(lasts, prepend=-1)), "terminated": terminated}


def read_d3rlpy_episodes(stored: Mapping[str, Any], source: str) -> Log:
    """Version 2 of d3rlpy's format, which has a set of keys for each episode and no final observations."""
    episodes = []
    for index in range(int(nest_of(stored["num_episodes"]))):
        name = f"observations_{index}"
        if name in stored:
            observations = nest_of(stored[name])
        else:
            observations = ()
            while f"{name}_{len(observations)}" in stored or not observations:
                observations += (nest_of(stored[f"{name}_{len(observations)}"]),)
        rewards = nest_of(stored[f"rewards_{index}"]).ravel()
        last = np.arange(1, len(rewards) + 1) == len(rewards)
        flags = {"done": last, "terminated": last & bool(nest_of(stored[f"terminated_{index}"]))}
        episodes.append(
            {"observations": observations, "actions": nest_of(stored[f"actions_{index}"]), "rewards": rewards, **flags}
        )
    return Log(source, join(episodes))
