"""Aggregate scores and their intervals, as in Agarwal et al. (2021) and their library rliable.

Scores are given by task: a sequence that holds, for each task, the score of each of its runs. Tasks may have different
numbers of runs. Each statistic also works with leading axes on those arrays, which is how it is bootstrapped.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

type Scores = Sequence[Any]

BLOCK = 2**22
"""About how many resampled scores are held at a time."""


class Estimate(NamedTuple):
    value: Any
    low: Any
    high: Any


def task_means(scores: Scores) -> np.ndarray:
    return np.stack([np.mean(runs, -1) for runs in scores], -1)


def mean(scores: Scores) -> Any:
    return task_means(scores).mean(-1)


def median(scores: Scores) -> Any:
    """Of the tasks' means, so for one task it is the mean."""
    return np.median(task_means(scores), -1)


def iqm(scores: Scores) -> Any:
    """The mean of all runs but the lowest and the highest quarter, rounded down."""
    pooled = np.sort(np.concatenate(list(scores), -1), -1)
    quarter = pooled.shape[-1] // 4
    return pooled[..., quarter : pooled.shape[-1] - quarter].mean(-1)


def optimality_gap(scores: Scores, goal: float = 1.0) -> Any:
    return goal - mean([np.minimum(runs, goal) for runs in scores])


def probability_of_improvement(scores: Scores, baseline: Scores) -> Any:
    """The chance that a run beats one of the baseline on a random task. A tie counts half."""
    pairs = zip(map(np.asarray, scores), map(np.asarray, baseline), strict=True)
    return np.mean([(np.sign(x[..., None] - y[..., None, :]).mean((-2, -1)) + 1) / 2 for x, y in pairs], 0)


def profile(scores: Scores, thresholds: Sequence[float] | np.ndarray) -> Any:
    """The share of runs above each threshold."""
    return sum((np.asarray(runs)[..., None] > thresholds).mean(-2) for runs in scores) / len(scores)


def bootstrap(
    statistic: Callable[..., Any], *methods: Scores, samples: int = 50_000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The percentile interval when runs are drawn again, with replacement, within each task and each method."""
    rng, tasks = np.random.default_rng(seed), [[np.asarray(runs, float) for runs in scores] for scores in methods]
    size = max(1, BLOCK // sum(runs.size for scores in tasks for runs in scores))
    values = [
        statistic(*([rng.choice(runs, (min(size, samples - done), len(runs))) for runs in scores] for scores in tasks))
        for done in range(0, samples, size)
    ]
    return Estimate(
        statistic(*tasks), *np.quantile(np.concatenate(values), [(1 - confidence) / 2, (1 + confidence) / 2], 0)
    )


def standard_error(runs: Any) -> Any:
    """Of the mean over the last axis. NaN for a single run."""
    count = np.shape(runs)[-1]
    return np.std(runs, -1, ddof=1) / np.sqrt(count) if count > 1 else np.mean(runs, -1) * np.nan


def paired_difference(scores: Sequence[dict[int, float]], baseline: Sequence[dict[int, float]]) -> Estimate | None:
    """The mean difference between runs that share a task and a seed. Each task's scores are by seed."""
    pairs = zip(scores, baseline, strict=True)
    differences = [[ours[seed] - theirs[seed] for seed in ours if seed in theirs] for ours, theirs in pairs]
    return bootstrap(mean, list(filter(None, differences)), samples=10_000) if any(differences) else None


def normalised(scores: Any, low: float, high: float) -> Any:
    return (np.asarray(scores, float) - low) / (high - low)
