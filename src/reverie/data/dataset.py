"""Transitions, and what is known of the episodes that they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from reverie.core.options import Count, Seed, checked
from reverie.data.frames import Frames
from reverie.errors import ReverieError

BLOCK = 1 << 16
UNKNOWN = -1
"""The successor of a step whose next observation was not logged."""


class Ending(IntEnum):
    """What followed a step."""

    NONE = 0
    TERMINATED = 1
    TRUNCATED = 2
    UNFINISHED = 3
    """The log stopped in mid-episode."""
    UNEXPLAINED = 4
    """A new episode began, and the log does not say why."""
    DONE = 5
    """One flag stands for both terminations and time limits. Loading settles which this is."""


def blocks(rows: int, size: int = BLOCK) -> list[slice]:
    return [np.s_[start : min(rows, start + size)] for start in range(0, rows, size)]


def take(arrays: Any, index: Any) -> Any:
    """The same rows of each array in a nest."""
    return jax.tree.map(lambda array: array[index], arrays)


def join(nests: Sequence[Any]) -> Any:
    """The rows of all `nests`. A column counts as a vector of one entry."""

    def rows(*arrays: Any) -> Any:
        if any(isinstance(array, Frames) for array in arrays):
            return Frames.joined(arrays)
        ragged = len({array.ndim for array in arrays}) > 1
        return np.concatenate([array[:, None] if ragged and array.ndim == 1 else array for array in arrays])

    return nests[0] if len(nests) == 1 else jax.tree.map(rows, *nests)


def count_rows(arrays: Any) -> int:
    return len(jax.tree.leaves(arrays)[0])


class Transitions(NamedTuple):
    """Steps as (o, a, r, o′), in the environment's own units. Where not `has_next`, o′ repeats o."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    next_observations: Any
    has_next: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Episodes(NamedTuple):
    """One row for each logged episode, finished or not. Subsampling the steps leaves this whole."""

    starts: Any
    returns: np.ndarray
    lengths: np.ndarray
    endings: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset:
    """Logged steps, which need not be connected. Each observation is stored once, however many steps it is part of."""

    pool: Any
    """Every observation, batched as by a Gymnasium vector environment."""
    origins: np.ndarray
    """The row of `pool` that each step was taken from."""
    successors: np.ndarray
    """The row of `pool` that each step led to, or `UNKNOWN`."""
    actions: Any
    rewards: np.ndarray
    endings: np.ndarray
    episodes: Episodes
    observation_space: Any = None
    action_space: Any = None
    has_rewards: bool = True
    """If not, `rewards` are zeros, and training needs a reward function."""
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns or keys that were read for each role."""
    behaviour: Mapping[str, Any] | None = None
    """The scores of the policies that Reverie recorded the data from."""
    notes: tuple[str, ...] = ()
    """What loading decided or noticed."""
    action_labels: tuple[str, ...] = ()
    """If the logs name their actions: the name of each, by its number."""
    doubt: str | None = None
    """A question about the logs that an option must settle before they are trained on."""

    @property
    def num_steps(self) -> int:
        return len(self.rewards)

    @property
    def num_episodes(self) -> int:
        return len(self.episode_returns)

    @property
    def episode_returns(self) -> np.ndarray:
        """An episode in which the log stops is left out, unless no episode ends."""
        return self.episodes.returns[self._counted]

    @property
    def episode_lengths(self) -> np.ndarray:
        return self.episodes.lengths[self._counted]

    @property
    def mean_return(self) -> float | None:
        return float(self.episode_returns.mean()) if self.num_episodes and self.has_rewards else None

    @property
    def is_connected(self) -> bool:
        """Whether the steps make up the episodes, in order."""
        return bool(self.episodes.lengths.sum() == self.num_steps)

    @property
    def _counted(self) -> np.ndarray:
        finished = self.episodes.endings != Ending.UNFINISHED
        return finished if finished.any() else ~finished

    def transitions(self, steps: Any = slice(None)) -> Transitions:
        """The steps at an index, a slice or an array of indices. By default all."""
        origins, successors, endings = self.origins[steps], self.successors[steps], self.endings[steps]
        has_next, terminated = successors != UNKNOWN, endings == Ending.TERMINATED
        return Transitions(
            jax.tree.map(np.asarray, take(self.pool, origins)),
            take(self.actions, steps),
            self.rewards[steps],
            jax.tree.map(np.asarray, take(self.pool, np.where(has_next, successors, origins))),
            has_next,
            terminated,
            (endings != Ending.NONE) & ~terminated,
        )

    def subsample(self, transitions: int, seed: int = 0) -> Dataset:
        """So many steps, drawn uniformly without replacement. The episodes' start states and returns are kept."""
        transitions = checked("transitions", transitions, Count)
        if transitions > self.num_steps:
            raise ReverieError(f"The data has {self.num_steps:,} steps, so {transitions:,} transitions are too many.")
        rng = np.random.default_rng(checked("seed", seed, Seed))
        return self.only(np.sort(rng.choice(self.num_steps, transitions, replace=False)))

    def head(self, rows: int) -> Dataset:
        """The first steps, as if the log had stopped there."""
        if checked("rows", rows, Count) >= self.num_steps:
            return self
        head = self.only(np.arange(rows))
        if not self.is_connected:
            return head
        head.endings[-1] = head.endings[-1] or Ending.UNFINISHED
        return head.recounted()

    def with_rewards(self, rewards: np.ndarray) -> Dataset:
        relabelled = replace(self, rewards=rewards.astype(np.float32), has_rewards=True)
        return relabelled.recounted() if self.is_connected else relabelled

    def recounted(self) -> Dataset:
        """With the episodes that the steps make up."""
        return replace(self, episodes=episodes_of(self.pool, self.origins, self.rewards, self.endings))

    def only(self, steps: np.ndarray) -> Dataset:
        origins, successors = self.origins[steps], self.successors[steps]
        used = np.union1d(origins, successors[successors != UNKNOWN])
        return replace(
            self,
            pool=take(self.pool, used),
            origins=used.searchsorted(origins).astype(np.int32),
            successors=np.where(successors == UNKNOWN, UNKNOWN, used.searchsorted(successors)).astype(np.int32),
            actions=take(self.actions, steps),
            rewards=self.rewards[steps],
            endings=self.endings[steps],
        )

    def __repr__(self) -> str:
        return f"Dataset({self.num_steps:,} steps, {self.num_episodes:,} episodes)"


def episodes_of(pool: Any, origins: np.ndarray, rewards: np.ndarray, endings: np.ndarray) -> Episodes:
    """The last step must have an ending."""
    lasts = np.flatnonzero(endings)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts - lengths + 1
    returns = np.add.reduceat(rewards, firsts, dtype=np.float64)
    return Episodes(take(pool, origins[firsts]), returns, lengths, endings[lasts])


def concatenate(parts: Sequence[Dataset]) -> Dataset:
    """The steps of all `parts`, whose arrays must agree in shape."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(count_rows(part.pool) for part in parts[:-1])], dtype=np.int32)
    placed = list(zip(parts, offsets, strict=True))
    return replace(
        parts[0],
        origins=join([part.origins + offset for part, offset in placed]),
        successors=join([np.where(part.successors == UNKNOWN, UNKNOWN, part.successors + at) for part, at in placed]),
        behaviour=None,
        doubt=next((part.doubt for part in parts if part.doubt), None),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        **{
            name: join([getattr(part, name) for part in parts])
            for name in ("pool", "actions", "rewards", "endings", "episodes")
        },
    )
