"""Stepping several copies of an environment: in turn, in other processes, or as one Gymnasium vector environment."""

import math
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from reverie.core.spaces import MASK, batched
from reverie.errors import ReverieError
from reverie.processes import Remote

LOST_LIFE = "reverie/lost_life"
"""The key of a step's info that sets `Arrival.lost_life`."""


class Start(NamedTuple):
    """How an episode begins: from a seed, from a state of the environment's `np_random`, or from where that is."""

    seed: int | None = None
    generator: dict[str, Any] | None = None


class Arrival(NamedTuple):
    """What one copy shows after a reset or a step."""

    observation: Any
    mask: Any = None
    start: Start | None = None
    """Given on an episode's first arrival alone. It would begin the same episode again."""
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    lost_life: bool = False

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


Arrivals = dict[int, list[Arrival]]
"""By copy. One that resets as soon as it ends has two: the episode's last and the next one's first."""


class Copies(Protocol):
    observation_space: Any
    action_space: Any
    independent: bool
    """If not, every call moves all copies, whichever were asked for."""

    def __len__(self) -> int: ...

    def reset(self, starts: Mapping[int, Start]) -> Arrivals: ...

    def step(self, actions: Sequence[Any], lanes: Sequence[int]) -> Arrivals:
        """Give the copies in `lanes` their actions. One whose episode has ended is reset instead."""

    def render(self) -> Any:
        """A picture of the first copy."""


def five_values(result: Any) -> Any:
    if not (isinstance(result, Sequence) and len(result) == 5):
        raise ReverieError(
            "The environment's step did not return Gymnasium's five values. "
            "Return observation, reward, terminated, truncated, info."
        )
    return result


