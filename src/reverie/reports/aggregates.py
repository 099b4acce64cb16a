"""A study's methods over all its problems: aggregate scores, profiles and comparisons with a baseline."""

from typing import Any

import numpy as np
import pandas as pd

from reverie.figures import add_legend, colour, panels
from reverie.reports.page import Page, number
from reverie.reports.scores import Scoreboard
from reverie.studies import published, statistics
from reverie.studies.statistics import Estimate, Scores

STATISTICS = {
    "median": statistics.median,
    "IQM": statistics.iqm,
    "mean": statistics.mean,
    "optimality gap": statistics.optimality_gap,
}
SAMPLES = 10_000


def by_problem(board: Scoreboard, method: str) -> Scores:
    return [list(scores.values()) for scores in board.normalised(method)]


def estimates_table(page: Page, name: str, rows: list[dict[str, Any]], caption: str) -> None:
    """An `Estimate` is one cell on the page, and three columns in the CSV file."""

    def exact(key: str, cell: Any) -> dict[str, Any]:
        return (
            dict(zip((key, f"{key} low", f"{key} high"), cell, strict=True))
            if isinstance(cell, Estimate)
            else {key: cell}
        )

    def shown(cell: Any) -> Any:
        return "{} [{}, {}]".format(*(number(round(float(x), 3)) for x in cell)) if isinstance(cell, Estimate) else cell

    flat = [{name: value for key, cell in row.items() for name, value in exact(key, cell).items()} for row in rows]
    page.table(name, pd.DataFrame(flat), caption, pd.DataFrame([{k: shown(v) for k, v in row.items()} for row in rows]))


def add_aggregates(page: Page, board: Scoreboard) -> None:
    page.heading("Aggregate scores")
    sources = " or ".join(dict.fromkeys(source for *_, source in board.scales.values()))
    page.text(
        f"These are over the {len(board.shared)} of {len(board.problems)} problems that every method has run on. "
        f"Scores are normalised by {sources}. "
        f"Intervals are 95%, from {SAMPLES:,} bootstrap samples that are stratified by problem."
        + " With under 5 seeds they are too narrow."
        * (min(map(len, board.groups.values())) < 5)
    )
    figure, grid = panels(len(STATISTICS), size=(2.5, 0.3 * len(board.methods)), sharey=True)
    rows = []
    for index, method in enumerate(board.methods):
        every = statistics.bootstrap(
            lambda s: np.stack([f(s) for f in STATISTICS.values()], -1), by_problem(board, method), samples=SAMPLES
        )
        estimates = dict(zip(STATISTICS, map(Estimate._make, zip(*every, strict=True)), strict=True))
        rows.append({"method": method, **estimates, **published_aggregates(board, method)})
        for axes, (name, (value, low, high)) in zip(grid, estimates.items(), strict=True):
            axes.barh(index, high - low, 0.6, low, color=colour(index), alpha=0.75)
            axes.vlines(value, index - 0.3, index + 0.3, "black", linewidth=1.2)
            axes.set_title(name)
            axes.use_sticky_edges = False
    grid[0].set_yticks(range(len(board.methods)), board.methods)
    grid[0].invert_yaxis()
    page.figure(figure, "Normalised scores and their intervals. For the optimality gap, lower is better.")
    estimates_table(
        page, "aggregates", rows, "The mean and the median are of the problems' means, and the IQM of all runs."
    )
    add_profiles(page, board)


def published_aggregates(board: Scoreboard, method: str) -> dict[str, float]:
    """On the same tasks, and normalised alike."""
    table = published.table(board.published) if board.published else pd.DataFrame()
    envs = [board.groups[problem, method][0].env for problem in board.shared]
    if method not in table or not set(envs) <= set(table.index):
        return {}
    scores = [
        statistics.normalised([table[method][env]], *board.scales[p.task][:2])
        for env, p in zip(envs, board.shared, strict=True)
    ]
    return {"published mean": statistics.mean(scores), "published median": statistics.median(scores)}


def add_profiles(page: Page, board: Scoreboard) -> None:
    pooled = np.concatenate([np.concatenate(by_problem(board, method)) for method in board.methods])
    thresholds = np.linspace(min(0, np.quantile(pooled, 0.02)) - 0.02, max(1, np.quantile(pooled, 0.95)) + 0.02, 100)
    figure, (axes,) = panels(1, size=(6.5, 2.2))
    for index, method in enumerate(board.methods):
        share, low, high = statistics.bootstrap(
            lambda s: statistics.profile(s, thresholds), by_problem(board, method), samples=1000
        )
        axes.plot(thresholds, share, color=colour(index), label=method)
        axes.fill_between(thresholds, low, high, color=colour(index), alpha=0.12, linewidth=0)
    axes.set(xlabel="normalised score τ", ylabel="share of runs above τ", ylim=(0, 1.02), xmargin=0)
    add_legend(figure)
    page.figure(figure, "Performance profiles, with pointwise 95% bands.")


def add_comparisons(page: Page, board: Scoreboard) -> None:
    page.heading("Against the baseline")
    rows, gains = [], {}
    for method, baseline in board.baselines.items():
        pair = by_problem(board, method), by_problem(board, baseline)
        rows.append(
            {
                "method": method,
                "baseline": baseline,
                "probability of improvement": statistics.bootstrap(
                    statistics.probability_of_improvement, *pair, samples=2000
                ),
                "paired difference": statistics.paired_difference(board.normalised(method), board.normalised(baseline)),
            }
        )
        ours, theirs = (
            np.array([np.mean(list(board.scores(p, m).values())) for p in board.shared]) for m in (method, baseline)
        )
        gains[f"{method} over {baseline}"] = 100 * (ours - theirs) / np.where(theirs == 0, np.nan, np.abs(theirs))
    estimates_table(
        page, "comparisons", rows, "The paired difference is in normalised score, between runs that share a seed."
    )
    names = list(map(str, board.shared))
    figure, grid = panels(len(gains), size=(10 / min(4, max(2, len(gains))), 0.2 * len(names) + 0.2), sharey=True)
    for axes, (title, gain), method in zip(grid, gains.items(), board.baselines, strict=True):
        axes.barh(range(len(names)), np.nan_to_num(gain), color=colour(board.methods.index(method)))
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(
            title=title, xlabel="gain, %", yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6)
        )
    page.figure(
        figure, "The gain in mean return, as a percentage of the baseline's size. A baseline of zero gives no bar."
    )
    page.tables["gains"] = pd.DataFrame({"problem": names, **gains})
