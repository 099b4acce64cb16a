"""gymnax's environments."""

from dataclasses import fields
from typing import Any

import gymnax
import jax
import numpy as np
from gymnasium import spaces

from reverie.core.options import suggestion
from reverie.envs.pure import PureEnv
from reverie.errors import ReverieError


def gymnasium_space(space: Any) -> spaces.Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    low, high = (np.broadcast_to(np.asarray(bound, np.float32), space.shape) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def make(name: str, **kwargs: Any) -> PureEnv:
    """Keywords that name one of the environment's parameters set it. The others reach its constructor."""
    if name not in gymnax.registered_envs:
        hint = suggestion(name, gymnax.registered_envs, f"Choose from {', '.join(gymnax.registered_envs)}.")
        raise ReverieError(f"gymnax has no environment '{name}'. {hint}")
    env, params = gymnax.make(name)
    if changes := {field.name: kwargs.pop(field.name) for field in fields(params) if field.name in kwargs}:
        params = params.replace(**changes)
    if kwargs:
        env, params = gymnax.make(name, **kwargs)
        params = params.replace(**changes)

    def reset(key: jax.Array) -> tuple[Any, Any]:
        observation, state = env.reset_env(key, params)
        return state, observation

    def step(state: Any, action: Any, key: jax.Array) -> tuple[Any, ...]:
        observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return state, observation, reward, terminated

    shape = jax.eval_shape(reset, jax.random.key(0))[1].shape  # several declare another shape than they return
    observations = spaces.Box(-np.inf, np.inf, shape, np.float32)
    return PureEnv(
        reset, step, int(params.max_steps_in_episode), observations, gymnasium_space(env.action_space(params))
    )
