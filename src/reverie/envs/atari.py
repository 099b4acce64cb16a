"""Atari games under DreamerV3's or STORM's protocol, driven frame by frame."""

from functools import cache
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py import roms

from reverie.core.images import resized
from reverie.core.options import suggestion
from reverie.envs.config import EnvConfig
from reverie.envs.copies import LOST_LIFE
from reverie.errors import ReverieError

FRAME_LIMIT = 108_000
LUMINANCE = np.array([0.299, 0.587, 0.114])


@cache
def coverage(pixels: int, size: int) -> np.ndarray:
    """[size, pixels]: the share of each new pixel that each old one covers, as in OpenCV's area interpolation."""
    edges = np.linspace(0, pixels, size + 1)[:, None]
    return (np.diff(np.clip(edges - np.arange(pixels), 0, 1), axis=0) * size / pixels).astype(np.float32)


def area_resized(image: np.ndarray, size: int) -> np.ndarray:
    height, width, channels = image.shape
    rows = (coverage(height, size) @ image.reshape(height, -1)).reshape(size, width, channels)
    return np.rint(coverage(width, size) @ rows).astype(np.uint8)


class Atari(gym.Env):
    """Rewards are not clipped, FIRE is not pressed and frames are not stacked."""

    def __init__(self, game: str, config: EnvConfig, *, mode: int | None = None, difficulty: int | None = None) -> None:
        if game not in (games := roms.get_all_rom_ids()):
            hint = suggestion(f"atari/{game.lower()}", (f"atari/{name}" for name in games), "Try atari/pong.")
            raise ReverieError(f"There is no Atari game '{game}'. {hint}")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self._game, self._config, self._mode, self._difficulty = game, config, mode, difficulty
        self._load()
        self._actions = self.ale.getLegalActionSet() if config.all_actions else self.ale.getMinimalActionSet()
        self._screens = np.zeros((2, *self.ale.getScreenDims(), 3), np.uint8)
        self._frames = 0
        shape = (config.image_size, config.image_size, 1 if config.grayscale else 3)
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(len(self._actions))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self._load()
        self.ale.reset_game()
        self._held = ale_py.Action.NOOP
        for _ in range(self.np_random.integers(self._config.noops + 1)):
            self.ale.act(ale_py.Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        self._frames = 0
        self._screens[:] = self.ale.getScreenRGB()
        return self._observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, repeat, lives = 0.0, self._config.frames_per_step, self.ale.lives()
        for remaining in reversed(range(repeat)):
            # ALE can do this too, but with random numbers that a resumed run could not put back.
            if self.np_random.random() >= self._config.sticky_actions:
                self._held = self._actions[action]
            reward += self.ale.act(self._held)
            self._frames += 1
            terminated, truncated = self.ale.game_over(), self._frames >= FRAME_LIMIT
            if remaining < 2 or terminated or truncated:
                self._screens = self._screens[::-1]
                self.ale.getScreenRGB(self._screens[0])
            if terminated or truncated:
                break
        return (
            self._observation(),
            reward,
            terminated,
            truncated,
            {LOST_LIFE: self._config.terminal_lives and self.ale.lives() < lives},
        )

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def _load(self) -> None:
        # ALE reads these two settings only while it loads a game.
        self.ale.setInt("random_seed", int(self.np_random.integers(2**31)))
        self.ale.setFloat("repeat_action_probability", 0)
        self.ale.loadROM(str(roms.get_rom_path(self._game)))
        if self._mode is not None:
            self.ale.setMode(self._mode)
        if self._difficulty is not None:
            self.ale.setDifficulty(self._difficulty)

    def _observation(self) -> np.ndarray:
        screen, size = np.maximum(*self._screens), self._config.image_size
        image = area_resized(screen, size) if self._config.resize == "area" else resized(screen, size, size)
        return (image @ LUMINANCE).astype(np.uint8)[..., None] if self._config.grayscale else image