def two_values(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise ReverieError("The environment's reset did not return Gymnasium's pair. Return (observation, info).")
    return result


def one_number(name: str, value: Any) -> float:
    try:
        number = float(np.asarray(value).item())
    except TypeError, ValueError:
        number = math.nan
    if not abs(number) <= 3.4e38:
        raise ReverieError(f"The environment returned the {name} {value!r}. It must be one finite number.")
    return number


def arrival_of(observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Arrival:
    info, ended = info or {}, bool(one_number("terminated flag", terminated))
    cut = bool(one_number("truncated flag", truncated)) and not ended
    return Arrival(
        observation, info.get(MASK), None, one_number("reward", reward), ended, cut, bool(info.get(LOST_LIFE))
    )


class InTurn:
    independent = True

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs, self._ended = envs, [True] * len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space

    def __len__(self) -> int:
        return len(self.envs)

    def reset(self, starts: Mapping[int, Start]) -> Arrivals:
        return {lane: [self._reset(lane, start)] for lane, start in starts.items()}

    def step(self, actions: Sequence[Any], lanes: Sequence[int]) -> Arrivals:
        return {
            lane: [self._reset(lane, Start()) if self._ended[lane] else self._step(lane, actions)] for lane in lanes
        }

    def render(self) -> Any:
        return self.envs[0].render()

    def _reset(self, lane: int, start: Start) -> Arrival:
        env = self.envs[lane]
        if start.seed is None and isinstance(bits := getattr(env.np_random, "bit_generator", None), np.random.PCG64):
            bits.state = start.generator or bits.state  # type: ignore[assignment]
            start = Start(None, dict(bits.state))
        observation, info = two_values(env.reset(seed=start.seed))
        self._ended[lane] = False
        return Arrival(observation, (info or {}).get(MASK), start)

    def _step(self, lane: int, actions: Sequence[Any]) -> Arrival:
        arrival = arrival_of(*five_values(self.envs[lane].step(actions[lane])))
        self._ended[lane] = arrival.is_last
        return arrival


class Worker(InTurn):
    """Some copies, in a process that leaves signals to its parent."""

    def __init__(self, opener: Callable[[int], AbstractContextManager[list[gym.Env]]], count: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._stack = ExitStack()
        super().__init__(self._stack.enter_context(opener(count)))

    def spaces(self) -> tuple[Any, Any]:
        if isinstance(self.envs[0], gym.vector.VectorEnv):
            raise ReverieError("A vector environment steps its own copies. Leave out workers.")
        return self.observation_space, self.action_space

    def close(self) -> None:
        self._stack.close()


class InProcesses:
    """Copy i is in process i mod `workers`. They give the same results as `InTurn`."""

    independent = True

    def __init__(self, opener: Callable[[int], Any], count: int, workers: int, stack: ExitStack) -> None:
        self._count, self._remotes = count, []
        for index in range(workers):
            share = len(range(index, count, workers))
            self._remotes.append(Remote(partial(Worker, opener, share), {"JAX_PLATFORMS": "cpu"}))
            stack.callback(self._remotes[-1].close)
        for remote in self._remotes:
            remote.receive()
            stack.callback(remote.send, "close")
        self.observation_space, self.action_space = self._ask_first("spaces")

    def __len__(self) -> int:
        return self._count

    def reset(self, starts: Mapping[int, Start]) -> Arrivals:
        workers = len(self._remotes)
        for index, remote in enumerate(self._remotes):
            remote.send("reset", {lane // workers: start for lane, start in starts.items() if lane % workers == index})
        return self._gathered()

    def step(self, actions: Sequence[Any], lanes: Sequence[int]) -> Arrivals:
        workers = len(self._remotes)
        for index, remote in enumerate(self._remotes):
            remote.send("step", actions[index::workers], [lane // workers for lane in lanes if lane % workers == index])
        return self._gathered()

    def render(self) -> Any:
        return self._ask_first("render")

    def _ask_first(self, method: str) -> Any:
        self._remotes[0].send(method)
        return self._remotes[0].receive()

    def _gathered(self) -> Arrivals:
        workers, replies = len(self._remotes), enumerate(remote.receive() for remote in self._remotes)
        return dict(
            sorted((lane * workers + index, found) for index, reply in replies for lane, found in reply.items())
        )


def on_host(batch: Any) -> Any:
    """A copy in NumPy, of arrays from any library."""
    if isinstance(batch, Mapping):
        return {key: on_host(part) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(on_host, batch))
    return np.asarray(batch.detach().cpu() if hasattr(batch, "detach") else batch).copy()


def without_flags(info: Any) -> Any:
    """Beside each key of a vector environment's info stands `_key`, which says whose it is."""
    return (
        {key: without_flags(x) for key, x in info.items() if key.removeprefix("_") == key}
        if isinstance(info, Mapping)
        else info
    )


def row_of(batch: Any, lane: int, count: int) -> Any:
    if isinstance(batch, dict):
        return {key: row_of(part, lane, count) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(part, lane, count) for part in batch)
    if np.shape(batch)[:1] != (count,):
        raise ReverieError(
            f"The vector environment returned the shape {np.shape(batch)}. Give a row for each of {count}."
        )
    return batch[lane]


class Vectorised:
    """A Gymnasium vector environment, in any of its auto-reset modes."""

    independent = False

    def __init__(self, env: gym.vector.VectorEnv, action_masks: bool) -> None:
        self._env, self._ended = env, np.zeros(env.num_envs, bool)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        # The metadata is shared with the environment's class, so another vector environment may have changed it.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._call: Any = getattr(env.unwrapped, "call", None)
        self._asks_for_masks = action_masks and self._call and all(self._call("has_wrapper_attr", "action_masks"))

    def __len__(self) -> int:
        return self._env.num_envs

    def reset(self, starts: Mapping[int, Start]) -> Arrivals:
        self._ended[:] = False
        firsts = self._firsts(*two_values(self._env.reset(seed=starts[0].seed)))
        return {lane: [first] for lane, first in enumerate(firsts)}

    def step(self, actions: Sequence[Any], lanes: Sequence[int]) -> Arrivals:
        batch = batched(self.action_space, actions)
        observations, *outcomes, info = five_values(self._env.step(batch))
        firsts, arrivals = self._firsts(observations, info), {}
        for lane, (first, *outcome) in enumerate(zip(firsts, *map(self._rows, outcomes), strict=True)):
            arrival = arrival_of(first.observation, *outcome, {MASK: first.mask})  # type: ignore[call-arg]
            arrivals[lane] = [first if self._ended[lane] else arrival]
        ended = np.array([found[0].is_last for found in arrivals.values()])
        if self._mode == AutoresetMode.NEXT_STEP:
            if "final_obs" in info:
                raise ReverieError("This vector environment resets in the same step. Say so in its autoreset_mode.")
            self._ended = ended
        elif ended.any():
            if self._mode == AutoresetMode.DISABLED:
                firsts = self._firsts(*two_values(self._env.reset(options={"reset_mask": ended})))
            for lane in np.flatnonzero(ended).tolist():
                arrivals[lane] = [self._final(arrivals[lane][0], info, lane), firsts[lane]]
        return arrivals

    def render(self) -> Any:
        frames = self._env.render()
        return None if frames is None else frames[0]

    def _final(self, arrival: Arrival, info: Mapping[str, Any], lane: int) -> Arrival:
        if self._mode == AutoresetMode.DISABLED:
            return arrival
        if "final_obs" not in info:
            raise ReverieError(
                "This vector environment ended an episode with no final observation. Give it as info['final_obs']."
            )
        masks = info.get("final_info", {}).get(MASK)
        mask = None if masks is None else self._rows(without_flags(masks))[lane]
        return arrival._replace(observation=self._rows(info["final_obs"])[lane], mask=mask)

    def _firsts(self, observations: Any, info: Mapping[str, Any] | None) -> list[Arrival]:
        masks = self._rows(without_flags(info[MASK])) if info and MASK in info else [None] * len(self)
        masks = self._call("action_masks") if self._asks_for_masks else masks
        return [Arrival(*row, Start()) for row in zip(self._rows(observations), masks, strict=True)]

    def _rows(self, batch: Any) -> list[Any]:
        batch = on_host(batch)
        return [row_of(batch, lane, len(self)) for lane in range(len(self))]
