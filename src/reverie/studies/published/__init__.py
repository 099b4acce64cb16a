"""Figures from the two papers, to put beside ours.

The benchmarks' mean scores, and Atari's random and human ones, are Tables 2 to 5 of Mete et al. (2026). The models'
losses and the hidden-state accuracies are Tables 1 and 4 of Berdica et al. (2024).
"""

from functools import cache
from importlib.resources import files

import pandas as pd

TRAINING_MINUTES = {"DreamerV3": 115, "O-DreamerV3": 138, "STORM": 170, "O-STORM": 178}
"""Of Atari100k's Ms Pacman on an RTX 4090: Table 1 of Mete et al."""


@cache
def table(name: str) -> pd.DataFrame:
    with (files(__name__) / f"{name}.csv").open() as file:
        return pd.read_csv(file, index_col=0)


def known_range(env: str) -> tuple[float, float] | None:
    """The scores that count as 0 and 1: for an Atari100k game a random and a human player's."""
    if env in (atari := table("atari100k")).index:
        return float(atari.random[env]), float(atari.human[env])
    return (0.0, 1000.0) if env.startswith("dmc/") else None
