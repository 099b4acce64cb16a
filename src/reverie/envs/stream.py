"""Several environments as one batched stream of steps, which can be taken up again where it stopped."""

import json
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from reverie.core.codecs import Codecs
from reverie.core.layouts import Observations
from reverie.envs.batch import Envs
from reverie.envs.copies import Arrival, Arrivals, Start
from reverie.errors import ReverieError

LONGEST_TRAIL = 108_000
"""A longer episode is not played again after a restart."""


class Step(NamedTuple):
    """What each environment shows on arriving in a state.

    An episode of n actions is n + 1 steps: the first has `is_first` and no reward, and the last has the true final
    observation with `terminated` (a real ending) or `truncated` (a time limit).
    """

    observation: Observations
    reward: Any
    is_first: Any
    terminated: Any
    truncated: Any
    lost_life: Any = None
    """The agent is to treat this as an ending, although the episode goes on."""

    @property
    def is_terminal(self) -> Any:
        return self.terminated if self.lost_life is None else self.terminated | self.lost_life

    @property
    def is_last(self) -> Any:
        return self.terminated | self.truncated


class Episode(NamedTuple):
    total_reward: float
    length: int


class Tick(NamedTuple):
    step: Step
    moved: np.ndarray
    """The environments whose rows of `step` are new."""
    ended: list[Episode]

    @property
    def decisions(self) -> int:
        return int(np.count_nonzero(self.moved & ~self.step.is_first))


@dataclass
class Trail:
    """An episode so far, as much as is needed to play it again and to know that it went the same way."""

    seed: int
    """The latest that its environment was given."""
    start: Start
    actions: list[bytes] = field(default_factory=list)
    fingerprints: list[int] = field(default_factory=list)
    total_reward: float = 0.0
    length: int = 0
    is_over: bool = False


def fingerprint(step: Step, lane: int) -> int:
    total = 0
    for array in (*step.observation.values(), step.reward, step.terminated, step.truncated):
        total = zlib.crc32(array[lane].tobytes(), total)
    return total


