"""Tasks whose reward a random policy seldom or never finds. Name one as `studies.sparse:RiverSwim`, in a clone."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Result = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Episodic(gym.Env):
    """A task that starts in one `place`, and whose episodes last at most `limit` steps."""

    start: Any
    limit: int

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.time = self.start, 0
        return self.observation(), {}

    def step(self, action: int) -> Result:
        reward, ended = self.move(int(action))
        self.time += 1
        return self.observation(), reward, ended, self.time == self.limit and not ended, {}

    def move(self, action: int) -> tuple[float, bool]:
        raise NotImplementedError

    def observation(self) -> np.ndarray:
        raise NotImplementedError


class RiverSwim(Episodic):
    """After Strehl and Littman (2008). Drifting at the first state pays 0.05, and swimming at the last pays 1.

    The first state also shows `noise` standard normal numbers, which are zero elsewhere. `scale` multiplies rewards.
    """

    action_space, start = spaces.Discrete(2), 0

    def __init__(self, states: int = 10, noise: int = 0, scale: float = 1.0) -> None:
        self.states, self.noise, self.scale, self.limit = states, noise, scale, 4 * states
        self.observation_space = spaces.Box(-np.inf, np.inf, (states + noise,), np.float32)

    def move(self, action: int) -> tuple[float, bool]:
        reward = float(self.place == self.states - 1) if action else 0.05 * (self.place == 0)
        change = self.np_random.choice([1, 0, -1], p=[0.6, 0.35, 0.05]) if action else -1
        self.place = min(max(self.place + change, 0), self.states - 1)
        return self.scale * reward, False

    def observation(self) -> np.ndarray:
        noise = self.np_random.standard_normal(self.noise) * (self.place == 0)
        return np.concatenate([np.arange(self.states) == self.place, noise], dtype=np.float32)


class DeepSea(Episodic):
    """After Osband et al. (2020). Each step sinks a row. Going right costs a little, and only doing so throughout pays.

    `layout` draws, for each cell, the action that goes right. `scale` multiplies rewards.
    """

    action_space, start = spaces.Discrete(2), 0

    def __init__(self, size: int = 10, layout: int = 0, scale: float = 1.0) -> None:
        self.limit, self.scale = size, scale
        self.right = np.random.default_rng(layout).integers(2, size=(size, size))
        self.observation_space = spaces.Box(0, 1, (size, size), np.float32)

    def move(self, action: int) -> tuple[float, bool]:
        goes_right, last = action == self.right[self.time, self.place], self.limit - 1
        reward = goes_right * ((self.place == last) - 0.01 / self.limit)
        self.place = min(max(self.place + (1 if goes_right else -1), 0), last)
        return float(self.scale * reward), self.time == last

    def observation(self) -> np.ndarray:
        grid = np.zeros((self.limit + 1, self.limit), np.float32)
        grid[self.time, self.place] = 1
        return grid[:-1]


class Maze(Episodic):
    """32×32 pixels. The goal is 28 steps from the start. It pays 1 and ends the episode."""

    CELLS = np.array(
        [
            list(row)
            for row in (
                "........",
                ".######.",
                ".#......",
                ".#.#####",
                ".#......",
                ".######.",
                ".#G.....",
                ".#######",
            )
        ]
    )
    MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
    observation_space, action_space = spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(4)
    start, limit = (0, 0), 80

    def move(self, action: int) -> tuple[float, bool]:
        target = tuple(np.clip(np.add(self.place, self.MOVES[action]), 0, len(self.CELLS) - 1))
        if self.CELLS[target] != "#":
            self.place = target
        arrived = bool(self.CELLS[self.place] == "G")
        return float(arrived), arrived

    def observation(self) -> np.ndarray:
        cells = np.zeros((*self.CELLS.shape, 3), np.uint8)
        cells[self.CELLS == "#"], cells[self.CELLS == "G"], cells[self.place] = 90, (0, 200, 0), (255, 200, 0)
        return cells.repeat(4, 0).repeat(4, 1)


def door_key() -> gym.Env:
    """MiniGrid's 7×7 view, without the mission's text. It needs the package minigrid."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-6x6-v0"))
