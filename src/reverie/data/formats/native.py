"""Reverie's own npz file, which holds any `Dataset` exactly, unconnected transitions included."""

from pathlib import Path
from typing import Any

from reverie.core import spaces
from reverie.data.dataset import Dataset, Episodes
from reverie.data.inference import leaf_arrays
from reverie.storage import open_arrays, save_arrays

STEP_ARRAYS = ("origins", "successors", "rewards", "endings")
DESCRIBED = ("has_rewards", "columns", "behaviour", "doubt")


def write_native(data: Dataset, path: Path) -> None:
    def numbered(arrays: Any, space: Any) -> dict[str, Any]:
        return {str(index): array for index, (_, array) in enumerate(leaf_arrays(arrays, space, "data"))}

    header = spaces.described_spaces(data)
    save_arrays(
        path,
        "dataset",
        header | {name: getattr(data, name) for name in (*DESCRIBED, "notes", "action_labels")},
        pool=numbered(data.pool, data.observation_space),
        starts=numbered(data.episodes.starts, data.observation_space),
        actions=numbered(data.actions, data.action_space),
        steps={name: getattr(data, name) for name in STEP_ARRAYS},
        episodes={name: getattr(data.episodes, name) for name in Episodes._fields[1:]},
    )


def read_native(path: Path) -> Dataset:
    with open_arrays(path, "dataset") as (header, stored):
        observed, played = spaces.stored_spaces(header)

        def nest(group: str, space: Any) -> Any:
            parts = enumerate(spaces.leaves(space, "data"))
            return spaces.assemble(space, {leaf.path: stored[f"{group}/{index}"] for index, leaf in parts})

        steps: dict[str, Any] = {name: stored[f"steps/{name}"] for name in STEP_ARRAYS}
        return Dataset(
            pool=nest("pool", observed),
            actions=nest("actions", played),
            episodes=Episodes(nest("starts", observed), **stored.group("episodes")),
            observation_space=observed,
            action_space=played,
            notes=tuple(header["notes"]),
            action_labels=tuple(header["action_labels"]),
            **{name: header[name] for name in DESCRIBED},
            **steps,
        )
