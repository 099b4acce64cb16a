"""The report on many runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from reverie.figures import add_legend, colour, panels
from reverie.reports.aggregates import SAMPLES, add_aggregates, add_comparisons
from reverie.reports.page import Page, number
from reverie.reports.run import count_along
from reverie.reports.scores import CURVES, Entry, Problem, Scoreboard
from reverie.studies import published, statistics

POINTS = 50


def study_page(board: Scoreboard) -> Page:
    page, stacks = Page(board.title), "; ".join(dict.fromkeys(entry.stack for entry in board.entries))
    page.text(f"{len(board.entries):,} runs, in {stacks}. A run's score is {board.protocol}.")
    if board.missing:
        missing = pd.DataFrame({"run": list(board.missing), "reason": list(board.missing.values())})
        page.table("missing", missing, f"{len(missing):,} runs have no score.", missing[:5])
    if any(problem.size for problem in board.problems):
        page.heading("Return against dataset size")
        page.figure(size_figure(board), "The mean over seeds and its standard error. Dots are single seeds.")
    if board.shared:
        add_aggregates(page, board)
        if board.baselines:
            add_comparisons(page, board)
    add_curves(page, board)
    add_scores(page, board)
    add_measures(page, board)
    return page


def size_figure(board: Scoreboard) -> Figure:
    tasks = list(dict.fromkeys(problem.task for problem in board.problems if problem.size))
    figure, grid = panels(len(tasks), 3, (3.3, 2.6))
    for axes, task in zip(grid, tasks, strict=True):
        sizes = sorted(problem.size for problem in board.problems if problem.task == task and problem.size)
        for index, method in enumerate(board.methods):
            shift = (sizes[-1] / sizes[0] + 1) ** (0.022 * (index - (len(board.methods) - 1) / 2))
            runs = {
                shift * size: list(found.values())
                for size in sizes
                if (found := board.scores(Problem(task, size), method))
            }
            means, errors = ([f(scores) for scores in runs.values()] for f in (np.mean, statistics.standard_error))
            axes.errorbar(list(runs), means, errors, fmt="o-", markersize=3.5, color=colour(index), label=method)
            for size, scores in runs.items():
                axes.plot([size] * len(scores), scores, ".", markersize=3, alpha=0.35, color=colour(index))
        result = next(entry.result for entry in board.entries if entry.problem.task == task)
        for key, style, label in (
            ("behaviour_return", "--", "behaviour policy"),
            ("logged_return", ":", "mean of the logs"),
        ):
            if result.get(key) is not None:
                axes.axhline(result[key], color="0.25", linestyle=style, linewidth=1, label=label)
        axes.set(title=task, xscale="log", xticks=sizes, xlabel="transitions")
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_locator=NullLocator())
    grid[0].set_ylabel("real return")
    add_legend(figure)
    return figure


def on_one_grid(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and [steps, runs] values, over the span that all runs cover. Dense curves are first averaged in bins."""
    binned = [[np.array(list(map(np.mean, np.array_split(x, min(POINTS, len(x)))))) for x in curve] for curve in curves]
    first, last = max(steps[0] for steps, _ in binned), min(steps[-1] for steps, _ in binned)
    grid = np.linspace(min(first, last), last, max(len(steps) for steps, _ in binned))
    return grid, np.stack([np.interp(grid, steps, values) for steps, values in binned], 1)


def add_curves(page: Page, board: Scoreboard) -> None:
    counts = {name: sum(len(entry.curves[name][0]) > 1 for entry in board.entries) for name in CURVES}
    if not counts[name := max(counts, key=counts.__getitem__)]:
        return
    page.heading("Learning curves")
    figure, grid = panels(
        len(board.problems), 3 if len(board.problems) <= 9 else 5, (3.3, 2) if len(board.problems) <= 9 else (2.1, 1.7)
    )
    for axes, problem in zip(grid, board.problems, strict=True):
        for index, method in enumerate(board.methods):
            if curves := [e.curves[name] for e in board.groups.get((problem, method), ()) if len(e.curves[name][0])]:
                steps, values = on_one_grid(curves)
                mean, error = values.mean(1), statistics.standard_error(values)
                axes.plot(steps, mean, color=colour(index), label=method)
                axes.fill_between(steps, mean - error, mean + error, color=colour(index), alpha=0.18, linewidth=0)
        axes.set_title(str(problem), size=9)
        count_along(axes)
    figure.supxlabel("steps", size="medium")
    figure.supylabel(CURVES[name], size="medium")
    add_legend(figure)
    page.figure(
        figure, f"The mean over seeds and its standard error. A run's points are averaged in at most {POINTS} bins."
    )


