"""The learning curve of a run."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from reverie.runs.folder import RunFolder
from reverie.runs.metrics import read_metrics
from reverie.storage import replacing


def draw_curve(folder: RunFolder, title: str) -> None:
    rows = read_metrics(folder)
    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    if episodes := [(row["step"], row["episode/return"]) for row in rows if "episode/return" in row]:
        axes.plot(*zip(*episodes, strict=True), ".", color="0.6", markersize=3, label="training episodes")
    if imagined := [(row["step"], row["imagined/episode_return"]) for row in rows if "imagined/episode_return" in row]:
        axes.plot(*zip(*imagined, strict=True), color="C1", label="in the models")
    if evaluations := [row for row in rows if "eval/returns" in row]:
        steps = [row["step"] for row in evaluations]
        low, mean, high = ([reduce(row["eval/returns"]) for row in evaluations] for reduce in (min, np.mean, max))
        axes.plot(steps, mean, "o-", color="C0", markersize=4, label="evaluation: mean and range")
        axes.fill_between(steps, low, high, color="C0", alpha=0.15, linewidth=0)
    if episodes or imagined or evaluations:
        axes.legend(frameon=False)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="steps", ylabel="return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(folder.curve) as file:
        figure.savefig(file, format="png")
