"""One source's arrays by role, and the checks on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
import numpy as np
import pandas as pd

from reverie.data.config import Role
from reverie.data.dataset import count_rows, take
from reverie.errors import ReverieError

ENDS: tuple[Role, ...] = ("terminated", "truncated", "done")
FLAGS: tuple[Role, ...] = (*ENDS, "first")
OBSERVED: tuple[Role, ...] = ("observations", "next_observations")
VECTORS: tuple[Role, ...] = (*OBSERVED, "actions")
LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True)
class Log:
    """Every array has a row per step. Observations may have more: the final one of the log, or of each episode."""

    source: str
    arrays: Mapping[Role, Any]
    columns: Mapping[Role, Sequence[str]] = field(default_factory=dict)
    lines: np.ndarray | None = None
    """The line of a text file that each row is on."""
    observation_space: Any = None
    action_space: Any = None
    behaviour: Mapping[str, Any] | None = None
    notes: tuple[str, ...] = ()
    action_labels: tuple[str, ...] = ()

    def __len__(self) -> int:
        return count_rows(self.arrays["actions"])

    def name(self, role: Role, column: int = 0) -> str:
        names = self.columns.get(role) or [role]
        return f"'{names[min(column, len(names) - 1)]}'"

    def refuse(self, row: int, problem: str) -> NoReturn:
        place = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        raise ReverieError(f"{self.source}, {place}: {problem}")

    def only(self, rows: np.ndarray) -> Log:
        return replace(self, arrays=take(self.arrays, rows), lines=None if self.lines is None else self.lines[rows])

    def noting(self, note: str) -> Log:
        return replace(self, notes=(*self.notes, note))

    def with_arrays(self, **arrays: Any) -> Log:
        return replace(self, arrays={**self.arrays, **arrays})  # type: ignore[dict-item]


def finite_rows(arrays: Any) -> np.ndarray:
    """Whether each row is finite in float32."""
    finite = np.ones(count_rows(arrays), bool)
    for array in jax.tree.leaves(arrays):
        if array.dtype.kind == "f" and array.size and not (array.min() >= -LARGEST and array.max() <= LARGEST):
            finite &= (np.abs(array.reshape(len(array), -1)) <= LARGEST).all(1)
    return finite


def require_finite(log: Log, role: Role, excused: Any = False) -> None:
    if (faulty := ~(finite_rows(log.arrays[role]) | excused)).any():
        row = int(faulty.argmax())
        values = np.concatenate([np.ravel(value) for value in jax.tree.leaves(take(log.arrays[role], row))])
        column = int((~(np.abs(values) <= LARGEST)).argmax())
        found = "empty or NaN" if np.isnan(values[column]) else values[column]
        more = f" {faulty.sum() - 1:,} more rows have such a fault." if faulty.sum() > 1 else ""
        log.refuse(
            row, f"{log.name(role, column)} is {found}. It must be finite in float32: correct or remove it.{more}"
        )


def with_checked_shapes(log: Log) -> Log:
    """Numbers only, equally many rows, and one dimension for what is one number per step."""
    arrays = dict(log.arrays)
    for role, nest in arrays.items():
        if not jax.tree.leaves(nest):
            raise ReverieError(f"{log.source}: {log.name(role)} holds no arrays. Give it a row for each step.")
        for array in jax.tree.leaves(nest):
            if (
                not array.ndim
                or 0 in array.shape[1:]
                or (array.dtype.kind not in "biuf" and role not in ("episode", "stream", "time"))
            ):
                raise ReverieError(
                    f"{log.source}: {log.name(role)} has shape {array.shape} and type {array.dtype}. "
                    "It must be numbers, with a row for each step."
                )
    if not (steps := len(log)):
        raise ReverieError(f"{log.source} holds no steps. Give a log with at least one.")
    for role, nest in arrays.items():
        expected = max(steps, count_rows(nest)) if role == "observations" else steps
        for array in jax.tree.leaves(nest):
            if len(array) != expected:
                raise ReverieError(
                    f"{log.source}: {log.name(role)} has {len(array):,} rows and {log.name('actions')} has "
                    f"{steps:,}. Give each a row for each step."
                )
        if role not in VECTORS:
            if not isinstance(nest, np.ndarray) or nest.size != steps:
                raise ReverieError(
                    f"{log.source}: {log.name(role)} must be one number for each step, but has shape "
                    f"{jax.tree.map(np.shape, nest)}. Put the episodes end to end."
                )
            arrays[role] = nest.ravel()
    if "next_observations" in arrays:
        shapes = [jax.tree.map(lambda x: x.shape, arrays[role]) for role in OBSERVED]
        if shapes[0] != shapes[1]:
            raise ReverieError(
                f"{log.source}: the observations have shape {shapes[0]} and the next observations {shapes[1]}. "
                "Make them agree, or name both with --columns."
            )
    return replace(log, arrays=arrays)


def with_numeric_labels(log: Log) -> Log:
    """Ids as numbers in the order of their first rows, times as numbers, and "not done" as a flag."""
    arrays = dict(log.arrays)
    for role in arrays.keys() & {"episode", "stream", "time"}:
        if (empty := pd.isna(arrays[role])).any():
            log.refuse(int(empty.argmax()), f"{log.name(role)} is empty. Fill it in, or remove the row.")
        if role != "time":
            arrays[role] = pd.factorize(arrays[role])[0].astype(np.int32)
    if "time" in arrays and arrays["time"].dtype.kind not in "if":
        times = pd.Series(arrays.pop("time"))
        if times.dtype.kind not in "ubMm":
            times = pd.to_datetime(times, errors="coerce", format="ISO8601", utc=True)
        if times.notna().all():
            arrays["time"] = times.astype("int64").to_numpy()
        else:
            log = log.noting(
                f"{log.name('time')} is neither numbers nor ISO dates, so the rows are taken as they come."
            )
    if "continues" in arrays:
        arrays.setdefault("terminated", ~flag(log, "continues"))
    return replace(log, arrays=arrays)


def flag(log: Log, role: Role, excused: Any = False) -> np.ndarray:
    """A column of flags as booleans, all false if it is absent. Rows that are `excused` may be empty."""
    values = log.arrays.get(role)
    if values is None:
        return np.zeros(len(log), bool)
    if (faulty := (values != 0) & (values != 1) & ~(np.isnan(values) & excused)).any():
        row = int(faulty.argmax())
        found = "empty" if np.isnan(values[row]) else f"{values[row]:g}"
        log.refuse(row, f"{log.name(role)} is {found}. A flag must be 0, 1, true or false.")
    return values == 1


def flagged_rows(log: Log) -> np.ndarray:
    """Where any of the `ENDS` is set."""
    return np.any([np.zeros(len(log), bool), *(log.arrays[role] == 1 for role in log.arrays.keys() & ENDS)], 0)
