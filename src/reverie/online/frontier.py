"""The least familiar steps in replay, which are replayed more often than the others."""

import numpy as np
from jaxtyping import Float

SHARE = 4
"""One sequence in this many may come from the frontier."""
SLOTS = 64
LEAST_NOVELTY = 0.05
"""That of about 100 visits. Once all is that familiar, the frontier is empty and replay is uniform."""


def fair_share(size: int) -> int:
    """How many of the first sequences of a batch are never from the frontier."""
    return size - size // SHARE


class Frontier:
    """Uniform replay shows a state that was seen once too seldom for the model to learn the way there."""

    def __init__(self) -> None:
        self.steps = np.zeros((0, 3))
        """The row, the stream and the novelty of each."""

    def update(self, first_rows: np.ndarray, streams: np.ndarray, novelty: Float[np.ndarray, "time batch"]) -> None:
        """The most novel step of each replayed sequence takes the place of any other from that sequence."""
        offsets = self.steps[:, :1] - first_rows
        replayed = ((self.steps[:, 1:2] == streams) & (offsets >= 0) & (offsets < len(novelty))).any(1)
        rows = first_rows + novelty.argmax(0)
        _, distinct = np.unique(rows * (streams.max() + 1) + streams, return_index=True)
        steps = np.vstack([self.steps[~replayed], np.column_stack([rows, streams, novelty.max(0)])[distinct]])
        steps = steps[np.argsort(-steps[:, 2], kind="stable")[:SLOTS]]
        self.steps = steps[steps[:, 2] > LEAST_NOVELTY]

    def forget(self, oldest: np.ndarray) -> None:
        """Each stream's `oldest` row is only ever context, so it and earlier ones would hold their slots for good."""
        self.steps = self.steps[self.steps[:, 0] > oldest[self.steps[:, 1].astype(int)]]

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows and streams for a batch of `size`. An empty slot gives none, so a lone step is not overused."""
        slots = rng.integers(SLOTS, size=size - fair_share(size))
        rows, streams = self.steps[slots[slots < len(self.steps)], :2].astype(np.int64).T
        return rows, streams