class EnvStream:
    """Moves each environment once in a round. One that has ended is reset, and its action is ignored.

    Making it resets them all, since only that shows whether they have action masks.
    """

    def __init__(self, envs: Envs, image_size: int, seed: int) -> None:
        self.envs, self._seed = envs, seed
        self.rounds = 0
        """How many ticks have begun a round, or followed a reset that came with its episode's last step."""
        self._waiting: list[int] = []
        self._failures = self._steps = 0
        self._queues: list[deque[Arrival]] = [deque() for _ in range(len(envs))]
        self._trails = [Trail(0, Start()) for _ in range(len(envs))]
        with self._blaming():
            self._restart(range(len(envs)))
            self.codecs = Codecs.of(envs.observation_space, envs.action_space, image_size)
            self._latest = [queue[0] for queue in self._queues]
            self.example = self._batched(self._latest)
            """The first step, which the first tick gives again."""

    def __len__(self) -> int:
        return len(self.envs)

    @property
    def in_mid_round(self) -> bool:
        return bool(self._waiting) or any(self._queues)

    @property
    def in_mid_episode(self) -> bool:
        return not all(trail.is_over for trail in self._trails)

    def tick(self, actions: np.ndarray, limit: int) -> Tick:
        """Play at most `limit` of the encoded `actions`. The next tick goes on with any that were left."""
        waiting = self._waiting
        with self._blaming():
            if not any(self._queues):
                lanes = self._within(waiting or list(range(len(self))), limit)
                self._queue(self.envs.step(self.codecs.actions.decode(actions), lanes))
                waiting = [lane for lane in waiting or range(len(self)) if not self._queues[lane]]
            lanes = self._within([lane for lane, queue in enumerate(self._queues) if queue], limit)
            latest = [self._queues[lane][0] if lane in lanes else old for lane, old in enumerate(self._latest)]
            step = self._batched(latest)
        self.rounds += not self._waiting
        self._latest, self._waiting, self._failures = latest, waiting, 0
        ended = [self._followed(lane, self._queues[lane].popleft(), actions[lane], step) for lane in lanes]
        return Tick(step, np.isin(range(len(self)), lanes), list(filter(None, ended)))

    def random_actions(self) -> np.ndarray:
        observations = self._batched(self._latest).observation
        return self.codecs.random_actions(observations, np.random.default_rng([self._seed, self.rounds]))

    def start_over(self) -> None:
        """Abandon every episode."""
        self._restart(range(len(self)))

    def snapshot(self) -> dict[str, np.ndarray]:
        arrays, trails = dict[str, np.ndarray](), []
        for lane, trail in enumerate(self._trails):
            actions = np.frombuffer(b"".join(trail.actions), np.float32).reshape(-1, self.codecs.actions.layout.width)
            arrays |= {f"{lane}/actions": actions, f"{lane}/fingerprints": np.array(trail.fingerprints, np.uint32)}
            trails.append([trail.seed, trail.start])
        state = [self.rounds, self._steps, self._failures, self._waiting, trails]
        return arrays | {"state": np.frombuffer(json.dumps(state).encode(), np.uint8)}

    def restore(self, arrays: Mapping[str, np.ndarray], replaying: bool) -> int:
        """Play each episode in progress again, if `replaying`. Returns how many had to be abandoned instead."""
        self.rounds, steps, failures, waiting, trails = json.loads(arrays["state"].tobytes())
        if not self.rounds:
            return 0
        # An episode that has crashed twice at one step would do so for ever.
        replaying &= self.envs.copies.independent and failures < 2
        lost = []
        for lane, (seed, start) in enumerate(trails):
            self._queues[lane].clear()
            trail = arrays[f"{lane}/actions"], arrays[f"{lane}/fingerprints"].tolist()
            with suppress(Exception):  # if the fault lasts, the new episode will show it
                if replaying and self._retraced(lane, seed, Start(*start), *trail):
                    continue
            lost.append(lane)
        self._steps, self._failures, self._waiting = steps, 0 if lost else failures, [] if lost else waiting
        if lost:
            self._restart(lost)
        return len(lost)

    def _retraced(self, lane: int, seed: int, start: Start, actions: np.ndarray, fingerprints: list[int]) -> bool:
        """Stops at the first step that differs, so an environment that never repeats itself gets no action at all."""
        if start == Start() or not 0 < len(fingerprints) <= LONGEST_TRAIL:
            return False
        self._trails[lane].seed, width = seed, self.codecs.actions.layout.width
        if start.seed is None:  # the seed may have chosen more than the random numbers, such as a maze
            self.envs.reset({lane: Start(seed)})
        for index, expected in enumerate(fingerprints):
            action = actions[index - 1] if index else np.zeros(width, np.float32)
            members = self.codecs.actions.decode(action[None]) * len(self)
            (arrival,) = (self.envs.step(members, [lane]) if index else self.envs.reset({lane: start}))[lane]
            if fingerprint(step := self._batched([arrival]), 0) != expected:
                return False
            self._latest[lane] = arrival
            self._followed(lane, arrival, action, step, row=0)
        return True

    def _restart(self, lanes: Any) -> None:
        # Some environments need a signed 32-bit seed.
        seeds = (np.random.SeedSequence([self._seed, self.rounds]).generate_state(len(self)) >> 1).tolist()
        for lane in lanes:
            self._queues[lane].clear()
            self._trails[lane] = Trail(seeds[lane], Start())
        self._queue(self.envs.reset({lane: Start(seeds[lane]) for lane in lanes}))

    def _queue(self, arrivals: Arrivals) -> None:
        for lane, found in arrivals.items():
            self._queues[lane].extend(found)

    def _within(self, lanes: list[int], limit: int) -> list[int]:
        """The first of `lanes` that take at most `limit` decisions between them. A reset takes none."""
        if limit >= len(lanes):
            return lanes
        costs = [
            self._queues[lane][0].start is None if self._queues[lane] else not self._trails[lane].is_over
            for lane in lanes
        ]
        return lanes[: np.searchsorted(np.cumsum(costs), limit) + 1]

    def _followed(
        self, lane: int, arrival: Arrival, action: np.ndarray, step: Step, row: int | None = None
    ) -> Episode | None:
        """Add `arrival` to its trail. Returns the episode, if that ends it."""
        if arrival.start is not None:
            self._trails[lane] = Trail(self._trails[lane].seed, arrival.start)
        trail = self._trails[lane]
        if len(trail.fingerprints) <= LONGEST_TRAIL:
            trail.fingerprints.append(fingerprint(step, lane if row is None else row))
            trail.actions.extend([] if arrival.start else [action.astype(np.float32).tobytes()])
        trail.total_reward, trail.is_over = trail.total_reward + arrival.reward, arrival.is_last
        trail.length += arrival.start is None
        self._steps += arrival.start is None
        return Episode(trail.total_reward, trail.length) if arrival.is_last else None

    def _batched(self, arrivals: list[Arrival]) -> Step:
        observations, _, starts, rewards, terminated, truncated, lost = zip(*arrivals, strict=True)
        flags = map(np.array, ([start is not None for start in starts], terminated, truncated, lost))
        step = Step(self.codecs.observations.encode(observations), np.array(rewards, np.float32), *flags)
        if (allowed := self.codecs.observations.layout.allowed(step.observation)) is not None:
            firsts = np.cumsum((0, *self.codecs.actions.layout.classes[:-1]))
            if not (np.logical_or.reduceat(allowed, firsts) | step.is_last).all():
                raise ReverieError("The action_mask allows no action, and the episode has not ended. Allow one.")
        return step

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures += 1
            if not isinstance(error, ReverieError):
                error.add_note(f"The environment raised this after step {self._steps:,} of the run.")
                raise
            raise ReverieError(f"At step {self._steps + 1:,}: {error}" if self.rounds else str(error)) from error
