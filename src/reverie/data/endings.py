"""Where a log's episodes end, and why."""

from dataclasses import replace

import jax
import numpy as np

from reverie.data.dataset import Dataset, Ending, count_rows
from reverie.data.log import ENDS, FLAGS, OBSERVED, Log, finite_rows, flag, flagged_rows, require_finite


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
    arrays, ends, none = log.arrays, log.arrays.keys() & ENDS, np.empty(0, int)
    if not ends or "rewards" not in arrays or count_rows(arrays["observations"]) != len(log):
        return none
    flagged = flagged_rows(log)
    same_stream = np.diff(arrays["stream"]) == 0 if "stream" in arrays else True
    rows = np.flatnonzero(flagged[:-1] & same_stream) + 1
    tested = rows[rows < len(log) - 1][:1000]
    if len(tested) < 2 or flagged[rows].any() or arrays["rewards"][rows].any():
        return none
    near = [
        np.hstack(
            [np.asarray(x[tested + shift]).reshape(len(tested), -1) for x in jax.tree.leaves(arrays["observations"])]
        )
        for shift in (-1, 0, 1)
    ]
    if (near[1] == near[1][0]).all() and not (near[0] == near[0][0]).all():  # every episode starts from one state
        return none
    if "next_observations" in arrays:
        pairs = zip(*(jax.tree.leaves(arrays[role]) for role in OBSERVED), strict=True)
        if not all(np.allclose(np.asarray(now[tested]), np.asarray(then[tested - 1])) for now, then in pairs):
            return none
    before, after = np.median(np.abs(np.diff(np.divide(near, np.std(near, (0, 1)) + 1e-30), axis=0)).sum(2), 1)
    return rows if after > before * (1 if arrays["rewards"][tested + 1].all() else 3) else none


def without_padding(log: Log) -> Log:
    """Episodes may be filled up to one length with rows that hold the flag, no reward and a frozen observation."""
    ends, observations = log.arrays.keys() & ENDS, log.arrays["observations"]
    if not ends or count_rows(observations) != len(log):
        return log
    flagged = flagged_rows(log)
    edges = np.flatnonzero(
        np.diff(np.append(False, flagged[:-1] & ~boundaries(log)[:-1]) & flagged, prepend=False, append=False)
    )
    padding, rewards = np.zeros(len(log), bool), np.nan_to_num(log.arrays.get("rewards", np.zeros(len(log))))
    for first, end in edges.reshape(-1, 2).tolist():
        if first > 1 and not rewards[first:end].any():
            rows = [np.asarray(x[first:end]) for x in jax.tree.leaves(observations)]
            padding[first:end] = all((x == (x[0] if end - first > 1 else 0)).all() for x in rows)
    if not padding.any():
        return log
    return log.only(np.flatnonzero(~padding)).noting(
        "Rows that hold an ending's flag and a frozen observation are read as padding."
    )


def without_final_rows(log: Log, finds_resets: bool) -> tuple[Log, np.ndarray | None]:
    """Take out the rows with no action that close an episode, but for their observations.

    Also returns the rows that remain, if any was taken out. A flag on such a row belongs to the step before it.
    """
    blank = ~finite_rows(log.arrays["actions"])
    if finds_resets and (resets := reset_rows(log)).size:
        log = log.noting(
            f"The {len(resets):,} rows after endings are read as a vector environment's resets, not steps. "
            "If they are steps, give --alignment departure."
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
    terminated, truncated, done = (flag(log, role) for role in ENDS)
    present = log.arrays.keys() & ENDS
    endings = np.zeros(len(log), np.int8)
    marked = boundaries(log)
    if "episode" in log.arrays:  # some logs, LeRobot's among them, raise a flag early and hold it to the end
        for flags in (terminated, truncated, done):
            flags[:-1] &= marked[:-1] | ~flags[1:]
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


def time_limit(lengths: np.ndarray) -> int | None:
    """The longest length, if episodes pile up there or it is a round number."""
    longest = int(lengths.max())
    return longest if np.sum(lengths == longest) >= min(3, len(lengths)) or longest % 100 == 0 else None


def with_settled_endings(data: Dataset, meaning: str | None) -> Dataset:
    """Decide which of the endings that could be either are terminations, and which time limits."""
    endings, notes, logged = data.endings.copy(), data.notes, data.episodes
    open_steps, limit = np.flatnonzero(endings >= Ending.UNEXPLAINED), None
    is_done, at_limit = endings[open_steps] == Ending.DONE, np.zeros(len(open_steps), bool)
    if data.is_connected:
        stopped = logged.endings == Ending.UNFINISHED
        limit = time_limit(logged.lengths[~stopped | (logged.lengths == logged.lengths.max())])
        at_limit = logged.lengths[logged.endings >= Ending.UNEXPLAINED] == limit
        at_limit &= not (meaning == "terminal" and at_limit.all())
        if np.count_nonzero(full := stopped & (logged.lengths == limit)) > 1:  # files that each hold an episode
            endings[np.cumsum(logged.lengths)[full] - 1] = Ending.TRUNCATED
    endings[open_steps[is_done | (meaning == "terminal")]] = Ending.TERMINATED
    endings[open_steps[at_limit | (meaning == "time-limit")]] = Ending.TRUNCATED
    if endings[-1] == Ending.UNEXPLAINED and np.sum(endings == Ending.UNEXPLAINED) == 1:
        endings[-1] = Ending.UNFINISHED
    if meaning is None and at_limit.any() and len(logged.lengths) > 1:
        notes += (f"{at_limit.sum():,} endings after {limit:,} steps are read as time limits. See --endings.",)
    if meaning is None and not data.is_connected and is_done.any():
        notes += ("Every flagged ending is read as terminal. See --endings.",)
    data = replace(data, endings=endings, notes=notes)
    return data.recounted() if data.is_connected else data
