"""How logs are read."""

from dataclasses import dataclass, fields
from typing import Literal

from reverie.core.options import Bounds, Count

Role = Literal[
    "observations",
    "next_observations",
    "actions",
    "rewards",
    "terminated",
    "truncated",
    "done",
    "continues",
    "first",
    "episode",
    "stream",
    "time",
]
Alignment = Literal["departure", "arrival", "mixed"]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Data"""

    columns: dict[Role, str | list[str]] | None = None
    """The columns or keys of roles whose names are not recognised, as in: observations=x,v actions=force.
    A role that is left empty is not looked for."""
    rows: Count | None = None
    """Use only this many steps, from the beginning."""
    action_bounds: Bounds | None = None
    """The lowest and highest continuous action, each a number or a list such as 0,-1. By default the logged range."""
    action_kind: Literal["discrete", "continuous"] | None = None
    """By default actions are discrete if they take at most 64 neighbouring whole values."""
    action_labels: list[str] | None = None
    """For actions that are words: all of them, in the order of their numbers, as in left,stay,right.
    By default alphabetical."""
    alignment: Alignment | None = None
    """A row's action and reward followed its observation (departure), led to it (arrival),
    or only the reward did (mixed)."""
    jumps: Literal["resets", "real"] | None = None
    """Whether sudden jumps in the observations, where no ending is marked, are resets or part of the dynamics."""
    encoding: str = "utf-8-sig"
    """That of text files, such as cp1252 or utf-16."""
    endings: Literal["terminal", "time-limit"] | None = None
    """What an ending means where the logs do not say. By default it is judged from the episodes' lengths."""
    episode_length: Count | None = None
    """For logs that do not mark time limits: an episode that reaches this many steps was reset."""


DATA_OPTIONS = {field.name for field in fields(DataConfig)}
READING = DATA_OPTIONS - {"action_bounds"}
"""Those that an online run takes for its logs. Its action bounds belong to its environment."""
