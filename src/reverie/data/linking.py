"""From one log's rows to transitions: which observation follows each step."""

from typing import Any

import jax
import numpy as np

from reverie.data.alignment import Reading, aligned
from reverie.data.config import DataConfig
from reverie.data.dataset import UNKNOWN, Dataset, Ending, blocks, count_rows, episodes_of, join, take
from reverie.data.endings import marked_endings, without_final_rows, without_padding
from reverie.data.labels import with_numbered_actions
from reverie.data.log import Log, finite_rows, require_finite, with_checked_shapes, with_numeric_labels
from reverie.data.ordering import gaps, in_time_order
from reverie.errors import ReverieError

NO_ENDS = "Nothing marks the end of an episode. If there were resets, see --columns and --episode-length."


def tidied(log: Log) -> Log:
    """Numbers only, in the order of time, with no padding."""
    log = in_time_order(with_numeric_labels(with_checked_shapes(with_numbered_actions(log))))
    if count_rows(log.arrays["observations"]) == len(log) + 1:
        both = log.arrays["observations"]
        log = log.with_arrays(observations=take(both, np.s_[:-1]), next_observations=take(both, np.s_[1:]))
    return without_padding(log)


def link(log: Log, config: DataConfig, reading: Reading) -> Dataset:
    """A `tidied` log's transitions, with none across a boundary. Spaces and the meaning of `Ending.DONE` stay open."""
    log, origins = without_final_rows(aligned(log, reading), finds_resets=config.alignment is None)
    for role in ("observations", "actions", "rewards"):
        if role in log.arrays:
            require_finite(log, role)
    endings = marked_endings(log, config.episode_length)
    pool, notes, connected = log.arrays["observations"], list(log.notes), True
    if "next_observations" in log.arrays:
        origins = np.arange(len(log), dtype=np.int32)
        pool, successors, connected = follow_next_observations(log, endings, notes)
    else:
        origins = placed_steps(log, endings) if origins is None else origins
        has_final = np.diff(origins, append=np.int32(count_rows(pool))) > 1
        goes_on = endings == Ending.NONE
        if (skipped := gaps(log, goes_on)).any():
            notes.append(f"{log.name('time')} skips after {skipped.sum():,} rows. No transition crosses those gaps.")
        successors = np.where((goes_on & ~skipped) | has_final, origins + 1, UNKNOWN)
    if connected and not endings[:-1].any() and endings[-1] in (Ending.UNFINISHED, Ending.UNEXPLAINED):
        notes.append(NO_ENDS)
    rewards = log.arrays.get("rewards", np.zeros(len(log), np.float32)).astype(np.float32, copy=False)
    whole = np.s_[: len(log) if connected else 0]
    return Dataset(
        pool=pool,
        origins=origins,
        successors=successors,
        actions=log.arrays["actions"],
        rewards=rewards,
        endings=endings,
        episodes=episodes_of(pool, origins[whole], rewards[whole], endings[whole]),
        observation_space=log.observation_space,
        action_space=log.action_space,
        has_rewards="rewards" in log.arrays,
        columns=log.columns,  # type: ignore[arg-type]
        behaviour=log.behaviour,
        notes=tuple(notes),
        action_labels=log.action_labels,
    )


def placed_steps(log: Log, endings: np.ndarray) -> np.ndarray:
    """Each step's row among the observations, which may hold a final one after each episode."""
    steps = np.arange(len(log), dtype=np.int32)
    extra, episodes = count_rows(log.arrays["observations"]) - len(log), np.count_nonzero(endings[:-1]) + 1
    if extra not in (0, episodes):
        raise ReverieError(
            f"{log.source}: {log.name('observations')} has {extra + len(log):,} rows for {len(log):,} actions in "
            f"{episodes:,} episodes. Give one for each action, or one more for each episode."
        )
    if extra:
        steps[1:] += np.cumsum(endings[:-1] > 0, dtype=np.int32)
    return steps


def same_rows(first: Any, second: Any) -> np.ndarray:
    """Equal, but for the rounding of a file that stores one of them less exactly."""
    same = np.ones(count_rows(first), bool)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        for block in blocks(len(same), 1 + 2**20 * len(a) // (a.size + 1)):
            x, y = np.asarray(a[block]), np.asarray(b[block])
            close = x == y
            if x.dtype.kind == "f" and not close.all():
                close = np.isclose(x, y, rtol=1e-6, atol=1e-9)
            same[block] &= close.reshape(len(close), -1).all(1)
    return same


def follow_next_observations(log: Log, endings: np.ndarray, notes: list[str]) -> tuple[Any, np.ndarray, bool]:
    """The pool, the successors and whether the steps are connected. Marks the resets that only this column shows."""
    observations, following = log.arrays["observations"], log.arrays["next_observations"]
    require_finite(log, "next_observations", excused=np.append(endings[:-1] > 0, True))
    chained = np.append(same_rows(take(following, np.s_[:-1]), take(observations, np.s_[1:])), False)
    goes_on = endings[:-1] == Ending.NONE
    broken = np.append(goes_on & ~chained[:-1], False)
    connected = bool(broken.sum() <= goes_on.sum() / 2)
    known = finite_rows(following)
    flagged = np.isin(endings[:-1], (Ending.TERMINATED, Ending.TRUNCATED, Ending.DONE, Ending.UNEXPLAINED))
    if not connected:
        notes.append("The rows are unconnected transitions, so episodes, returns and start states are unknown.")
        endings[np.isin(endings, (Ending.UNEXPLAINED, Ending.UNFINISHED))] = Ending.NONE
    elif broken.any() and log.arrays.keys() & {"episode", "first", "truncated"}:
        notes.append(f"Inside episodes, {broken.sum():,} next observations differ from the following row.")
    elif broken.any():
        notes.append(f"{broken.sum():,} next observations differ from the following row: read as time limits.")
        endings[broken] = Ending.TRUNCATED
    if connected and flagged.any() and chained[:-1][flagged].mean() > 0.9:
        notes.append("Where an episode ends, the next observation is the following episode's start. It is not used.")
        known &= np.isin(endings, (Ending.NONE, Ending.UNFINISHED))
    chained &= endings == Ending.NONE
    apart = np.flatnonzero(known & ~chained)
    successors = np.where(chained, np.arange(1, len(log) + 1, dtype=np.int32), UNKNOWN)
    successors[apart] = len(log) + np.arange(len(apart))
    return join([observations, take(following, apart)]), successors, connected
