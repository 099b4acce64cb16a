"""Logs whose rewards, or rewards and actions, stand beside the observation that they led to."""

from typing import Any

import jax
import numpy as np

from reverie.data.config import Alignment, Role
from reverie.data.dataset import count_rows
from reverie.data.endings import boundaries
from reverie.data.log import FLAGS, Log, finite_rows
from reverie.data.names import normalised
from reverie.errors import ReverieError

MOVED: dict[Alignment, tuple[Role, ...]] = {"departure": (), "mixed": ("rewards",), "arrival": ("rewards", "actions")}
EMPTY: dict[Role, float] = {"actions": np.nan, "rewards": 0}


def zero_rows(arrays: Any) -> np.ndarray:
    return np.all([~array.reshape(len(array), -1).any(1) for array in jax.tree.leaves(arrays)], 0)


def is_telling(pattern: np.ndarray, rows: np.ndarray) -> bool:
    """Whether all of `rows` show a `pattern` that chance would hardly give them."""
    return bool(pattern[rows].all()) and pattern.mean() ** rows.sum() < 0.01


def aligned(log: Log, alignment: Alignment | None) -> Log:
    """With each reward and action beside the observation that the action was taken at, and none on a final row."""
    if "next_observations" in log.arrays or count_rows(log.arrays["observations"]) != len(log):
        if alignment and MOVED[alignment]:
            raise ReverieError(f"{log.source} has next observations, which settle its alignment. Leave that out.")
        return log
    lasts = np.any([boundaries(log), *(log.arrays[role] == 1 for role in log.arrays.keys() & FLAGS[:3])], 0)
    lasts |= np.append(np.diff(log.arrays["stream"]) != 0, True) if "stream" in log.arrays else False
    lasts[-1] = True
    # An ending that is flagged twice, or followed by a closing row, begins nothing.
    firsts = np.append(True, lasts[:-1]) & ~lasts
    has_final_rows = any(normalised(name) == "is_last" for name in log.columns.get("done", ()))
    if alignment is None:
        alignment = evident_alignment(log, firsts, has_final_rows) if firsts.any() else "departure"
    if not (MOVED[alignment] or has_final_rows) or (has_final_rows and not (MOVED[alignment] or is_padded(log))):
        return log

    def moved(array: np.ndarray, by: int, empty: float) -> np.ndarray:
        array = np.roll(array, -by, 0).astype(np.result_type(array, np.float32))
        array[lasts] = empty
        return array

    changed = {
        role: jax.tree.map(lambda x: moved(x, role in MOVED[alignment], empty), log.arrays[role])  # noqa: B023
        for role, empty in EMPTY.items()
        if role in log.arrays
    }
    whose = " and ".join(MOVED[alignment])
    note = (
        f"The {whose} are read as those that led to their row." if whose else "Rows with is_last only close an episode."
    )
    log = log.with_arrays(**changed).noting(note)
    return log.only(np.flatnonzero(~(lasts & np.append(True, lasts[:-1]))))  # a lone observation is no step


def is_padded(log: Log) -> bool:
    """Whether, as in RLDS, the rows with is_last hold the final observation, and zeros for the action and reward."""
    rows, roles = log.arrays["done"] == 1, log.arrays.keys() & {"actions", "rewards"}
    return bool(rows.any()) and is_telling(zero_rows([log.arrays[role] for role in roles]), rows)


def evident_alignment(log: Log, firsts: np.ndarray, has_final_rows: bool) -> Alignment:
    """Nothing has led to an episode's first observation. Empty cells say so, and zeros only suggest it."""
    actions, rewards = log.arrays["actions"], log.arrays.get("rewards")
    if not finite_rows(actions)[firsts].any():
        return "arrival"
    if rewards is None:
        return "departure"
    if np.isnan(rewards[firsts]).all():
        return "mixed"
    unrewarded = rewards == 0
    if has_final_rows:
        doubtful = unrewarded[firsts].all() and not is_padded(log)
    else:
        idle = zero_rows(actions) & (not log.action_labels)
        doubtful = is_telling(idle & unrewarded, firsts) and is_telling(idle, firsts)
    if doubtful:
        raise ReverieError(
            f"{log.source}: every episode begins with {'no reward' if has_final_rows else 'a zero action and reward'}, "
            "as when a row holds what led to its observation. Give --alignment arrival if its action and reward did, "
            "mixed if only its reward did, or departure if both followed it."
        )
    return "departure"
