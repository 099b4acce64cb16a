"""From a config to the networks that it describes, and to the algorithm that trains them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from reverie.core.codecs import ActionLayout, ObservationLayout, Observations
from reverie.core.compilation import default_precision
from reverie.core.layers import Rng
from reverie.envs.source import import_attribute
from reverie.errors import ReverieError
from reverie.online.agent import Agent
from reverie.online.algorithm import Algorithm
from reverie.online.config import OnlineConfig
from reverie.online.dreamer.model import Dreamer
from reverie.online.learner import Learner
from reverie.online.storm.agent import StormAgent
from reverie.online.storm.learner import StormLearner
from reverie.online.world_model import Task, WorldModel

ModelFactory: TypeAlias = Callable[[Task, np.random.Generator], WorldModel[Any]]
"""Makes a user's own world model."""

METHODS = [name for name in vars(WorldModel) if not name.startswith("_")]


def own_model(agent: Any) -> ModelFactory | None:
    """The factory that `agent` is, or names as module:name. None if it names one of Reverie's agents."""
    if isinstance(agent, str) and ":" in agent and not callable(agent := import_attribute(reference := agent)):
        raise ReverieError(f"{reference} is not a class or function. Name one that makes a world model.")
    return agent if callable(agent) else None


def build_agent(
    config: Any,
    observations: ObservationLayout,
    actions: ActionLayout,
    rng: Rng,
    example: Observations | None = None,
    factory: ModelFactory | None = None,
) -> Any:
    """`example` holds real observations, which initial weights may depend on."""
    task = Task(observations, actions, config.learner.discount, config.learner.precision or default_precision())
    if (config.run.agent == "custom") != (factory is not None):
        raise ReverieError(
            f"This run's agent is {config.run.agent}, and that cannot change. Leave out agent."
            if factory
            else "This agent's world model is code, and a run never imports code by itself. "
            "Give it with --agent module:name, or agent= in Python."
        )
    if config.run.agent == "storm":
        return StormAgent.build(task, config.model, config.learner, rng)
    model = (
        factory(task, rng or np.random.default_rng(0)) if factory else Dreamer(task, config.model, rng, example or {})
    )
    if missing := [name for name in METHODS if not hasattr(model, name)]:
        raise ReverieError(f"{type(model).__name__} lacks {', '.join(missing)}. See reverie.modelling.WorldModel.")
    return Agent(model, actions, config.learner, rng)


def build_algorithm(config: OnlineConfig) -> Algorithm[Any]:
    learner: Any = StormLearner if config.run.agent == "storm" else Learner
    return learner(config.learner, config.optimism)
