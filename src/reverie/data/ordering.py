"""Putting a log's rows in the order of time, and finding the steps that are missing from it."""

import numpy as np

from reverie.data.dataset import count_rows
from reverie.data.log import Log, flagged_rows
from reverie.data.names import normalised
from reverie.errors import ReverieError


def in_time_order(log: Log) -> Log:
    """Sorted by stream, episode and time, where those columns show the rows to be shuffled or interleaved."""
    arrays = log.arrays
    groups = [arrays[role] for role in ("episode", "stream") if role in arrays]
    if count_rows(arrays["observations"]) != len(log) or len(log) == 1:
        return log
    if "time" in arrays and not only_restarts(log):
        if normalised(log.name("time")) == "t" and np.mean(np.diff(arrays["time"]) < 0) > 0.25:
            raise ReverieError(
                f"{log.source}: {log.name('time')} is taken for the time, but often falls. If it is the time, sort the "
                "rows by it. If not, give --columns time= and nothing after it."
            )
        order = np.lexsort([arrays["time"], *groups])
        tied = np.all([np.diff(key[order]) == 0 for key in (arrays["time"], *groups)], 0)
        if not tied.any():
            return reordered(log, order)
        is_by_stream = "stream" in arrays and tied.mean() > 0.25  # each stream's count restarts with its episodes
        if np.mean(np.diff(arrays["time"]) < 0) > 0.25 and not (is_by_stream or "next_observations" in arrays):
            log.refuse(
                order[tied.argmax() + 1],
                f"an earlier row has the same {log.name('time')}, so the unsorted rows cannot be put in order. "
                "Remove one, or name the column that tells them apart with --columns episode=NAME.",
            )
    if "stream" in arrays:
        return reordered(log, np.argsort(arrays["stream"], kind="stable"))
    if groups and np.count_nonzero(np.diff(groups[0])) > len(log) / 2:
        return reordered(log, np.argsort(groups[0], kind="stable"))
    return log


def only_restarts(log: Log) -> bool:
    """Whether no ids sort the rows, and the time falls only where an episode ends or to about its lowest value."""
    if log.arrays.keys() & {"episode", "stream"}:
        return False
    time = log.arrays["time"]
    moves = np.diff(time)
    flagged = (moves >= 0) | flagged_rows(log)[:-1]
    lowest = time[1:] <= time.min() + np.median(np.abs(moves))
    return bool((flagged | lowest).all())


def reordered(log: Log, order: np.ndarray) -> Log:
    if (order[1:] > order[:-1]).all():
        return log
    keys = ", ".join(log.name(role) for role in ("stream", "episode", "time") if role in log.arrays)
    return log.only(order).noting(f"Rows were sorted by {keys}.")


def gaps(log: Log, goes_on: np.ndarray) -> np.ndarray:
    """The rows, among those where an episode `goes_on`, after which a step counter skips."""
    skipped = np.zeros(len(log), bool)
    if "time" not in log.arrays or not goes_on[:-1].any():
        return skipped
    moves = np.diff(log.arrays["time"])
    inside = moves[goes_on[:-1]]
    if np.mean(inside == 0) > 0.25 and "step" in normalised(log.name("time")):
        raise ReverieError(
            f"{log.source}: {log.name('time')} repeats from row to row, as if several environments were logged in "
            "turn. Name the column that tells them apart with --columns stream=NAME."
        )
    if inside.any() and not (inside % 1).any() and np.mean(inside == (unit := inside[inside > 0].min())) > 0.2:
        skipped[:-1] = goes_on[:-1] & (moves >= 2 * unit)
    return skipped
