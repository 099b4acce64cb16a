"""A dataset as the models see it: encoded rows, and which of them are held out."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from reverie.core.codecs import Codecs
from reverie.data.dataset import UNKNOWN, Dataset
from reverie.errors import ReverieError

MOST_HELD_OUT = 20_000
FEWEST_STEPS = 20


class Examples(NamedTuple):
    inputs: Float[Array, "rows inputs"]
    """The observation, the action, and then the past: a `lag` for each earlier step, the latest first."""
    targets: Float[Array, "rows outputs"]
    """The reward, the change of each real entry, and the one-hot vectors of the next observation."""
    has_next: Bool[Array, " rows"]
    terminated: Bool[Array, " rows"]


def lag(before: Any, action: Any, after: Any, reals: int) -> Any:
    """What the past keeps of a step, features first: the real entries' change, the earlier one-hots and the action."""
    return before.__array_namespace__().concat([after[:reals] - before[:reals], before[reals:], action])


class Encoded:
    """Encodes a dataset's steps as they are asked for, so that it is never copied whole."""

    def __init__(self, data: Dataset, history: int = 1) -> None:
        self.data, self.history = data, history
        self.follows = np.append(False, data.successors[:-1] == data.origins[1:])
        """Whether each step goes on from the one before it."""
        self.observations, self.actions = Codecs.of(data.observation_space, data.action_space)
        if (known := np.count_nonzero(data.successors != UNKNOWN)) < FEWEST_STEPS:
            raise ReverieError(
                f"Only {known} steps have a next observation, and fitting needs {FEWEST_STEPS}. Give more data, or "
                "check how its episodes are marked with: reverie inspect"
            )

    def examples(self, steps: np.ndarray | slice) -> Examples:
        rows, reals = self.data.transitions(steps), self.observations.layout.real_width
        before, after = map(self.observations.to_vectors, (rows.observations, rows.next_observations))
        inputs = np.hstack([before, self.actions.to_vectors(rows.actions), *self.past(steps)])
        targets = np.hstack([rows.rewards[:, None], after[:, :reals] - before[:, :reals], after[:, reals:]])
        return Examples(inputs, targets, rows.has_next, rows.terminated)  # type: ignore[arg-type]

    def past(self, steps: np.ndarray | slice) -> list[np.ndarray]:
        """A block of columns for each lag. Before an episode began, all is zero."""
        steps = np.arange(*steps.indices(self.data.num_steps)) if isinstance(steps, slice) else steps
        lags, known, vectors = [], np.ones(len(steps), bool), self.observations.to_vectors
        for _ in range(1, self.history):
            known = known & self.follows[steps]
            rows = self.data.transitions(steps := steps - known)
            parts = vectors(rows.observations), self.actions.to_vectors(rows.actions), vectors(rows.next_observations)
            lags.append(known[:, None] * lag(*(x.T for x in parts), self.observations.layout.real_width).T)  # type: ignore[call-arg]
        return lags

    def split(self, share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The steps to train on and to hold out. Neighbours would leak, so episodes, or long runs, go together."""
        data = self.data
        wanted = max(1, min(MOST_HELD_OUT, int(share * data.num_steps)))
        begins = ~self.follows
        if np.diff(np.flatnonzero(begins), append=data.num_steps).max() > wanted // 2:
            begins[:: max(1, wanted // 4)] = True
        firsts = np.flatnonzero(begins)
        lengths = np.diff(firsts, append=data.num_steps)
        order = rng.permutation(len(firsts))
        usable = np.add.reduceat(data.successors != UNKNOWN, firsts, dtype=np.int32)[order].cumsum()
        count = max(lengths[order].cumsum().searchsorted(wanted), usable.searchsorted(1)) + 1
        chosen = np.zeros(len(firsts), bool)
        chosen[order[:count]] = True
        held, steps = chosen.repeat(lengths), np.arange(data.num_steps, dtype=np.int32)
        return steps[~held], steps[held]
