"""Resets that a log does not mark, and that show only as jumps in its observations."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.data.dataset import UNKNOWN, Dataset, Ending, blocks, count_rows, take
from reverie.data.linking import NO_ENDS
from reverie.errors import ReverieError

SAMPLE = 20_000
FAR = 4.0
"""A change is a jump if it is this many times what nine in ten of that entry's changes stay below."""


class Jumps(NamedTuple):
    steps: np.ndarray
    """Those that are followed by one."""
    period: int | None


def jumping_share(observations: Any, goes_on: np.ndarray) -> np.ndarray:
    """For each step, the share of the smoothly changing entries that jump after it."""
    count, entries = np.zeros(len(goes_on), np.int16), 0
    sample = np.flatnonzero(goes_on)
    sample = sample[np.random.default_rng(0).integers(len(sample), size=SAMPLE)] if len(sample) > SAMPLE else sample
    for array in jax.tree.leaves(observations):
        if array.dtype.kind == "f" and array.ndim <= 2:
            array = array.reshape(len(array), -1)
            median, usual = np.quantile(np.abs(array[sample + 1] - array[sample]), [0.5, 0.9], 0)
            limits = np.where(median > 0, FAR * usual, np.inf).astype(array.dtype)
            entries += int(np.count_nonzero(median))
            for rows in blocks(len(array) - 1):
                count[rows] += np.count_nonzero(np.abs(array[1:][rows] - array[:-1][rows]) > limits, 1)
    return count * goes_on / np.float32(max(1, entries))


def surprises(observations: Any, actions: Any, goes_on: np.ndarray) -> np.ndarray:
    """The steps whose change lies far from a linear fit in most entries. This also finds resets that jump little."""

    def columns(arrays: Any, rows: Any) -> np.ndarray:
        return np.column_stack([x[rows] for x in jax.tree.leaves(arrays) if x.ndim <= 2]).astype(np.float64)

    def design(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before = columns(observations, rows)
        return np.column_stack([before, columns(actions, rows), np.ones(len(rows))]), columns(
            observations, rows + 1
        ) - before

    steps = np.flatnonzero(goes_on)
    (inputs, changes), kept = design(steps[:SAMPLE]), np.s_[:]
    for _ in range(4):
        weights = np.linalg.lstsq(inputs[kept], changes[kept], rcond=None)[0]
        errors = np.abs(changes - inputs @ weights)
        usual = np.quantile(errors, 0.8, 0) + 1e-3 * np.quantile(np.abs(changes), 0.8, 0) + 1e-30
        kept = (errors < FAR * usual).all(1)
    misses = (
        np.abs(changes - inputs @ weights) > FAR**2 * usual
        for inputs, changes in (design(steps[rows]) for rows in blocks(len(steps)))
    )
    return steps[np.concatenate([missed.mean(1) > 0.5 for missed in misses])]


def find_jumps(observations: Any, actions: Any, endings: np.ndarray) -> Jumps | None:
    """Jumps at a fixed count of steps since the last ending or, in a log with no endings, in most entries at once."""
    goes_on = endings == 0
    if goes_on.sum() < 50:
        return None
    share = jumping_share(observations, goes_on)
    if len(found := np.flatnonzero(share)) < 3:
        return None
    ends = np.append(-1, np.flatnonzero(endings))
    elapsed = found - ends[ends.searchsorted(found) - 1]
    gaps = np.minimum(np.diff(found, prepend=-1), elapsed)
    if (period := int(np.bincount(gaps[gaps >= 10], minlength=1).argmax())) and np.sum(elapsed % period == 0) >= 3:
        spans = zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True)
        due = np.concatenate([np.arange(start + period, end, period) for start, end in spans])
        if np.mean(share[due] > 0) >= 0.4:
            return Jumps(due, period)
    lone = found[(share[found] > 0.5) & (share[found - 1] == 0) & (share[found + 1] == 0)]
    if np.isin(endings, (Ending.TERMINATED, Ending.TRUNCATED, Ending.DONE)).any() or len(lone) < max(3, len(found) / 4):
        return None
    return Jumps(np.union1d(lone, surprises(observations, actions, goes_on)), None)


def with_settled_jumps(data: Dataset, meaning: str | None) -> Dataset:
    """Jumps become endings if they are said to be resets, and raise a doubt if nothing is said."""
    if meaning == "real" or not data.is_connected:
        return data
    observations = data.pool if count_rows(data.pool) == data.num_steps else take(data.pool, data.origins)
    if not (jumps := find_jumps(observations, data.actions, data.endings)):
        if meaning:
            raise ReverieError("Fewer than 3 resets show as jumps. Mark them in a column, or give --episode-length.")
        return data
    when = f"every {jumps.period:,} steps" if jumps.period else f"{len(jumps.steps):,} times"
    if meaning is None:
        question = "Give --jumps resets if they were, or --jumps real if the system does that."
        return replace(
            data, doubt=f"The observations jump {when} with no ending marked, as if they were reset. {question}"
        )
    endings, successors = data.endings.copy(), data.successors.copy()
    endings[jumps.steps], successors[jumps.steps] = Ending.TRUNCATED if jumps.period else Ending.UNEXPLAINED, UNKNOWN
    notes = (
        *(note for note in data.notes if note != NO_ENDS),
        f"The observations jump {when}, and those are read as resets.",
    )
    return replace(data, endings=endings, successors=successors, notes=notes).recounted()
