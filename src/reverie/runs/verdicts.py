"""What can be said of a policy from logs alone."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

BETTER, NOT_BETTER, UNKNOWN = "better than the logs", "not better", "the data cannot tell"
CLONES = ("clone", "clone without noise")
"""The first candidates of a run."""
MOST_UNSUPPORTED = 0.5


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    unsupported: float
    score: float
    """What candidates are ranked by."""


def candidates_in(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The rows of a run's metrics that describe a candidate."""
    return [{name.removeprefix("candidate/"): x for name, x in row.items()} for row in rows if "candidate/low" in row]


@dataclass(frozen=True)
class Verdict:
    """Returns are undiscounted, over `horizon` steps. What the logs cannot show is None."""

    estimated_return: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, a 90% interval."""
    unsupported: float | None = None
    """The share of the policy's steps that lie outside the data's support."""
    logged_return: float | None = None
    logged_margin: float | None = None
    """Half the width of that one's 90% interval."""
    horizon: int | None = None

    @classmethod
    def latest(cls, rows: Sequence[Mapping[str, Any]]) -> Verdict | None:
        """That in a run's metrics, unless the run has trained on since."""
        for row in reversed(rows):
            if "verdict/low" in row and row["step"] == rows[-1]["step"]:
                return cls(**{field.name: row.get(f"verdict/{field.name}") for field in fields(cls)})
        return None

    @property
    def conclusion(self) -> str:
        if self.low is None or self.high is None or self.logged_return is None or self.logged_margin is None:
            return UNKNOWN
        if (self.unsupported or 0) > MOST_UNSUPPORTED:
            return UNKNOWN
        if self.low > self.logged_return + self.logged_margin:
            return BETTER
        return NOT_BETTER if self.high <= self.logged_return else UNKNOWN

    def row(self) -> dict[str, Any]:
        return {f"verdict/{name}": value for name, value in asdict(self).items() if value is not None}

    def summary(self) -> dict[str, Any]:
        return {"conclusion": self.conclusion, **asdict(self)}

    def __str__(self) -> str:
        if self.estimated_return is None:
            return f"Verdict: {self.conclusion}. A latent world model has no held-out models to judge its policy."
        logged = "not known" if self.logged_return is None else f"{self.logged_return:.4g}"
        return (
            f"Verdict: {self.conclusion}. Over {self.horizon:,} steps the estimated return is "
            f"{self.estimated_return:.4g} (90% interval {self.low:.4g} to {self.high:.4g}), and the logged return "
            f"is {logged}. {self.unsupported:.1%} of the policy's steps lie outside the data's support."
        )
