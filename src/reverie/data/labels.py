"""Discrete actions that are logged as words."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from gymnasium import spaces

from reverie.data.dataset import Dataset
from reverie.data.log import Log
from reverie.errors import ReverieError

MOST_LABELS = 1000


def folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).strip().rstrip(".,;\0").casefold()


def with_numbered_actions(log: Log) -> Log:
    """Words that differ only in case are one action. An empty cell is no action."""
    actions = log.arrays["actions"]
    if not (isinstance(actions, np.ndarray) and actions.dtype.kind in "OSUT" and actions.size):
        return log
    codes, found = pd.factorize(actions.ravel().astype(object))
    found = [label.decode(errors="replace") if isinstance(label, bytes) else label for label in found]
    if not all(isinstance(label, str) for label in found):
        return log
    labels = list(
        {folded(label): label.strip() for label in reversed(found) if folded(label) not in ("", "nan")}.values()
    )
    if pd.to_numeric(pd.Series(labels), errors="coerce").notna().all():
        return log.with_arrays(
            actions=pd.to_numeric(pd.Series(actions.ravel()), errors="coerce")
            .to_numpy(np.float32)
            .reshape(actions.shape)
        )
    if len(labels) > MOST_LABELS:
        raise ReverieError(
            f"{log.source}: {log.name('actions')} holds {len(labels):,} different texts, such as '{labels[0][:40]}'. "
            "Give plain numbers, or a few names."
        )
    numbers = {folded(label): index for index, label in enumerate(labels)}
    table = np.array([*(numbers.get(folded(label), np.nan) for label in found), np.nan], np.float32)
    return replace(log.with_arrays(actions=table[codes].reshape(actions.shape)), action_labels=tuple(labels))


def with_shared_labels(parts: Sequence[Dataset], order: Sequence[str] | None) -> Sequence[Dataset]:
    """The parts, with their actions numbered alike: in the `order` given, or else alphabetically."""
    if not any(part.action_labels for part in parts):
        if order:
            raise ReverieError("These actions are numbers, not words. Leave out action_labels.")
        return parts
    if not all(part.action_labels for part in parts):
        raise ReverieError("Some of the logs name their actions and others number them. Give logs that are alike.")
    if not order and all(part.action_space and part.action_labels == parts[0].action_labels for part in parts):
        return parts
    spelled = {folded(label): label for part in reversed(parts) for label in part.action_labels}
    labels = tuple(order or (spelled[key] for key in sorted(spelled)))
    numbers = {folded(label): index for index, label in enumerate(labels)}
    if len(numbers) < len(labels):
        raise ReverieError("action_labels has a word twice. Give each once.")
    for key in spelled.keys() - numbers.keys():
        raise ReverieError(f"The logs have the action '{spelled[key]}', and action_labels does not. Add it.")
    listed = ", ".join(f"{index} is {label}" for index, label in enumerate(labels))
    note = f"The actions are numbered: {listed}.{'' if order else ' See --action-labels.'}"

    def renumbered(part: Dataset) -> Dataset:
        actions = np.array([numbers[folded(label)] for label in part.action_labels], np.int32)[part.actions.astype(int)]
        columns = actions[0].size
        space = spaces.Discrete(len(labels)) if columns == 1 else spaces.MultiDiscrete([len(labels)] * columns)
        notes = (*(old for old in part.notes if not old.startswith("The actions are numbered")), note)
        return replace(part, actions=actions, action_labels=labels, action_space=space, notes=notes)

    return list(map(renumbered, parts))
