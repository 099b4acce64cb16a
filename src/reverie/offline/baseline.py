"""The logs' own return, measured on the task that a policy is judged on."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from reverie.data.dataset import Dataset, Ending, take
from reverie.offline.rules import Rules

MOST_CUT = 0.1
"""The share of episodes that may be cut before the horizon, and count at their mean reward."""


def margin_of(values: np.ndarray, draws: float = np.inf) -> float:
    """Half the width of Student's 90% interval for the mean of so many more `draws` like `values`."""
    return float(stdtrit(len(values) - 1, 0.95) * values.std(ddof=1) * np.sqrt(1 / len(values) + 1 / draws))


class Stretches(NamedTuple):
    """Episodes, or parts of long ones, of at most the horizon."""

    returns: np.ndarray
    lengths: np.ndarray
    endings: np.ndarray

    @classmethod
    def of(cls, data: Dataset, terminated: np.ndarray, horizon: int, anywhere: bool) -> Stretches:
        """The start of each episode, or with `anywhere` all its parts."""
        lengths = data.episodes.lengths
        ends, parts = lengths.cumsum(), -(-lengths // horizon) if anywhere else np.ones_like(lengths)
        episode = np.arange(len(lengths)).repeat(parts)
        offsets = horizon * (np.arange(len(episode)) - (parts.cumsum() - parts)[episode])
        firsts, stops = (ends - lengths)[episode] + offsets, np.append(np.flatnonzero(terminated), data.num_steps)
        lasts = np.minimum(np.minimum(firsts + horizon, ends[episode]) - 1, stops[stops.searchsorted(firsts)])
        sums = np.append(0, data.rewards.cumsum(dtype=float))
        endings = np.where(offsets > 0, Ending.UNFINISHED, data.endings[lasts])
        return cls(
            sums[lasts + 1] - sums[firsts], lasts + 1 - firsts, np.where(terminated[lasts], Ending.TERMINATED, endings)
        )

    def are_cut(self, horizon: int) -> np.ndarray:
        return (self.lengths < horizon) & (self.endings != Ending.TERMINATED)

    def counted(self, horizon: int) -> Stretches:
        """Without those in which the log stops, unless there are no others."""
        kept = ~self.are_cut(horizon) | (self.endings != Ending.UNFINISHED)
        return take(self, kept) if kept.any() else self


class Baseline(NamedTuple):
    horizon: int
    """That which is planned for, unless the logs were mostly cut sooner."""
    mean: float | None = None
    """None if the logs do not show it."""
    margin: float | None = None
    """Half the width of its 90% interval. None for a single episode."""
    starts_anywhere: bool = False
    """Whether the logged episodes are so long that most stretches begin in the middle of one."""

    @classmethod
    def of(cls, data: Dataset, rules: Rules, horizon: int) -> Baseline:
        lengths = data.episodes.lengths
        anywhere = bool(lengths[lengths >= 2 * horizon].sum() > lengths.sum() / 2)
        if data.is_connected:
            ends = (
                rules.on_logs(rules.termination_fn, data) if rules.termination_fn else data.endings == Ending.TERMINATED
            )
            stretches = Stretches.of(data, ends.astype(bool), horizon, anywhere).counted(horizon)
        elif len(lengths) and lengths.max() <= horizon and not (rules.reward_fn or rules.termination_fn):
            stretches = Stretches(*data.episodes[1:]).counted(horizon)
        else:
            return cls(horizon, starts_anywhere=anywhere)
        if (cut := stretches.are_cut(horizon)).mean() > MOST_CUT:
            return cls.of(data, rules, int(np.quantile(stretches.lengths[cut], MOST_CUT, method="lower")))
        returns = stretches.returns * np.where(cut, horizon / stretches.lengths, 1)
        return cls(horizon, float(returns.mean()), margin_of(returns) if len(returns) > 1 else None, anywhere)
