"""How much of the past the models need, for logs whose observations are not the whole state."""

import numpy as np

from reverie.data.dataset import Dataset
from reverie.offline.examples import Encoded

LENGTHS = (1, 2, 4, 8, 16)
MOST_ROWS, MOST_INPUTS, FEATURES = 8000, 600, 256
GAIN = 0.3
"""The share of the error that a longer history must remove. A little always goes, since the past hints at whatever
a quick fit has missed of the present, but on narrow logs it also stands in for the effect of the action."""
NEGLIGIBLE = 0.002
NEGLIGIBLE_AT_FIRST = 0.02
"""Errors that are not worth a longer history, and not worth having one at all."""


def history_errors(data: Dataset, seed: int) -> dict[int, float]:
    """The held-out error of each length, as a share of the variance of the changes.

    The fit is a ridge regression on random features of the present step and on the plain past, which takes a moment.
    """
    rng, present = np.random.default_rng(seed), Encoded(data)
    width = present.observations.layout.vector_width + present.actions.layout.width
    lengths = [length for length in LENGTHS if length == 1 or length * width <= min(MOST_INPUTS, data.num_steps / 20)]
    encoded, parts = Encoded(data, lengths[-1]), []
    for steps in present.split(0.25, rng):
        rows = encoded.examples(np.sort(rng.permutation(steps)[:MOST_ROWS]))
        parts.append([np.asarray(columns[rows.has_next], float) for columns in (rows.inputs, rows.targets[:, 1:])])
    (inputs, targets), (held_inputs, held_targets) = parts
    if len(lengths) == 1 or not len(inputs) or not targets.std(0).any():
        return {1: 0.0}

    kernel, phase = rng.standard_normal((width, FEATURES)) / np.sqrt(width), rng.uniform(0, 2 * np.pi, FEATURES)

    def standardised(x: np.ndarray, like: np.ndarray) -> np.ndarray:
        return (x - like.mean(0)) / np.where(like.std(0) > 0, like.std(0), np.inf)

    def features(x: np.ndarray) -> np.ndarray:
        x = standardised(x, inputs)
        return np.hstack([np.ones((len(x), 1)), np.cos(x[:, :width] @ kernel + phase), x])

    seen, held, varied = features(inputs), features(held_inputs), targets.std(0) > 0
    gram, moments = seen.T @ seen, seen.T @ standardised(targets, targets)[:, varied]
    errors, truth = {}, standardised(held_targets, targets)[:, varied]
    for length in lengths:
        used = 1 + FEATURES + length * width
        weights = np.linalg.solve(gram[:used, :used] + np.eye(used), moments[:used])
        errors[length] = float(np.mean((held[:, :used] @ weights - truth) ** 2))
    return errors


def chosen_history(data: Dataset, seed: int) -> int:
    """The shortest that no longer one clearly beats. Steps that were drawn from their episodes have no past."""
    errors = history_errors(data, seed) if data.is_connected else {1: 0.0}
    excess = {length: (1 - GAIN) * error - min(errors.values()) for length, error in errors.items()}
    return 1 if excess[1] <= NEGLIGIBLE_AT_FIRST else next(length for length in errors if excess[length] <= NEGLIGIBLE)
