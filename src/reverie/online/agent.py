"""The actor, the critic, and the agent that joins them to a world model."""

from typing import Any

import equinox as eqx
import jax

from reverie.core.distributions import Joint, action_distribution, bounded_normal
from reverie.core.layers import MLP, Activations, Head, Linear, Rng
from reverie.core.layouts import ActionLayout
from reverie.online.config import LearnerConfig
from reverie.online.controller import LatentController
from reverie.online.masks import Allowed, MaskPredictor, mask_predictor
from reverie.online.world_model import Task, WorldModel


class Actor(eqx.Module):
    trunk: MLP
    normal: tuple[Linear, Linear] | None
    """The mean and the standard deviation of the continuous part."""
    logits: Linear | None
    masks: MaskPredictor | None
    layout: ActionLayout = eqx.field(static=True)

    def __init__(self, features: int, task: Task, config: LearnerConfig, rng: Rng) -> None:
        def output(size: int) -> Linear:
            return Linear(config.actor_critic_width, size, rng, scale=0.01)

        self.layout = actions = task.actions
        self.trunk = MLP(features, config.actor_critic_width, config.actor_critic_depth, rng)
        self.normal = (output(actions.reals), output(actions.reals)) if actions.reals else None
        self.logits = output(sum(actions.classes)) if actions.classes else None
        self.masks = mask_predictor(features, config.actor_critic_width, task, rng)

    def __call__(
        self, features: Activations, known: Activations | None = None, allowed: Allowed | None = None
    ) -> Joint:
        """Without the real mask of what is `allowed`, it is predicted."""
        x = self.trunk(features, known)
        reals = bounded_normal(*(layer(x) for layer in self.normal)) if self.normal else None
        allowed = self.masks(features) if self.masks and allowed is None else allowed
        return action_distribution(self.layout, reals, self.logits(x) if self.logits else None, allowed)


class Agent(eqx.Module):
    """Everything that the optimiser trains."""

    model: WorldModel[Any]
    actor: Actor
    critic: Head
    task: Task = eqx.field(static=True)

    def __init__(self, model: WorldModel[Any], task: Task, config: LearnerConfig, rng: Rng) -> None:
        features = jax.eval_shape(lambda: model.features(model.initial_state(1))).shape[0]
        self.model, self.task = model, task
        self.actor = Actor(features, task, config, rng)
        self.critic = Head(
            features, config.actor_critic_width, config.actor_critic_depth, config.value_bins, rng, scale=0.0
        )

    def controller(self) -> LatentController:
        return LatentController(self.model, self.actor, self.task.observations)
