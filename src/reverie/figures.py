"""The look of every figure: fit for print, and with users' text shown as it is."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#777777"]
"""They stay apart for readers who are colour-blind."""
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "savefig.dpi": 150,
    "svg.hashsalt": "reverie",
    "text.parse_math": False,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE):
        yield


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def panels(
    count: int, columns: int = 4, size: tuple[float, float] = (2.5, 2.1), **options: Any
) -> tuple[Figure, list[Any]]:
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = Figure((max(5.5, size[0] * columns), size[1] * rows + 0.7 + 0.6 * (count == 1)), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in grid[count:]:
        axes.remove()
    return figure, grid[:count]


def add_legend(figure: Figure) -> None:
    """One for all panels, above them."""
    named = {label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if named:
        figure.legend(
            named.values(),
            named.keys(),
            loc="outside upper center",
            ncols=min(len(named), int(figure.get_figwidth() / 1.3)),
        )


def rendered(figure: Figure, form: str) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format=form, metadata={"Date": None} if form == "svg" else None)
    return buffer.getvalue()
