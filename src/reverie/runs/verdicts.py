"""What can be said of a policy from logs alone."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from reverie.data.dataset import Dataset, Ending

BETTER, NOT_BETTER, UNKNOWN = "better than the logs", "not better", "the data cannot tell"
CLONES = ("clone", "clone without noise")
"""The first candidates of a run."""
Z = 1.645
"""The half-width of a 90% interval, in standard errors."""
MOST_UNSUPPORTED = 0.5


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    unsupported: float
    score: float
    """What candidates are ranked by."""


class Baseline(NamedTuple):
    """The logs' own return over the horizon that is planned for."""

    mean: float
    error: float
    starts_anywhere: bool
    """Whether the logged episodes are so long that most stretches of that length begin in the middle of one."""

    @classmethod
    def of(cls, data: Dataset, horizon: int) -> "Baseline":
        """A longer episode counts at its mean reward, and so does a shorter one unless the task ended it."""
        lengths, endings, returns = data.episode_lengths, data.episode_endings, data.episode_returns
        returns = returns * np.where((endings == Ending.TERMINATED) & (lengths <= horizon), 1, horizon / lengths)
        if (starts_anywhere := bool(np.median(lengths) >= 2 * horizon)) and data.is_connected:
            returns = data.rewards[: data.num_steps // horizon * horizon].reshape(-1, horizon).sum(1, np.float64)
        error = returns.std(ddof=1) / np.sqrt(len(returns)) if len(returns) > 1 else 0
        return cls(float(returns.mean()), float(error), starts_anywhere)


def candidates_in(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The rows of a run's metrics that describe a candidate."""
    return [{name.removeprefix("candidate/"): x for name, x in row.items()} for row in rows if "candidate/low" in row]


@dataclass(frozen=True)
class Verdict:
    """Returns are undiscounted, over `horizon` steps. With no models to judge by, the estimates are None."""

    estimated_return: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, a 90% interval."""
    unsupported: float | None = None
    """The share of the policy's steps that lie outside the data's support."""
    logged_return: float | None = None
    logged_error: float | None = None
    """The standard error of that."""
    horizon: int | None = None

    @classmethod
    def of(cls, estimate: Estimate, baseline: Baseline, horizon: int) -> "Verdict":
        return cls(*estimate[:4], baseline.mean, baseline.error, horizon)

    @classmethod
    def latest(cls, rows: Sequence[Mapping[str, Any]]) -> "Verdict | None":
        """That in a run's metrics, unless the run has trained on since."""
        for row in reversed(rows):
            if "verdict/low" in row and row["step"] == rows[-1]["step"]:
                return cls(**{field.name: row[f"verdict/{field.name}"] for field in fields(cls)})
        return None

    @property
    def conclusion(self) -> str:
        if self.low is None or self.high is None or self.logged_return is None:
            return UNKNOWN
        margin = Z * (self.logged_error or 0)
        if (self.unsupported or 0) > MOST_UNSUPPORTED:
            return UNKNOWN
        if self.low > self.logged_return + margin:
            return BETTER
        return NOT_BETTER if self.high <= self.logged_return + margin else UNKNOWN

    def row(self) -> dict[str, Any]:
        return {f"verdict/{name}": value for name, value in asdict(self).items()}

    def summary(self) -> dict[str, Any]:
        return {"conclusion": self.conclusion, **asdict(self)}

    def __str__(self) -> str:
        if self.estimated_return is None:
            return f"Verdict: {self.conclusion}. A latent world model has no held-out models to judge its policy."
        return (
            f"Verdict: {self.conclusion}. Over {self.horizon:,} steps the estimated return is "
            f"{self.estimated_return:.4g} (90% interval {self.low:.4g} to {self.high:.4g}), and the logged return "
            f"{self.logged_return:.4g}. {self.unsupported:.1%} of the policy's steps lie outside the data's support."
        )
