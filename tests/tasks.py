"""Small environments whose right answers are known."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Catch(gym.Env):
    """64x64 pixels. Move a paddle under each of 5 falling balls, for 1 point each. Every ball can be reached."""

    CELLS, BALLS = 8, 5
    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle, self.column = self.np_random.integers(self.CELLS, size=2)
        self.row = self.balls = 0
        return self.picture(), {}

    def step(self, action):
        self.paddle = np.clip(self.paddle + action - 1, 0, self.CELLS - 1)
        self.row += 1
        caught = False
        if self.row == self.CELLS - 1:
            caught = self.paddle == self.column
            self.row, self.column, self.balls = 0, self.np_random.integers(self.CELLS), self.balls + 1
        return self.picture(), float(caught), False, self.balls == self.BALLS, {}

    def picture(self):
        cells = np.zeros((self.CELLS, self.CELLS, 3), np.uint8)
        cells[self.row, self.column] = (255, 200, 0)
        cells[-1, self.paddle] = (0, 160, 255)
        return cells.repeat(64 // self.CELLS, 0).repeat(64 // self.CELLS, 1)


class Counter(gym.Env):
    """Shows how many steps the episode has had, and rewards each with that number. It ends after `length`."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminal=False):
        self.length, self.terminal, self.calls = length, terminal, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        self.calls += 1
        over = self.count == self.length
        return np.array([self.count], float), self.count, over and self.terminal, over and not self.terminal, {}


class Numbered(Counter):
    """Shows, and pays, a number that no other step has."""

    numbers = itertools.count(1)

    def reset(self, **kwargs):
        return np.array([next(self.numbers)], float), super().reset(**kwargs)[1]

    def step(self, action):
        return np.array([number := next(self.numbers)], float), number, *super().step(action)[2:]


class Nested(gym.Env):
    """Every kind of space at once. It refuses an action outside its space."""

    observation_space = spaces.Dict(
        arm=spaces.Dict(q=spaces.Box(-1, 1, (7,), np.float64), grip=spaces.Discrete(2, start=-1)),
        cam=spaces.Box(0, 255, (3, 20, 24), np.uint8),
        switches=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([3, 5])]),
    )
    action_space = spaces.Dict(move=spaces.Box(0, 10, (2,), np.float64), tool=spaces.MultiDiscrete([3, 2, 2]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        return self.observation_space.sample(), action["move"][0], self.count == 6, False, {}


class Gate(gym.Env):
    """One of 5 actions is barred in turn, and would pay best. It raises on that one. `via` is where its mask goes."""

    action_space = spaces.Discrete(5)

    def __init__(self, via="info"):
        self.via, self.observation_space = via, spaces.Discrete(5)
        if via == "observation":
            self.observation_space = spaces.Dict(turn=spaces.Discrete(5), action_mask=spaces.Box(0, 1, (5,)))
        if via == "method":
            self.action_masks = lambda: [action != self.turn for action in range(5)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.next_turn()

    def step(self, action):
        assert action != self.turn, "an illegal action"
        self.count += 1
        observation, info = self.next_turn()
        return observation, float(action), False, self.count == 7, info

    def next_turn(self):
        self.turn = int(self.np_random.integers(5))
        mask = (np.arange(5) != self.turn).astype(np.int8)
        if self.via == "observation":
            return {"turn": self.turn, "action_mask": mask.astype(np.float32)}, {}
        return self.turn, {"action_mask": mask} if self.via == "info" else {}


class Fragile(Counter):
    def step(self, action):
        assert self.calls < 5, "worn out"
        return super().step(action)


class Lottery(gym.Env):
    """A walk on a line, each step of which pays 1 with the same small chance."""

    CHANCE, LENGTH = 0.002, 100
    observation_space = spaces.Box(-5, 5, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = np.zeros(1, np.float32), 0
        return self.place, {}

    def step(self, action):
        self.place, self.time = np.clip(self.place + (1 if action else -1), -5, 5), self.time + 1
        return self.place, float(self.np_random.random() < self.CHANCE), False, self.time == self.LENGTH, {}
