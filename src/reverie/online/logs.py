"""From a dataset into replay, and from replay back to a dataset."""

from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from reverie.core.codecs import Codecs
from reverie.core.spaces import assemble, map_leaves
from reverie.data.dataset import UNKNOWN, Dataset, Ending, concatenate, episodes_of, join, take
from reverie.data.frames import Frames
from reverie.envs.stream import Step
from reverie.errors import ReverieError
from reverie.online.replay import Replay, Row, addresses
from reverie.online.tables import Files, row_bytes


class LoggedRows(NamedTuple):
    """A dataset as replay's rows: each unbroken run of steps, and then the observation that it ended in."""

    data: Dataset
    steps: np.ndarray
    """The step that is taken from each row or, for a final row, that led to it."""
    is_final: np.ndarray
    is_first: np.ndarray

    @classmethod
    def of(cls, data: Dataset) -> LoggedRows:
        """A termination with no next observation repeats its last. Any other such step loses its reward."""
        ends = (data.endings > 0) | np.append(data.successors[:-1] != data.origins[1:], True)
        closed = ends & ((data.successors != UNKNOWN) | (data.endings == Ending.TERMINATED))
        steps = np.repeat(np.arange(data.num_steps, dtype=np.int32), 1 + closed)
        is_final = np.append(False, steps[1:] == steps[:-1])
        return cls(data, steps, is_final, np.append(True, ends[:-1])[steps] & ~is_final)

    def encoded(self, rows: np.ndarray, codecs: Codecs) -> Row:
        data, steps, is_final, is_first = self.data, self.steps[rows], self.is_final[rows], self.is_first[rows]
        seen = np.where(is_final & (data.successors[steps] != UNKNOWN), data.successors[steps], data.origins[steps])
        reward = np.where(is_first, np.float32(0), data.rewards[steps - ~is_final])
        terminated = is_final & (data.endings[steps] == Ending.TERMINATED)
        observations = codecs.observations.encode_batch(take(data.pool, seen))
        step = Step(observations, reward, is_first, terminated, is_final & ~terminated, np.zeros_like(is_first))
        return Row(step, codecs.actions.to_vectors(take(data.actions, steps)) * ~is_final[:, None])

    def fill(self, replay: Replay, codecs: Codecs, streams: int) -> None:
        """Each stream gets an equal run of the rows."""
        edges = np.linspace(0, len(self.steps), streams + 1).astype(int)
        for rows, (stream,) in addresses(edges[:-1], edges[1:], row_bytes(self.encoded(edges[:1], codecs))):
            encoded = self.encoded(rows.ravel(), codecs)
            encoded.step.is_first[0] |= rows[0, 0] == edges[stream]
            replay.extend(stream, jax.tree.map(lambda x: x[:, None], encoded))


def blank_row(codecs: Codecs, streams: int) -> Row:
    layout = codecs.observations.layout
    shapes: dict[str, Any] = {
        "reals": ((layout.real_width,), np.float32),
        "classes": ((len(layout.counts),), np.int32),
        "image": (layout.image or (0,), np.uint8),
    }
    observations = {name: np.zeros((streams, *shape), dtype) for name, (shape, dtype) in shapes.items() if all(shape)}
    step = Step(observations, np.zeros(streams, np.float32), *np.zeros((4, streams), bool))
    return Row(step, np.zeros((streams, codecs.actions.layout.width), np.float32))


class StoredCamera:
    """One camera's frames in one stream of a replay's log."""

    def __init__(self, log: Files, stream: int, rows: range, codecs: Codecs, index: int) -> None:
        self._log, self._stream, self._rows, self._codec = log, np.array([stream]), rows, codecs.observations
        self._camera = self._codec.cameras[index]
        self.shape = (len(rows), self._camera.size, self._camera.size, self._camera.channels)

    def __getitem__(self, rows: slice) -> np.ndarray:
        observations = self._log.read(np.array(self._rows[rows])[:, None], self._stream).step.observation
        self._log.close()
        return self._codec.leaf_batches(take(observations, np.s_[:, 0]))[self._camera.leaf.path]


def dataset_of(log: Files, codecs: Codecs, oldest: np.ndarray, added: np.ndarray) -> Dataset:
    """Its images are those that the agent saw, and stay in the log's files."""
    parts = [
        part
        for stream, rows in enumerate(map(range, oldest.tolist(), added.tolist(), strict=True))
        if len(rows) > 1 and (part := stream_dataset(log, stream, rows, codecs))
    ]
    log.close()
    if not parts:
        raise ReverieError(f"{log.folder} holds no steps yet. Let the run go on.")
    return concatenate(parts)


def stream_dataset(log: Files, stream: int, rows: range, codecs: Codecs) -> Dataset | None:
    def without_images(row: Row) -> Row:
        observations = {name: x[..., :0] if name == "image" else x for name, x in row.step.observation.items()}
        return jax.tree.map(lambda x: x[:, 0].copy(), row._replace(step=row.step._replace(observation=observations)))

    spans = addresses(np.array([rows.start]), np.array([rows.stop]), row_bytes(blank_row(codecs, 1)))
    step, actions = join([log.read(span, np.array([stream]), without_images) for span, _ in spans])
    origins = np.flatnonzero(~step.is_first[1:] & ~step.is_last[:-1]).astype(np.int32)
    if not origins.size:
        return None
    after = origins + 1
    stops = np.append(origins[1:] != after[:-1], True)
    reasons = [Ending.TERMINATED, Ending.TRUNCATED, Ending.UNFINISHED]
    endings = np.select([step.terminated[after], step.truncated[after], stops], reasons).astype(np.int8)
    observed, batches = codecs.observations.space, codecs.observations.leaf_batches(step.observation)
    for index, camera in enumerate(codecs.observations.cameras):
        batches[camera.leaf.path] = Frames.of(StoredCamera(log, stream, rows, codecs, index))
    pool = assemble(observed, batches)

    def as_stored(leaf: Any) -> spaces.Space:
        batch = batches[leaf.path]
        return spaces.Box(0, 255, batch.shape[1:], np.uint8) if isinstance(batch, Frames) else leaf.space

    return Dataset(
        pool=pool,
        origins=origins,
        successors=after,
        actions=codecs.actions.from_vectors(actions[origins]),
        rewards=step.reward[after],
        endings=endings,
        episodes=episodes_of(pool, origins, step.reward[after], endings),
        observation_space=map_leaves(observed, as_stored),
        action_space=codecs.actions.space,
    )
