"""Real and imagined rollouts, side by side."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from reverie.errors import ReverieError
from reverie.figures import add_legend, colour, panels, rendered, styled
from reverie.policies.video import as_picture, new_picture, save_animation
from reverie.storage import Location, replacing
from reverie.worlds.comparison import Comparison

ROLLOUTS, MOST_ENTRIES, MOST_FRAMES = 3, 7, 10


def trajectories(comparison: Comparison) -> Figure:
    """The first real entries, or else integer ones, and the reward."""
    layout, real, imagined = comparison.layout, comparison.real, comparison.imagined
    names = {
        "reals": [f"{name}[{index}]" for name, size in layout.reals for index in range(size)],
        "classes": [f"{name}[{index}]" for name, counts in layout.classes for index in range(len(counts))],
    }
    series = [
        (name, real[kind][..., index], imagined[kind][..., index])
        for kind in names
        for index, name in enumerate(names[kind])
    ]
    series = [*series[:MOST_ENTRIES], ("reward", comparison.real_rewards, comparison.imagined_rewards)]
    figure, grid = panels(len(series))
    last = len(comparison.real_rewards)
    for axes, (name, truth, guess) in zip(grid, series, strict=True):
        steps, marker = np.arange(last + 1)[-len(truth) :], "." if last < 3 else ""
        for index in range(min(ROLLOUTS, truth.shape[1])):
            axes.plot(
                steps, truth[:, index], f"{marker}-", color=colour(index), alpha=0.55, label=None if index else "real"
            )
            axes.plot(steps, guess[:, index], f"{marker}--", color=colour(index), label=None if index else "imagined")
        axes.set_title(name)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    figure.supxlabel("steps ahead", size="medium")
    add_legend(figure)
    return figure


def film_strips(comparison: Comparison) -> Figure:
    films = comparison.real["image"], comparison.imagined["image"]
    steps = np.unique(np.linspace(0, len(films[0]) - 1, MOST_FRAMES).round().astype(int))
    rows = [
        (film[steps, index], name)
        for index in range(min(2, films[0].shape[1]))
        for film, name in zip(films, ("real", "imagined"), strict=True)
    ]
    figure, grid = panels(len(rows), 1, (10, 1), sharex=True)
    for axes, (frames, name) in zip(grid, rows, strict=True):
        padded = [
            np.pad(np.asarray(as_picture(frame)), ((0, 0), (1, 1), (0, 0)), constant_values=255) for frame in frames
        ]
        axes.imshow(np.hstack(padded), interpolation="none")
        axes.set(ylabel=name, yticks=[], xticks=(np.arange(len(steps)) + 0.5) * padded[0].shape[1], xticklabels=steps)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    grid[-1].set_xlabel("steps ahead")
    return figure


def save_comparison(out: Location, compare: Callable[[], Comparison]) -> None:
    path, comparison = new_picture(out), compare()
    if path.suffix.lower() == ".png":
        with styled(), replacing(path) as file:
            file.write(rendered((film_strips if comparison.layout.image else trajectories)(comparison), "png"))
    elif comparison.layout.image:  # real above, imagined below
        both = np.concatenate([comparison.real["image"], comparison.imagined["image"]], 2)[:, :4]
        frames = [as_picture(np.concatenate(list(rollouts), 1)) for rollouts in both]
        save_animation(path, [f.resize((2 * f.width, 2 * f.height), Image.Resampling.NEAREST) for f in frames], 150)
    else:
        raise ReverieError(
            "This model predicts no images, so there is nothing to animate. Give a name that ends in .png."
        )
