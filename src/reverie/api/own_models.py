"""A user's own world model: finding it, and checking it before anything is trained."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from reverie.core.options import signature
from reverie.envs.source import import_attribute
from reverie.errors import ReverieError
from reverie.online.world_model import Task, WorldModel

type ModelFactory = Callable[[Task, np.random.Generator], WorldModel[Any]]

METHODS = [name for name in vars(WorldModel) if not name.startswith("_")]
PROBE_BATCH = 7


def own_model(agent: Any) -> ModelFactory | None:
    """The factory that `agent` is, or names as module:name. None if it names one of Reverie's agents."""
    if agent is None or (isinstance(agent, str) and ":" not in agent):
        return None
    factory: Any = import_attribute(agent) if isinstance(agent, str) else agent
    try:
        signature(factory).bind("task", "rng")
    except TypeError:
        name = agent if isinstance(agent, str) else getattr(agent, "__name__", f"this {type(agent).__name__}")
        raise ReverieError(f"The agent cannot be {name}. Give a class or function that takes (task, rng).") from None
    return factory


def checked_model(model: Any, task: Task) -> WorldModel[Any]:
    name = type(model).__name__
    if missing := [method for method in METHODS if not hasattr(model, method)]:
        raise ReverieError(f"{name} lacks {', '.join(missing)}. See reverie.modelling.WorldModel.")
    for path, leaf in jax.tree.leaves_with_path(model):
        if not eqx.is_inexact_array(leaf):
            raise ReverieError(
                f"{name}{jax.tree_util.keystr(path)} is not an array of floats, so it cannot be trained. Make the "
                "model an eqx.Module, declare the rest with eqx.field(static=True), and use reverie.modelling's layers."
            )

    def one_step(model: Any) -> dict[str, Any]:
        state, action = model.initial_state(PROBE_BATCH), jnp.zeros((task.actions.width, PROBE_BATCH))
        following = model.imagine(state, action, jax.random.key(0))
        return {"outcome": model.outcome(following), "transition": model.transition(state, action, following, "head")}

    for method, results in jax.eval_shape(one_step, model).items():
        if (shapes := [result.shape for result in jax.tree.leaves(results)]) != [(PROBE_BATCH,)] * 2:
            raise ReverieError(
                f"For a batch of {PROBE_BATCH}, {name}.{method} returns the shapes {shapes}. "
                f"Return two arrays of shape ({PROBE_BATCH},)."
            )
    return model
