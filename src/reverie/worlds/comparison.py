"""Real rollouts beside what a model predicts for the same actions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from reverie.core.layouts import ObservationLayout, Observations
from reverie.data.dataset import UNKNOWN, Dataset
from reverie.errors import ReverieError


def windows_of(
    data: Dataset, context: int, horizon: int, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Unbroken runs of steps, as [context + horizon, count], and their context.

    Both lengths are cut until at least a quarter of all steps begin such a run.
    """
    known = data.successors != UNKNOWN
    follows = np.append((data.successors[:-1] == data.origins[1:]) & (data.endings[:-1] == 0) & known[1:], False)
    steps, stops = np.arange(data.num_steps), np.flatnonzero(~follows)
    ahead = (stops[stops.searchsorted(steps)] - steps + 1) * known
    if not ahead.any():
        raise ReverieError("No step of this data has a next observation, so there is nothing to compare with.")
    usual = max(1, int(np.quantile(ahead, 0.75)))
    context = min(context, usual // 2)
    horizon = min(horizon, usual - context)
    firsts = rng.choice(np.flatnonzero(ahead >= context + horizon), count)
    return firsts + np.arange(context + horizon)[:, None], context


@dataclass(frozen=True)
class Comparison:
    """Arrays are [time, rollout, ...], encoded as the agent sees them. Row 0 is the last observation that was shown."""

    layout: ObservationLayout
    real: Observations
    imagined: Observations
    real_rewards: np.ndarray
    imagined_rewards: np.ndarray

    @property
    def errors(self) -> pd.DataFrame:
        """Root mean squared errors by steps ahead, each beside that of predicting no change.

        Reals are in standard deviations, pixels on a scale of 0 to 1, and integers the share that is wrong.
        """
        columns = {}
        for name, label in (("reals", "vector"), ("image", "pixels"), ("classes", "integers")):
            if name in self.real:
                real = self.real[name].astype(np.float32)
                scale = 255 if name == "image" else np.where(real.std((0, 1)) > 0, real.std((0, 1)), np.inf)
                for suffix, guess in (("", self.imagined[name][1:]), (", no change", real[:1])):
                    gaps = (guess != real[1:]) if name == "classes" else ((guess - real[1:]) / scale) ** 2
                    columns[label + suffix] = gaps.reshape(len(gaps), -1).mean(1) ** (1 if name == "classes" else 0.5)
        columns["reward"] = np.sqrt(np.mean((self.imagined_rewards - self.real_rewards) ** 2, 1))
        return pd.DataFrame(columns, pd.RangeIndex(1, len(self.real_rewards) + 1, name="steps ahead"))
