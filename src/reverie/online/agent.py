"""The actor, the critic, and the agent that joins them to a world model."""

from typing import Any

import equinox as eqx
import jax

from reverie.core.codecs import ActionLayout
from reverie.core.distributions import Categorical, Joint, Normal, bounded_normal, categoricals
from reverie.core.layers import MLP, Activations, Head, Linear, Rng
from reverie.online.config import LearnerConfig
from reverie.online.world_model import WorldModel


class Actor(eqx.Module):
    trunk: MLP
    normal: tuple[Linear, Linear] | None
    """The mean and the standard deviation of the continuous part."""
    logits: Linear | None
    layout: ActionLayout = eqx.field(static=True)

    def __init__(self, features: int, actions: ActionLayout, config: LearnerConfig, rng: Rng) -> None:
        def output(size: int) -> Linear:
            return Linear(config.actor_critic_width, size, rng, scale=0.01)

        self.trunk = MLP(features, config.actor_critic_width, config.actor_critic_depth, rng)
        self.normal = (output(actions.reals), output(actions.reals)) if actions.reals else None
        self.logits = output(sum(actions.classes)) if actions.classes else None
        self.layout = actions

    def __call__(self, features: Activations, known: Activations | None = None) -> Joint:
        x = self.trunk(features, known)
        parts: list[Categorical | Normal] = []
        if self.normal:
            parts.append(bounded_normal(*(layer(x) for layer in self.normal)))
        if self.logits:
            parts.extend(categoricals(self.logits(x), self.layout.classes))
        return Joint(parts)


class Agent(eqx.Module):
    """Everything that the optimiser trains."""

    model: WorldModel[Any]
    actor: Actor
    critic: Head

    def __init__(self, model: WorldModel[Any], actions: ActionLayout, config: LearnerConfig, rng: Rng) -> None:
        features = jax.eval_shape(lambda: model.features(model.initial_state(1))).shape[0]
        self.model = model
        self.actor = Actor(features, actions, config, rng)
        self.critic = Head(
            features, config.actor_critic_width, config.actor_critic_depth, config.value_bins, rng, scale=0.0
        )
