"""From a config to the networks that it describes, and to the algorithm that trains them."""

from typing import Any

import numpy as np

from reverie.api.own_models import ModelFactory, checked_model
from reverie.core.codecs import ActionLayout, ObservationLayout, Observations
from reverie.core.compilation import default_precision
from reverie.core.layers import Rng
from reverie.errors import ReverieError
from reverie.online.agent import Agent
from reverie.online.algorithm import Algorithm
from reverie.online.config import OnlineConfig
from reverie.online.dreamer.model import Dreamer
from reverie.online.learner import Learner
from reverie.online.storm.agent import StormAgent
from reverie.online.storm.learner import StormLearner
from reverie.online.world_model import Task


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
    model: Any
    if factory:
        model = checked_model(factory(task, rng or np.random.default_rng(0)), task)
    else:
        model = Dreamer(task, config.model, rng, example or {})
    return Agent(model, actions, config.learner, rng)


def build_algorithm(config: OnlineConfig) -> Algorithm[Any]:
    learner: Any = StormLearner if config.run.agent == "storm" else Learner
    return learner(config.learner, config.optimism)
