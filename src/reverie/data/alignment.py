"""Logs whose rewards, or rewards and actions, stand beside the observation that they led to."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.data.config import Alignment, Role
from reverie.data.dataset import count_rows
from reverie.data.endings import boundaries
from reverie.data.log import Log, finite_rows, flagged_rows
from reverie.data.names import normalised
from reverie.errors import ReverieError

MOVED: dict[Alignment, tuple[Role, ...]] = {"departure": (), "mixed": ("rewards",), "arrival": ("rewards", "actions")}
EMPTY: dict[Role, float] = {"actions": np.nan, "rewards": 0}


def zero_rows(arrays: Any) -> np.ndarray:
    return np.all([~array.reshape(len(array), -1).any(1) for array in jax.tree.leaves(arrays)], 0)


class Reading(NamedTuple):
    alignment: Alignment = "departure"
    padded: bool = False
    """As in RLDS, the rows with is_last hold the final observation, and zeros for the action and the reward."""


def is_open(log: Log) -> bool:
    """Next observations would settle the alignment."""
    return "next_observations" not in log.arrays and count_rows(log.arrays["observations"]) == len(log)


def last_rows(log: Log) -> np.ndarray:
    lasts = boundaries(log) | flagged_rows(log)
    lasts |= np.append(np.diff(log.arrays["stream"]) != 0, True) if "stream" in log.arrays else False
    return np.append(lasts[:-1], True)


def evidence(log: Log) -> Counter[tuple[str, str]]:
    """How many rows of each kind show each pattern."""
    lasts, actions, rewards = last_rows(log), log.arrays["actions"], log.arrays.get("rewards", np.ones(len(log)))
    has_final_rows = any(normalised(name) == "is_last" for name in log.columns.get("done", ()))
    kinds = {
        "all": np.s_[:],
        "first": np.append(True, lasts[:-1]) & ~lasts,  # a second flag, or a closing row, begins nothing
        "final": log.arrays["done"] == 1 if has_final_rows else np.s_[:0],
    }
    idle = zero_rows(actions) & (not log.action_labels)
    patterns = {"any": np.ones(len(log), bool), "no action": ~finite_rows(actions), "no reward": np.isnan(rewards)}
    patterns |= {
        "idle": idle,
        "unrewarded": rewards == 0,
        "zeros": idle & ((rewards == 0) | ("rewards" not in log.arrays)),
    }
    return Counter(
        {(kind, name): np.count_nonzero(x[rows]) for kind, rows in kinds.items() for name, x in patterns.items()}
    )


def reading_of(logs: Sequence[Log], alignment: Alignment | None) -> Reading:
    """Nothing has led to an episode's first observation. Empty cells say so, and zeros only suggest it."""
    for log in logs if alignment and MOVED[alignment] else ():
        if not is_open(log):
            raise ReverieError(f"{log.source} has next observations, which settle its alignment. Leave that out.")
    counts = sum(map(evidence, filter(is_open, logs)), Counter[tuple[str, str]]())

    def always(kind: str, pattern: str) -> bool:
        return 0 < counts[kind, pattern] == counts[kind, "any"]

    def beyond_chance(kind: str, pattern: str) -> bool:
        return always(kind, pattern) and (counts["all", pattern] / counts["all", "any"]) ** counts[kind, "any"] < 0.01

    if alignment:
        return Reading(alignment, always("final", "zeros"))
    if always("first", "no action") or always("first", "no reward"):
        return Reading("arrival" if always("first", "no action") else "mixed")
    padded = beyond_chance("final", "zeros")
    if counts["final", "any"]:
        doubt = "no reward" if always("first", "unrewarded") and not padded else None
    else:
        is_idle = always("first", "unrewarded") and beyond_chance("first", "idle") and counts["first", "any"] >= 3
        doubt = "a zero action and reward" if is_idle else None
    if doubt:
        raise ReverieError(
            f"{logs[0].source}: every episode begins with {doubt}, as when a row holds what led to its observation. "
            "Give --alignment arrival if its action and reward did, mixed if only its reward did, or else departure."
        )
    return Reading(padded=padded)


def aligned(log: Log, reading: Reading) -> Log:
    """With each reward and action beside the observation that the action was taken at, and none on a final row."""
    if reading == Reading() or not is_open(log):
        return log
    lasts, shifted = last_rows(log), MOVED[reading.alignment]

    def moved(role: Role, array: np.ndarray) -> np.ndarray:
        array = np.roll(array, -(role in shifted), 0).astype(np.result_type(array, np.float32))
        array[lasts] = EMPTY[role]
        return array

    changed = {role: jax.tree.map(partial(moved, role), log.arrays[role]) for role in EMPTY if role in log.arrays}
    note = f"The {' and '.join(shifted)} are read as those that led to their row."
    log = log.with_arrays(**changed).noting(note if shifted else "Rows with is_last only close an episode.")
    return log.only(np.flatnonzero(~(lasts & np.append(True, lasts[:-1]))))  # a lone observation is no step
