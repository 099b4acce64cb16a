"""Brax's environments, without its wrappers, which drop the final observation and repeat one first state."""

import warnings
from typing import Any

import jax
import numpy as np
from brax import envs
from gymnasium import spaces

from reverie.core.options import suggestion
from reverie.envs.pure import PureEnv
from reverie.errors import ReverieError


def make(name: str, episode_length: int = 1000, **kwargs: Any) -> PureEnv:
    if name not in envs._envs:
        hint = suggestion(name, envs._envs, f"Choose from {', '.join(envs._envs)}.")
        raise ReverieError(f"Brax has no environment '{name}'. {hint}")
    # The offline paper's author recorded Hopper with this backend, which the swimmer lacks.
    kwargs.setdefault("backend", "generalized" if name == "swimmer" else "positional")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System, piplines and environments are not actively being maintained")
        env = envs.get_environment(name, **kwargs)

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = env.reset(key)
        return state, state.obs

    def step(state: Any, action: Any, _: jax.Array) -> tuple[Any, ...]:
        state = env.step(state, action)
        return state, state.obs, state.reward, state.done > 0

    observations = spaces.Box(-np.inf, np.inf, (env.observation_size,), np.float32)
    return PureEnv(reset, step, episode_length, observations, spaces.Box(-1, 1, (env.action_size,), np.float32))
