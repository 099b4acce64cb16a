"""The report on one run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from reverie.figures import add_legend, colour, panels
from reverie.reports.page import Page, number
from reverie.runs.folder import RunFolder
from reverie.runs.verdicts import CLONES, Verdict, candidates_in
from reverie.runs.words import AGENT_TITLES, in_time, leaning_of, preset_line
from reverie.worlds.comparison import Comparison
from reverie.worlds.pictures import film_strips, trajectories

Rows = Sequence[Mapping[str, Any]]
ACTIVITIES = {
    "env": "environment",
    "act": "acting",
    "sample": "sampling",
    "update": "updating",
    "judge": "judging",
    "eval": "evaluating",
    "save": "saving",
}


def series(rows: Rows, name: str, along: str = "step") -> tuple[np.ndarray, np.ndarray]:
    having = [row for row in rows if name in row]
    return np.array([row[along] for row in having]), np.array([row[name] for row in having])


def count_along(axes: Any) -> None:
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))


def learning_curve(rows: Rows, stored: Mapping[str, Any]) -> Figure:
    figure, (axes,) = panels(1, size=(8, 2.4))
    if len((episodes := series(rows, "episode/return"))[0]):
        axes.plot(
            *episodes, ".", color="0.65", markersize=3, label="training episodes", rasterized=len(episodes[0]) > 2000
        )
    if len((imagined := series(rows, "imagined/episode_return"))[0]):
        axes.plot(*imagined, color=colour(1), label="in the models")
    if evaluations := [row for row in rows if "eval/returns" in row]:
        steps = [row["step"] for row in evaluations]
        low, mean, high = ([reduce(row["eval/returns"]) for row in evaluations] for reduce in (min, np.mean, max))
        axes.plot(steps, mean, "o-", color=colour(0), markersize=4, label="evaluation: mean and range")
        axes.fill_between(steps, low, high, color=colour(0), alpha=0.15, linewidth=0)
    data = stored["data"] or {}
    if (logged := data["baseline"]["mean"] if "baseline" in data else data.get("mean_return")) is not None:
        axes.axhline(logged, color="0.3", linestyle=":", label="mean of the logs")
    axes.set(xlabel="updates" if stored["kind"] == "latent" else "steps", ylabel="return", xlim=(0, None))
    count_along(axes)
    add_legend(figure)
    return figure


def name_of(stored: Mapping[str, Any]) -> str:
    return (stored["env"] or stored["data"])["name"]


def run_page(
    folder: RunFolder,
    stored: Mapping[str, Any],
    rows: Rows,
    fits: Rows,
    verdict: Verdict | None,
    comparison: Comparison | None,
) -> Page:
    page = Page(f"{name_of(stored)}: {folder.path.absolute().name}")
    page.text(summary(stored, rows))
    if verdict:
        add_verdict(page, verdict, rows)
    page.heading("Learning")
    page.figure(learning_curve(rows, stored), "Undiscounted returns, without smoothing.")
    if evaluations := [{"step": row["step"], "return": row["eval/return"]} for row in rows if "eval/return" in row]:
        page.tables["evaluations"] = pd.DataFrame(evaluations)
    add_losses(page, rows)
    if comparison:
        add_predictions(page, comparison, stored, rows)
    if fits:
        add_ensemble(page, rows, fits)
    if folder.is_probed:
        page.heading("Hidden states")
        page.figure(
            folder.hidden_states.read_bytes(),
            "The policy's recurrent state in each source, and how well a classifier tells the sources apart.",
        )
    add_times(page, rows)
    page.heading("Settings")
    settings = {**stored["options"], **{f"{name} version": version for name, version in stored["versions"].items()}}
    exact = pd.DataFrame({"setting": list(settings), "value": [str(value) for value in settings.values()]})
    thirds = [
        exact[start : start + -(-len(exact) // 3)].reset_index(drop=True)
        for start in range(0, len(exact), -(-len(exact) // 3))
    ]
    page.table("settings", exact, "Every option, and the libraries' versions.", pd.concat(thirds, axis=1))
    return page


def summary(stored: Mapping[str, Any], rows: Rows) -> str:
    options, latest = stored["options"], {name: value for row in rows for name, value in row.items()}
    agent = (AGENT_TITLES | {"custom": "A user's world model"}).get(options.get("agent"))
    parts = [
        f"{agent} with optimism {options['optimism']}"
        if agent
        else f"Recurrent PPO with the method {options['method']}"
    ]
    parts[0] += f", seed {options['seed']}"
    if "seconds" in latest:
        parts.append(
            f"{latest['step']:,} of {options['steps']:,} steps "
            f"and {latest['updates']:,} updates in {in_time(latest['seconds'])}"
        )
    if "eval/return" in latest:
        parts.append(
            f"The last evaluation returned {number(latest['eval/return'])} over {len(latest['eval/returns'])} episodes"
        )
    if preset := preset_line(options["preset"], stored["departures"])["preset"]:
        parts.append(f"Preset {preset}")
    return ". ".join(parts) + "."


def add_verdict(page: Page, verdict: Verdict, rows: Rows) -> None:
    page.heading("Against the logs")
    page.text(str(verdict))
    if not len(table := pd.DataFrame(candidates_in(rows))):
        return
    chosen = series(rows, "verdict/candidate")[1][-1]
    names = [*CLONES, *map(EngFormatter(sep="", places=0), table.step[len(CLONES) :])]
    figure, (axes,) = panels(1, size=(8, 2.4))
    axes.vlines(table.number, table.low, table.high, color=colour(0), alpha=0.5)
    axes.plot(table.number, table["mean"], "o", color=colour(0), markersize=4, label="estimate and 90% interval")
    axes.plot(chosen, table["mean"][chosen], "o", color=colour(1), markersize=7, label="delivered")
    if verdict.logged_return is not None:
        axes.axhline(verdict.logged_return, color="0.3", linestyle=":", label="the logs")
    axes.set_xticks(table.number, [name.replace(" without ", ",\nno ") for name in names])
    axes.set(xlabel="candidate, by its steps of training", ylabel="return")
    add_legend(figure)
    page.figure(figure, "Each candidate in the judges: models of the logs that no candidate was trained in.")
    page.tables["candidates"] = table


def add_losses(page: Page, rows: Rows) -> None:
    wanted = ("loss/", "policy/", "model/prior", "optimism/a", "optimism/b", "gradient_norm")
    if not (names := sorted({name for row in rows for name in row if name.startswith(wanted)})):
        return
    page.heading("Losses")
    figure, grid = panels(len(names := names[:20]), 5, (2.1, 1.6))
    for axes, name in zip(grid, names, strict=True):
        updates, values = series(rows, name, "updates")
        axes.plot(updates, values, "." if len(values) < 3 else "-")
        axes.set_title(name)
        count_along(axes)
    figure.supxlabel("updates", size="medium")
    page.figure(figure, "Each is the mean over the updates since the row before.")


def add_predictions(page: Page, comparison: Comparison, stored: Mapping[str, Any], rows: Rows) -> None:
    page.heading("Real against imagined")
    source = (
        "logged steps that no model was trained on"
        if stored["kind"] == "offline"
        else "the latest replay, which the model was trained on"
    )
    page.text(f"The model is shown the start of a rollout and then only its actions. The rollouts are from {source}.")
    if leaning := leaning_of(stored["options"], rows):
        page.text(f"This model may predict too much reward. It was {leaning}.")
    if comparison.layout.image:
        page.figure(film_strips(comparison), "Two rollouts. Step 0 is the last frame that the model saw.")
    page.figure(trajectories(comparison), "A colour is one rollout.")
    errors = comparison.errors
    figure, grid = panels(len(names := [name for name in errors if "," not in name]), size=(3.2, 2.1))
    units = {
        "vector": "standard deviations",
        "pixels": "of full brightness",
        "integers": "share wrong",
        "reward": "reward",
    }
    for axes, name in zip(grid, names, strict=True):
        axes.plot(errors[name], ".-", label="model")
        if (unchanged := f"{name}, no change") in errors:
            axes.plot(errors[unchanged], ".:", color="0.5", label="predicting no change")
        axes.set(title=name, xlabel="steps ahead", ylabel=units[name], ylim=(0, None))
        count_along(axes)
    add_legend(figure)
    page.figure(figure, f"Root mean squared error by horizon, over {comparison.real_rewards.shape[1]} rollouts.")
    page.tables["error-by-horizon"] = errors.reset_index()


def add_ensemble(page: Page, rows: Rows, fits: Rows) -> None:
    page.heading("Models and curriculum")
    models = pd.DataFrame(fits).rename(columns={"error": "held-out error", "training_error": "training error"})
    page.table("models", models.rename_axis("model").reset_index(), "Mean squared error of the standardised changes.")
    kept = range(int((models.kept & ~models.judge).sum()))
    steps, _ = series(rows, "models/share/0")
    if len(steps):
        figure, (shares, scores) = panels(2, size=(5, 2.4))
        colours, labels = list(map(colour, kept)), [f"model {index}" for index in kept]
        shares.stackplot(
            steps, [series(rows, f"models/share/{index}")[1] for index in kept], colors=colours, linewidth=0
        )
        for index in kept:
            scores.plot(
                *series(rows, f"models/score/{index}"), color=colours[index], linewidth=0.9, label=labels[index]
            )
        shares.set(ylabel="share of the steps", xlabel="steps", ylim=(0, 1), xmargin=0)
        scores.set(ylabel="score", xlabel="steps")
        for axes in (shares, scores):
            count_along(axes)
        add_legend(figure)
        page.figure(figure, "Where the policy was trained, and each model's score.")


def add_times(page: Page, rows: Rows) -> None:
    seconds = {label: series(rows, f"time/{name}")[1].sum() for name, label in ACTIVITIES.items()}
    if not (seconds := {label: float(spent) for label, spent in seconds.items() if spent}):
        return
    seconds["other"] = max(0.0, float(series(rows, "seconds")[1][-1]) - sum(seconds.values()))
    page.heading("Where the time went")
    figure, (axes,) = panels(1, size=(8, 0.25 * len(seconds) - 0.6))
    bars = axes.barh(list(seconds), list(seconds.values()))
    axes.bar_label(bars, [f"{spent / sum(seconds.values()):.0%}" for spent in seconds.values()], padding=3)
    axes.set(xlabel="seconds", xmargin=0.08)
    axes.invert_yaxis()
    page.figure(figure, "The first act and the first update include their compilation.")
    page.tables["time"] = pd.DataFrame({"activity": list(seconds), "seconds": list(seconds.values())})