def keys_of(problem: Problem) -> dict[str, Any]:
    return {"task": problem.task} | ({} if problem.size is None else {"size": problem.size})


def add_scores(page: Page, board: Scoreboard) -> None:
    page.heading("Scores")
    paper, rows = published.table(board.published) if board.published else pd.DataFrame(), []
    for problem in board.problems:
        for method in (method for method in board.methods if (problem, method) in board.groups):
            scores, env = board.scores(problem, method), board.groups[problem, method][0].env
            values = np.array(list(scores.values()))
            mean, low, high = statistics.bootstrap(statistics.mean, [values], samples=SAMPLES)
            row = {
                **keys_of(problem),
                "method": method,
                "mean": mean,
                "standard error": statistics.standard_error(values),
            }
            row |= {"low": low, "high": high} | (
                {"published": float(paper[method][env])} if method in paper and env in paper.index else {}
            )
            rows.append(row | {f"seed {seed}": score for seed, score in scores.items()})
    table = pd.DataFrame(rows)
    seeds = [name for name in table if name.startswith("seed ")]
    every = table[seeds].apply(lambda row: ", ".join(number(score) or "–" for score in row), axis=1)
    shown = table.drop(columns=seeds).assign(**{f"seeds {', '.join(name[5:] for name in seeds)}": every})
    caption = "Low and high bound the mean's 95% bootstrap interval."
    page.table(
        "scores",
        table,
        f"{caption} Published means are from Mete et al. (2026)." if board.published else caption,
        shown,
    )


def by_group(board: Scoreboard, measure: Callable[[list[Entry]], dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        [
            {**keys_of(problem), "method": method, **measure(entries)}
            for (problem, method), entries in board.groups.items()
        ]
    )


def add_measures(page: Page, board: Scoreboard) -> None:
    def mean(entries: list[Entry], key: str) -> float:
        return float(np.mean([entry.result.get(key) or 0 for entry in entries]))

    def losses(entries: list[Entry]) -> dict[str, float]:
        fits = pd.DataFrame([fit for entry in entries for fit in entry.result["models"]], dtype=float)
        names = {"train": "training_error", "test": "error"}
        return {f"{part} {how}": fits[key].agg(how) for part, key in names.items() for how in ("mean", "median")}

    if all("models" in entry.result for entry in board.entries):
        page.heading("Model losses")
        table = by_group(board, losses)
        table = table.drop_duplicates(table.columns.drop("method"))  # methods share their models
        table = table.drop(columns="method") if table.method.nunique() == 1 else table
        page.table("model losses", table, "Mean squared error of the standardised changes, over all models and seeds.")
        if len(
            paper := (paper := published.table("model-losses"))[
                paper.index.isin([entry.env for entry in board.entries])
            ]
        ):
            caption = "Berdica et al. (2024), Table 1. Theirs are in the tasks' own units, so only the trends compare."
            page.table("published model losses", paper.reset_index(), caption)
    if all("probe_accuracy" in entry.result for entry in board.entries):
        page.heading("Hidden states")
        table = by_group(
            board, lambda entries: {name: mean(entries, f"probe_{name}") for name in ("accuracy", "chance")}
        )
        page.table("hidden states", table, "How often a classifier names the source of a recurrent state.")
        page.table(
            "published hidden states",
            published.table("hidden-states").reset_index(),
            "Berdica et al. (2024), Table 4, on Pendulum.",
        )
    page.heading("Training time")
    table = by_group(board, lambda entries: {"minutes": mean(entries, "seconds") / 60})
    shown = table.groupby("method", sort=False).minutes.mean().reset_index()
    if board.published == "atari100k":
        shown["published, Ms Pacman on an RTX 4090"] = shown.method.map(published.TRAINING_MINUTES)
    page.table("time", table, "The mean of a run, with its evaluations and without fitting an ensemble.", shown)
