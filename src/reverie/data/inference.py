"""What logs leave unsaid: their spaces and the horizon."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from reverie.core.spaces import MASK, Leaf, assemble, box_within, leaves, open_ends
from reverie.data.config import DataConfig
from reverie.data.dataset import Dataset, Ending
from reverie.errors import ReverieError

MOST_ACTIONS, MOST_STATES = 64, 512
"""Whole numbers that span more values than this are taken for quantities, not classes."""
OPEN_HORIZON = 1000


def inferred_horizon(data: Dataset) -> tuple[int, str]:
    """The episode length to plan for, and the reason. Episodes that fail early say nothing about it."""
    lengths, endings = data.episodes.lengths, data.episodes.endings
    cut = lengths[np.isin(endings, (Ending.TRUNCATED, Ending.UNEXPLAINED))]
    longest = int(lengths[endings != Ending.UNFINISHED].max(initial=0))
    if longest and longest in cut:
        return longest, "the logs' time limit"
    return max(OPEN_HORIZON, longest), "the logs show no time limit"


def is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or all(np.array_equal(part, np.rint(part)) for part in (values[:1000], values))


def is_one_hot(values: Any) -> bool:
    is_matrix = isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] > 1
    return bool(is_matrix and (values.sum(1) == 1).all() and (values.max(1) == 1).all() and values.min() == 0)


def classes_space(values: np.ndarray) -> spaces.Space:
    low, high = values.min(0).astype(np.int64), values.max(0).astype(np.int64)
    if low.size == 1:
        return spaces.Discrete(high.item() - low.item() + 1, start=low.item())
    return spaces.MultiDiscrete(high - low + 1, start=low)


def span(values: np.ndarray) -> float:
    return float(values.max()) - float(values.min()) + 1


def observation_leaf(values: np.ndarray) -> spaces.Space:
    shape = values.shape[1:] or (1,)
    if values.dtype.kind in "biu" and values[0].size == 1 and span(values) <= MOST_STATES:
        return classes_space(values)
    if values.dtype == np.uint8 and len(shape) > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def action_leaf(values: np.ndarray, config: DataConfig) -> spaces.Space:
    kind = config.action_kind or ("continuous" if config.action_bounds else None)
    if kind == "discrete" and not (is_whole(values) and span(values) <= 100 * MOST_ACTIONS):
        raise ReverieError("These actions are not small whole numbers, so they cannot be discrete. Number them from 0.")
    if kind == "discrete" or (kind is None and span(values) <= MOST_ACTIONS and is_whole(values)):
        return classes_space(values)
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,), np.float32)


def nested_space(arrays: Any, leaf_space: Any) -> spaces.Space:
    if isinstance(arrays, dict):
        return spaces.Dict({key: nested_space(part, leaf_space) for key, part in arrays.items()})
    if isinstance(arrays, tuple):
        return spaces.Tuple([nested_space(part, leaf_space) for part in arrays])
    return leaf_space(arrays)


def leaf_arrays(arrays: Any, space: spaces.Space, root: str) -> Iterator[tuple[Leaf, np.ndarray]]:
    """Each leaf of `space` with its array, reshaped to it."""
    for leaf in leaves(space, root):
        try:
            values = leaf.of(arrays)
            values = values.reshape(len(values), *leaf.space.shape)
        except LookupError, TypeError, ValueError, AttributeError:
            raise ReverieError(
                f"The logged {root} '{leaf.name}' is missing or does not have the shape of {leaf.space}. "
                "Correct the declared space."
            ) from None
        yield leaf, values


def conformed(arrays: Any, space: spaces.Space, root: str) -> Any:
    """`arrays` in the shapes of `space`, with classes checked and stored as integers."""
    values = {}
    for leaf, array in leaf_arrays(arrays, space, root):
        if leaf.classes:
            indices = array.reshape(len(array), leaf.size) - leaf.start
            if (outside := ((indices < 0) | (indices >= leaf.classes) | (indices % 1 != 0)).any(1)).any():
                row = int(outside.argmax())
                raise ReverieError(
                    f"The {root} '{leaf.name}' is {array[row]} in row {row}, outside {leaf.space}. Correct one of them."
                )
            array = array if array.dtype.kind in "iu" else array.astype(np.int32)
        values[leaf.path] = array
    return assemble(space, values)


def bounded_box(leaf: Leaf, values: np.ndarray, bounds: Any) -> spaces.Box:
    """The given `bounds`, or else the declared ones, with the logged range in place of any that is infinite."""
    box = leaf.space
    if bounds:
        return box_within(leaf, bounds)
    below, above = open_ends(box)
    low, high = np.where(below, values.min(0), box.low), np.where(above, values.max(0), box.high)
    return spaces.Box(low.astype(box.dtype), high.astype(box.dtype), dtype=box.dtype)


def with_spaces(data: Dataset, config: DataConfig) -> Dataset:
    """With the spaces that were not declared inferred, every action bounded, and the arrays made to fit."""
    observed = data.observation_space
    observed = nested_space(data.pool, observation_leaf) if observed is None else observed
    played = data.action_space
    if played is None and not (config.action_kind or config.action_bounds) and is_one_hot(data.actions):
        played, note = spaces.Discrete(data.actions.shape[1]), "The actions are one-hot. A policy gives their index."
        data = replace(data, actions=data.actions.argmax(1), notes=(*data.notes, note))
    if played is None or config.action_kind:
        played = nested_space(data.actions, lambda values: action_leaf(values, config))
        masks = [leaf.size for leaf in leaves(observed, "observation") if MASK in leaf.path]
        if masks and isinstance(played, spaces.Discrete):  # some actions may never have been taken
            played = spaces.Discrete(sum(masks))
    actions, notes, parts = conformed(data.actions, played, "action"), data.notes, {}
    for leaf, values in leaf_arrays(actions, played, "action"):
        box = parts[leaf.path] = leaf.space if leaf.classes else bounded_box(leaf, values, config.action_bounds)
        if not leaf.classes and (
            outside := np.mean((cast := values.astype(box.low.dtype, copy=False)).clip(box.low, box.high) != cast)
        ):
            notes += (f"{outside:.1%} of the logged actions lie outside the bounds, and are clipped to them.",)
    if config.action_bounds and not any(isinstance(part, spaces.Box) for part in parts.values()):
        raise ReverieError(f"The actions are {played}, which takes no bounds. Leave out action_bounds.")
    starts = data.episodes.starts
    return replace(
        data,
        pool=conformed(data.pool, observed, "observation"),
        episodes=data.episodes._replace(starts=conformed(starts, observed, "observation")),
        actions=actions,
        observation_space=observed,
        action_space=nested_space(assemble(played, parts), lambda part: part),
        notes=tuple(dict.fromkeys(notes)),
    )
