"""The picture of the hidden-state study."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from reverie.figures import rendered, styled
from reverie.offline.hidden_states import HiddenStates
from reverie.runs.folder import RunFolder
from reverie.storage import replacing

REAL: dict[str, Any] = {"color": "black", "zorder": 3}


@styled()
def draw_hidden_states(folder: RunFolder, study: HiddenStates) -> None:
    """The principal components early, midway and late in the episodes, beside the confusion matrix."""
    figure = Figure(figsize=(14, 3.9), layout="constrained")
    *phases, matrix = figure.subplots(1, 4, width_ratios=[1, 1, 1, 1.2])
    longest = int(study.alive.sum(2).max())
    models = [name for name in study.sources if name != "real"]
    palette = colormaps["tab10"] if len(models) <= 10 else colormaps["turbo"].resampled(len(models))
    styles = [{"color": palette(models.index(name))} if name in models else REAL for name in study.sources]
    for axes, steps in zip(phases, np.array_split(np.arange(max(3, longest)), 3), strict=True):
        window = np.s_[:, steps[0] : steps[-1] + 1]
        for name, points, alive, style in zip(study.sources, study.components, study.alive, styles, strict=True):
            axes.plot(*points[window][alive[window]].T, ".", markersize=2, alpha=0.5, label=name, **style)
        axes.set(title=f"steps {steps[0] + 1} to {steps[-1] + 1}", xlabel=f"component 1 ({study.explained[0]:.0%})")
    for axes in phases[1:]:
        axes.sharex(phases[0])
        axes.sharey(phases[0])
    phases[0].autoscale()
    phases[0].set_ylabel(f"component 2 ({study.explained[-1]:.0%})")
    figure.legend(*phases[0].get_legend_handles_labels(), loc="outside left center", frameon=False, markerscale=5)

    figure.colorbar(matrix.imshow(study.confusion, cmap="Blues", vmin=0, vmax=1), shrink=0.8)
    ticks, labels = range(len(study.sources)), [name.removeprefix("model ") for name in study.sources]
    matrix.set(xticks=ticks, xticklabels=labels, yticks=ticks, yticklabels=labels, xlabel="predicted", ylabel="source")
    matrix.set_title(f"held-out accuracy {study.accuracy:.0%} (chance {study.chance:.0%})")
    with replacing(folder.hidden_states) as file:
        file.write(rendered(figure, "png"))
