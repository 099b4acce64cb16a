"""The DeepMind Control Suite, from state or from pixels, with or without a display."""

import os
import subprocess
import sys
from typing import Any

import gymnasium as gym
import numpy as np

from reverie.core.options import suggestion
from reverie.envs.config import EnvConfig
from reverie.errors import ReverieError

NO_RENDERER = "disable"
RENDER_TEST = "from dm_control.mujoco import Physics; Physics.from_xml_string('<mujoco/>').render(16, 16)"


def choose_renderer() -> None:
    """Set MUJOCO_GL on Linux, unless the user has. It is read once, when dm_control is imported."""
    if sys.platform != "linux" or "MUJOCO_GL" in os.environ or "dm_control._render" in sys.modules:
        return

    def works(backend: str) -> bool:
        # A backend that does not work can abort the interpreter, so it is tried in another one.
        variables = {**os.environ, "MUJOCO_GL": backend}
        return subprocess.run([sys.executable, "-c", RENDER_TEST], env=variables, capture_output=True).returncode == 0

    os.environ["MUJOCO_GL"] = next(filter(works, ("egl", "osmesa", "glfw")), NO_RENDERER)


class DeepMindControl(gym.Env):
    """`name` is a domain and a task, such as cartpole_swingup. Further keywords go to `dm_control.suite.load`."""

    def __init__(self, name: str, config: EnvConfig, *, camera: int | None = None, **load_kwargs: Any) -> None:
        choose_renderer()
        from dm_control import suite

        tasks = {f"{domain}_{task}": (domain, task) for domain, task in suite.ALL_TASKS}
        tasks["cup_catch"] = tasks["ball_in_cup_catch"]
        if name not in tasks:
            hint = suggestion(f"dmc/{name}", (f"dmc/{task}" for task in tasks), "Try dmc/cartpole_swingup.")
            raise ReverieError(f"There is no DeepMind Control task '{name}'. {hint}")
        if config.pixels and os.environ.get("MUJOCO_GL") == NO_RENDERER:
            raise ReverieError(
                "Pixels need OpenGL, and no backend is enabled. Install OSMesa (on Debian or Ubuntu: apt-get install "
                "libosmesa6) or EGL, and leave MUJOCO_GL unset."
            )
        domain, task = tasks[name]
        self._env = suite.load(domain, task, **load_kwargs)
        self._config = config
        self._camera = camera if camera is not None else 2 if domain == "quadruped" else 0
        actions = self._env.action_spec()
        low, high = (np.broadcast_to(bound, actions.shape) for bound in (actions.minimum, actions.maximum))
        self.action_space = gym.spaces.Box(low, high, dtype=np.float64)
        if config.pixels:
            self.observation_space = gym.spaces.Box(0, 255, (config.image_size, config.image_size, 3), np.uint8)
        else:
            self._shapes = {key: spec.shape or (1,) for key, spec in self._env.observation_spec().items()}
            boxes = {key: gym.spaces.Box(-np.inf, np.inf, shape) for key, shape in self._shapes.items() if all(shape)}
            self.observation_space = gym.spaces.Dict(boxes)  # type: ignore[arg-type]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(2**32))
        return self._observation(self._env.reset()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        # The repeat is done here so that the frames in between are not rendered.
        reward = 0.0
        for _ in range(self._config.frames_per_step):
            result = self._env.step(action)
            reward += result.reward
            if result.last():
                break
        terminated = bool(result.last() and result.discount == 0)
        return self._observation(result), float(reward), terminated, result.last() and not terminated, {}

    def render(self) -> Any:
        return None if os.environ.get("MUJOCO_GL") == NO_RENDERER else self._env.physics.render(240, 320, self._camera)

    def close(self) -> None:
        self._env.physics.free()

    def _observation(self, result: Any) -> Any:
        if self._config.pixels:
            size = self._config.image_size
            return np.ascontiguousarray(self._env.physics.render(size, size, camera_id=self._camera))
        entries = result.observation.items()
        return {
            key: np.asarray(value, np.float32).reshape(self._shapes[key]) for key, value in entries if np.size(value)
        }
