"""From one log's rows to transitions: where episodes end, and which observation follows each step."""

from typing import Any

import jax
import numpy as np

from reverie.data.dataset import UNKNOWN, Dataset, Ending, count_rows, episodes_of, join, take
from reverie.data.log import FLAGS, Log, finite_rows, flag, require_finite, with_checked_shapes, with_numeric_labels
from reverie.data.ordering import gaps, in_time_order
from reverie.errors import ReverieError

BLOCK = 1 << 16
NO_ENDS = "Nothing marks the end of an episode. If there were resets, see --columns and --episode-length."


def link(log: Log, episode_length: int | None = None) -> Dataset:
    """The log's transitions, with none across a boundary. Spaces and the meaning of `Ending.DONE` are left open."""
    log = in_time_order(with_numeric_labels(with_checked_shapes(log)))
    if count_rows(log.arrays["observations"]) == len(log) + 1:
        both = log.arrays["observations"]
        log = log.with_arrays(observations=take(both, np.s_[:-1]), next_observations=take(both, np.s_[1:]))
    log, origins = without_final_rows(log)
    for role in ("observations", "actions", "rewards"):
        if role in log.arrays:
            require_finite(log, role)
    endings = marked_endings(log, episode_length)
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
    )


def boundaries(log: Log) -> np.ndarray:
    """The rows that end an episode, going by ids, start flags and a step counter that restarts."""
    last = np.append(flag(log, "first", excused=True)[1:], False)
    if "episode" in log.arrays:
        last |= np.append(np.diff(log.arrays["episode"]) != 0, True)
    if "time" in log.arrays:
        last[:-1] |= log.arrays["time"][1:] < log.arrays["time"][:-1]
    return last


def reset_rows(log: Log) -> np.ndarray:
    """Gymnasium's vector environments spend a step on each reset: no reward, no flag and an ignored action.

    Such a row holds the final observation, so it lies near the row before it and far from the row after it.
    """
    arrays, ends, none = log.arrays, log.arrays.keys() & FLAGS[:3], np.empty(0, int)
    if not ends or "rewards" not in arrays or count_rows(arrays["observations"]) != len(log):
        return none
    flagged = np.any([arrays[role] == 1 for role in ends], 0)
    same_stream = np.diff(arrays["stream"]) == 0 if "stream" in arrays else True
    rows = np.flatnonzero(flagged[:-1] & same_stream) + 1
    tested = rows[rows < len(log) - 1][:1000]
    if len(tested) < 2 or flagged[rows].any() or arrays["rewards"][rows].any():
        return none
    near = [
        np.hstack([x[tested + shift].reshape(len(tested), -1) for x in jax.tree.leaves(arrays["observations"])])
        for shift in (-1, 0, 1)
    ]
    before, after = np.median(np.abs(np.diff(np.divide(near, np.std(near, (0, 1)) + 1e-30), axis=0)).sum(2), 1)
    return rows if after > before * (1 if arrays["rewards"][tested + 1].all() else 3) else none


def without_final_rows(log: Log) -> tuple[Log, np.ndarray | None]:
    """Take out the rows with no action that close an episode, but for their observations.

    Also returns the rows that remain, if any was taken out. A flag on such a row belongs to the step before it.
    """
    blank = ~finite_rows(log.arrays["actions"])
    if (resets := reset_rows(log)).size:
        log = log.noting(
            f"The {len(resets):,} rows after endings are read as a vector environment's resets, not steps."
        )
        if "next_observations" in log.arrays:
            return log.only(np.delete(np.arange(len(log)), resets)), None
        blank[resets] = True
    if not blank.any() or "next_observations" in log.arrays or count_rows(log.arrays["observations"]) != len(log):
        return log, None
    flags = {role: flag(log, role, excused=blank) for role in FLAGS if role in log.arrays}
    flagged = np.any([np.zeros(len(log), bool), *(flags[role] for role in flags if role != "first")], 0)
    closing = flagged | np.append(False, flagged[:-1]) | boundaries(log)
    closing[-1] = True
    final = blank & closing & np.append(False, ~blank[:-1])
    require_finite(log, "observations")
    require_finite(log, "actions", excused=final)
    if "rewards" in log.arrays and (rewarded := final & (np.nan_to_num(log.arrays["rewards"]) != 0)).any():
        log.refuse(int(rewarded.argmax()), "there is a reward but no action. Put each reward beside its action.")
    for role in flags.keys() - {"first"}:
        flags[role][:-1] |= flags[role][1:] & final[1:]
    steps = np.flatnonzero(~final).astype(np.int32)
    return log.with_arrays(**flags).only(steps).with_arrays(observations=log.arrays["observations"]), steps


def marked_endings(log: Log, episode_length: int | None) -> np.ndarray:
    terminated, truncated, done = (flag(log, role) for role in FLAGS[:3])
    present = log.arrays.keys() & FLAGS[:3]
    endings = np.zeros(len(log), np.int8)
    marked = boundaries(log)
    endings[marked] = Ending.TRUNCATED if present else Ending.UNEXPLAINED
    # Ids end with the log, or with a stream, whether or not the episode did.
    tails = np.append(np.diff(log.arrays.get("stream", endings * 0)) != 0, True)
    if present and (terminated | truncated | done)[marked & ~tails].all():
        endings[tails] = Ending.UNFINISHED
    else:
        endings[tails & ~marked] = Ending.UNFINISHED if present else Ending.UNEXPLAINED
    if present in ({"terminated"}, {"done"}):
        endings[terminated | done] = Ending.DONE
    elif present == {"done", "truncated"}:
        endings[done], endings[truncated] = Ending.TERMINATED, Ending.TRUNCATED
    elif present == {"done", "terminated"}:  # d3rlpy's stock files also flag the row before a termination
        endings[done], endings[done & terminated] = Ending.TRUNCATED, Ending.TERMINATED
    else:
        endings[done | truncated], endings[terminated] = Ending.TRUNCATED, Ending.TERMINATED
    if episode_length:
        rows = np.arange(1, len(log) + 1)
        began = np.maximum.accumulate(np.append(0, np.where(endings, rows, 0)[:-1]))
        due = (rows - began) % episode_length == 0
        endings[due & (endings != Ending.TERMINATED)] = Ending.TRUNCATED
    return endings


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
        for start in range(0, len(same), BLOCK):
            block = np.s_[start : start + BLOCK]
            close = a[block] == b[block]
            if not close.all():
                close = np.isclose(a[block], b[block], rtol=1e-6, atol=1e-9)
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
