"""Tabulate exploration.toml: `python studies/exploration.py [STUDY_FOLDER ...]`.

The folders' runs replace their rows in docs/exploration.csv, from which the table and the figure are made.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import reverie
from reverie.figures import add_legend, colour, panels, styled
from reverie.reports.run import count_along
from reverie.studies import statistics
from reverie.studies.folder import Study

DOCS = Path(__file__).parents[1] / "docs"
VARIANTS, TENTHS = ["none", "dynamics", "reward"], [f"tenth {index}" for index in range(1, 11)]
GOALS = {
    **{"MountainCar": -200, "RiverSwim 10": 2.5, "DeepSea 10": 0.5, "DeepSea 16": 0.5, "Pixel maze": 0.5},
    **{"MountainCarContinuous": 0, "DoorKey 6x6": 0, "Noisy RiverSwim": 2.5},
}
"""Only an episode that reaches the goal returns more. Most episodes must."""
FIGURES = {"pendulum_swingup": 500, "cartpole_swingup_sparse": 300}
"""The mean return must reach these."""
TUNING = ["MountainCar", "RiverSwim 10", "DeepSea 10", "DeepSea 16", "pendulum_swingup", "Pixel maze"]
STARRED = ["MountainCarContinuous", "cartpole_swingup_sparse", "DoorKey 6x6"]
TASKS = [*TUNING, *STARRED, "Noisy RiverSwim", "CartPole", "Pendulum"]


def is_solved(task: str, returns: np.ndarray) -> float:
    if task in GOALS:
        return float(np.mean(returns > GOALS[task]) > 0.5)
    return float(returns.mean() >= FIGURES[task]) if task in FIGURES else np.nan


def rows_of(study: Study) -> Iterator[dict[str, Any]]:
    """A tenth holds the mean return of the training episodes that ended in that part of the run."""
    for cell, result in study.results:
        metrics = pd.DataFrame(reverie.load_run(study.folder.run(cell)).metrics).dropna(subset="episode/return")
        curve = metrics["episode/return"].groupby(10 * (metrics["step"] - 1) // result["steps"]).mean()
        row = {"task": cell.task, "variant": cell.variant, "seed": cell.seed, "steps": result["steps"]}
        row |= {"return": result["score"], "solved": is_solved(cell.task, np.array(result["returns"]))}
        yield row | dict(zip(TENTHS, curve.reindex(range(10)), strict=True))


def seeds_cell(runs: pd.DataFrame) -> str:
    if runs.empty:
        return "not run"
    solved = "" if runs["solved"].isna().all() else f"**{runs['solved'].sum():.0f} of {len(runs)}**<br>"
    returns = (f"{x:.0f}" if abs(x) >= 10 else f"{x:z.2g}" for x in runs["return"].round(2))
    return solved + " ".join(returns).replace("-", "−")


def share_cell(runs: pd.DataFrame, tasks: list[str]) -> str:
    """The share of runs that solve their task, with a 95% bootstrap interval that is stratified by task."""
    solved = [runs.loc[runs["task"] == task, "solved"].to_numpy() for task in tasks]
    if not all(map(len, solved)):
        return "incomplete"
    share, low, high = statistics.bootstrap(lambda scores: np.concatenate(scores, -1).mean(-1), solved)
    return f"**{sum(map(sum, solved)):.0f} of {sum(map(len, solved))}**, {share:.0%} ({low:.0%} to {high:.0%})"


def table_of(runs: pd.DataFrame) -> str:
    variants = [runs[runs["variant"] == name] for name in VARIANTS]
    rows = [["Task", *(f"`{name}`" for name in VARIANTS)], ["---"] * 4]
    rows += [
        [task + "\\*" * (task in STARRED), *(seeds_cell(x[x["task"] == task]) for x in variants)] for task in TASKS
    ]
    for name, tasks in {"The nine sparse tasks": TUNING + STARRED, "The three starred": STARRED}.items():
        rows.append([name, *(share_cell(x, tasks) for x in variants)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def figure_of(runs: pd.DataFrame) -> Figure:
    tasks = [task for task in TASKS if task in set(runs["task"])]
    figure, grid = panels(len(tasks), 4, (2.5, 1.8))
    for (task, variant), seeds in runs.groupby(["task", "variant"]):
        axes, curves = grid[tasks.index(task)], seeds[TENTHS].interpolate(axis=1).to_numpy().T
        steps, shade = seeds["steps"].max() * np.linspace(0.05, 0.95, 10), colour(VARIANTS.index(variant))
        mean, error = curves.mean(1), statistics.standard_error(curves)
        axes.plot(steps, mean, color=shade, label=variant)
        axes.fill_between(steps, mean - error, mean + error, color=shade, alpha=0.18, linewidth=0)
        axes.set_title(task + "*" * (task in STARRED))
        count_along(axes)
    figure.supxlabel("steps", size="medium")
    figure.supylabel("training return", size="medium")
    add_legend(figure)
    return figure


if __name__ == "__main__":
    path, keys = DOCS / "exploration.csv", ["task", "variant", "seed"]
    parts = [pd.read_csv(path)] if path.exists() else []
    parts += [pd.DataFrame(rows_of(Study(folder))) for folder in sys.argv[1:]]
    runs = pd.concat(parts).drop_duplicates(keys, keep="last").sort_values(keys)
    runs.to_csv(path, index=False, float_format="%.4g")
    with styled():
        figure_of(runs).savefig(DOCS / "exploration.png", dpi=100)
    print(table_of(runs))
