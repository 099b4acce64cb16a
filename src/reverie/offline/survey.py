"""What episodes in the models take from the data itself: moments, ranges and start states."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from reverie.core.moments import Moments
from reverie.data.dataset import Ending, blocks, count_rows, take
from reverie.offline.examples import Encoded

MOST_STATES = 16_384
EDGE = 0.02
"""The outer share of an entry's span in which a wall is looked for."""


class Survey(NamedTuple):
    inputs: Moments
    targets: Moments
    """Of the reward and the changes."""
    edges: Float[Array, "2 reals 1"]
    """The lowest and the highest value of each real entry."""
    walls: Bool[Array, "2 reals 1"]
    """The edges that the data crowds against, such as a cosine's 1. At the others it only thins out."""
    rewards: Float[Array, "2"]
    """The lowest and the highest."""
    worst_step: Float[Array, ""]
    """The lowest reward of a step that did not terminate."""
    best_step: Float[Array, ""]
    """The highest."""
    worst_ending: Float[Array, ""]
    """The lowest reward of a step that did. Infinite if there is none."""
    offered: Bool[Array, "classes 1"]
    """The discrete actions that were ever taken."""
    starts: Float[Array, "starts features"]
    states: Float[Array, "states features"]
    """Observations from anywhere in the logs, each followed by its past."""


class Columns(NamedTuple):
    rows: Any
    mean: Any
    variance: Any
    low: Any
    high: Any

    @classmethod
    def of(cls, block: Any) -> Columns:
        values = np.ascontiguousarray(block.T, np.float64)
        return cls(len(block), values.mean(1), values.var(1), values.min(1), values.max(1))

    @classmethod
    def pooled(cls, parts: list[Columns]) -> Columns:
        """As column vectors."""
        rows, means, variances, lows, highs = map(np.array, zip(*parts, strict=True))
        mean, low, high = np.average(means, 0, rows), lows.min(0), highs.max(0)
        variance = np.average(variances + (means - mean) ** 2, 0, rows) * (high > low)
        return cls(rows.sum(), *(column[:, None].astype(np.float32) for column in (mean, variance, low, high)))


def walls_of(values: Float[np.ndarray, "reals rows"], low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The tail of a bell curve has a few rows near its edge, however many there are. A wall has a share of them."""
    reach = EDGE * (high - low)
    near = np.stack([values <= low + reach, values >= high - reach]).sum(2, keepdims=True)
    return (near >= max(10, 0.002 * values.shape[1])) | (reach == 0)


def survey_of(encoded: Encoded, rng: np.random.Generator) -> Survey:
    data, vectors = encoded.data, encoded.observations.to_vectors
    reals, width = encoded.observations.layout.real_width, encoded.observations.layout.vector_width
    parts: tuple[list[Columns], ...] = ([], [], [])
    for block in map(encoded.examples, blocks(data.num_steps)):
        pieces = block.inputs, block.targets[:, :1], block.targets[block.has_next, 1 : 1 + reals]
        for columns, piece in zip(parts, pieces, strict=True):
            columns.extend([Columns.of(piece)] if len(piece) else [])
    inputs, reward, change = map(Columns.pooled, parts)
    seen = Columns.pooled(
        [Columns.of(vectors(take(data.pool, rows))[:, :reals]) for rows in blocks(count_rows(data.pool))]
    )

    # One-hot entries are left as they are. Standardised, a rare class would be huge.
    step = width + encoded.actions.layout.width
    action_classes, place = np.s_[width + encoded.actions.layout.reals : step], np.arange(len(inputs.mean)) % step
    classes = ((reals <= place) & (place < width)) | (place >= action_classes.start)
    inputs.mean[classes], inputs.variance[classes] = 0, 1

    def some(count: int) -> np.ndarray:
        return np.arange(count) if count <= MOST_STATES else rng.choice(count, MOST_STATES)

    steps = some(data.num_steps)
    states = np.hstack([vectors(take(data.pool, data.origins[steps])), *encoded.past(steps)])
    episodes = some(len(data.episodes.lengths))
    terminated, never_updated = data.endings == Ending.TERMINATED, np.float32(np.inf)
    fields: dict[str, Any] = {
        "inputs": Moments._make([inputs.mean, inputs.variance, never_updated]),
        "targets": Moments._make(
            [np.vstack([reward.mean, change.mean]), np.vstack([reward.variance, change.variance]), never_updated]
        ),
        "edges": np.stack([seen.low, seen.high]),
        "walls": walls_of(states.T[:reals], seen.low, seen.high),
        "rewards": np.ravel([reward.low, reward.high]),
        "worst_step": data.rewards.min(initial=reward.high.item(), where=~terminated),
        "best_step": data.rewards.max(initial=reward.low.item(), where=~terminated),
        "worst_ending": data.rewards.min(initial=np.inf, where=terminated),
        "offered": inputs.high[action_classes] > 0,
        "starts": vectors(take(data.episodes.starts, episodes)) if episodes.size else states[:, :width],
        "states": states,
    }
    return jax.tree.map(np.asarray, Survey(**fields))
