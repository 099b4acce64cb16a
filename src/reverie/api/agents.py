"""From a config to the networks it describes."""

from reverie.core.codecs import ActionLayout, ObservationLayout, Observations
from reverie.core.compilation import default_precision
from reverie.core.layers import Rng
from reverie.online.agent import Agent
from reverie.online.config import TrainConfig
from reverie.online.dreamer.model import Dreamer
from reverie.online.world_model import Task


def build_agent(
    config: TrainConfig,
    observations: ObservationLayout,
    actions: ActionLayout,
    rng: Rng,
    example: Observations | None = None,
) -> Agent:
    """`example` holds real observations, which initial weights may depend on."""
    task = Task(observations, actions, config.learner.discount, config.learner.precision or default_precision())
    return Agent(Dreamer(task, config.model, rng, example or {}), actions, config.learner, rng)
