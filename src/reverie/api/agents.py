"""From a config to the networks that it describes, and to the algorithm that trains them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from reverie.api.own_models import ModelFactory, checked_model, own_model
from reverie.core.codecs import Codecs
from reverie.core.compilation import default_precision
from reverie.core.layers import Rng
from reverie.core.layouts import Observations
from reverie.core.options import names_code
from reverie.data.dataset import Dataset
from reverie.envs.source import import_attribute
from reverie.errors import ReverieError
from reverie.online import presets
from reverie.online.agent import Agent
from reverie.online.algorithm import Algorithm
from reverie.online.config import OnlineConfig, RunConfig
from reverie.online.dreamer.config import DreamerTrainConfig
from reverie.online.dreamer.model import Dreamer
from reverie.online.learner import Learner
from reverie.online.optimism import Schedule
from reverie.online.storm.agent import StormAgent
from reverie.online.storm.learner import StormLearner
from reverie.online.world_model import Task


class Code(NamedTuple):
    schedule: Schedule | None
    model: ModelFactory | None


def split_code(options: Mapping[str, Any]) -> tuple[dict[str, Any], Code]:
    """Take what is given as code out of the options, which are stored."""
    schedule = options.get("alpha_schedule")
    if names_code(schedule):
        schedule = import_attribute(str(schedule))
    code = Code(schedule if callable(schedule) else None, own_model(options.get("agent")))
    marks = {name: "custom" for name, given in zip(("alpha_schedule", "agent"), code, strict=True) if given}
    return {**options, **marks}, code


def resolved_config(given: Mapping[str, Any], suite: str | None, codecs: Codecs, logs: Dataset | None) -> OnlineConfig:
    """With its precision settled, and by default with room in replay for all of the logs."""
    config = presets.resolve(given, suite, codecs.observations.layout, codecs.actions.layout)
    if logs and "replay_capacity" not in given:
        config = replace(
            config, run=replace(config.run, replay_capacity=config.run.replay_capacity + 2 * logs.num_steps)
        )
    return replace(config, learner=replace(config.learner, precision=config.learner.precision or default_precision()))


def task_of(config: OnlineConfig, codecs: Codecs) -> Task:
    precision = config.learner.precision or default_precision()
    layout = codecs.observations.layout
    if not (isinstance(config, DreamerTrainConfig) and config.model.magnify):
        layout = replace(layout, gains=())
    return Task(layout, codecs.actions.layout, config.learner.discount, precision)


def build_agent(
    config: Any, task: Task, rng: Rng, example: Observations | None = None, factory: ModelFactory | None = None
) -> Any:
    """`example` holds real observations, which initial weights may depend on."""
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
    return Agent(model, task, config.learner, rng)


def build_algorithm(config: OnlineConfig) -> Algorithm[Any]:
    learner: Any = StormLearner if config.run.agent == "storm" else Learner
    return learner(config.learner, config.optimism)


def drafted(options: Mapping[str, Any], suite: str | None) -> tuple[dict[str, Any], Code, Any]:
    """The checked options, what was code, and the config as far as it follows without knowing the spaces."""
    options, code = split_code(options)
    given = presets.checked_for(options.get("agent", RunConfig.agent), options)
    presets.require_applicable(given, suite)
    return given, code, presets.resolve(given, suite)
