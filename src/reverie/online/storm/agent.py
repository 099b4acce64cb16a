"""STORM's actor and critic, and acting on a short history."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reverie.core.distributions import Joint, action_distribution, bounded_normal
from reverie.core.layers import Activations, Rng, by_column, split_rows
from reverie.core.layouts import ActionLayout, Observations
from reverie.online.algorithm import random_actions
from reverie.online.masks import Allowed, MaskPredictor, mask_predictor
from reverie.online.storm.config import StormConfig, StormLearnerConfig
from reverie.online.storm.layers import Head
from reverie.online.storm.model import NormStatistics, Storm
from reverie.online.world_model import Task
from reverie.policies.policy import PolicyState


class Actor(eqx.Module):
    head: Head
    masks: MaskPredictor | None
    layout: ActionLayout = eqx.field(static=True)

    def __init__(self, features: int, task: Task, config: StormLearnerConfig, rng: Rng) -> None:
        actions = task.actions
        head = Head(features, config.actor_critic_width, config.actor_critic_depth, actions.reals + actions.width, rng)
        for weights in jax.tree.leaves(head.out):  # as in DreamerV3, a Gaussian starts out wide and centred
            weights[: 2 * actions.reals] *= 0.01
        self.head, self.layout = head, actions
        self.masks = mask_predictor(features, config.actor_critic_width, task, rng)

    def __call__(
        self, features: Activations, known: Activations | None = None, allowed: Allowed | None = None
    ) -> Joint:
        """Without the real mask of what is `allowed`, it is predicted."""
        reals = self.layout.reals
        mean, std, logits = split_rows(self.head(features, known), [reals, reals, sum(self.layout.classes)])
        allowed = self.masks(features) if self.masks and allowed is None else allowed
        return action_distribution(self.layout, bounded_normal(mean, std) if reals else None, logits, allowed)


class ActorCritic(NamedTuple):
    """Both read [z, h]."""

    actor: Actor
    critic: Head


class StormAgent(NamedTuple):
    model: Storm
    behaviour: ActorCritic

    @classmethod
    def build(cls, task: Task, model: StormConfig, config: StormLearnerConfig, rng: Rng) -> StormAgent:
        features = model.latents * model.classes + model.width
        critic = Head(features, config.actor_critic_width, config.actor_critic_depth, config.value_bins, rng)
        behaviour = ActorCritic(Actor(features, task, config, rng), critic)
        return cls(Storm(task, model, config.sequence_length, rng), behaviour)

    def controller(self, statistics: NormStatistics | None = None) -> HistoryController:
        return HistoryController(self.model, statistics or self.model.initial_statistics(), self.behaviour.actor)


class History(NamedTuple):
    """The latest steps, newest last."""

    latents: Float[Array, "history+1 features batch"]
    actions: Float[Array, "history features batch"]
    frames: Int[Array, " batch"]
    """How many of `latents` are real."""

    @classmethod
    def empty(cls, model: Storm, batch: int) -> History:
        config = model.config
        latents = jnp.zeros((config.history + 1, config.latents * config.classes, batch), model.task.precision)
        return cls(latents, jnp.zeros((config.history, model.task.actions.width, batch)), jnp.zeros(batch, int))

    @property
    def past(self) -> Activations:
        return by_column(self.latents[:-1])

    def pushed(self, newest: Activations, action: Activations, forgets: Array) -> History:
        frames = jnp.minimum(len(self.actions), jnp.where(forgets, 0, self.frames)) + 1
        latents, actions = (
            jnp.concatenate([rows[1:], x[None]]) for rows, x in zip(self, (newest, action), strict=False)
        )
        return History(latents, actions, frames)

    def summary(self, model: Storm, z: Activations) -> Activations:
        """h before the newest frame, given the latents `z` of the `past`."""
        positions = jnp.maximum(0, jnp.arange(len(self.actions))[:, None] - (len(self.latents) - self.frames))
        return jnp.where(self.frames > 1, model.transformer(z, by_column(self.actions), positions, outputs=1)[0], 0)


class HistoryController(eqx.Module):
    """Its history holds logits: each frame is encoded once, and its latent is sampled anew at every step."""

    model: Storm
    statistics: NormStatistics
    actor: Actor

    def initial_state(self, batch: int) -> PolicyState:
        return PolicyState(History.empty(self.model, batch), jnp.zeros((self.actor.layout.width, batch)))

    def act(
        self, state: PolicyState, observations: Observations, is_first: Array, key: PRNGKeyArray, greedy: bool = False
    ) -> PolicyState:
        model, config = self.model, self.model.config
        past_key, latent_key, actor_key = jax.random.split(key, 3)
        newest, _ = model.encode(observations, self.statistics)
        action = jnp.where(is_first, 0, state.action)  # the one that a reset ignored, as replay stores it
        history = state.latent.pushed(newest, action, is_first & config.separate_episodes)

        h = history.summary(model, model.sampled(history.past, past_key))
        z = model.sampled(newest if config.act_on == "posterior" else model.prior(h), latent_key)
        allowed = model.task.observations.allowed(observations)
        action = self.actor(jnp.concatenate([z, h]), allowed=allowed).choose(actor_key, greedy)
        if config.act_on == "prior":  # with no history there is nothing to act on
            uniform = random_actions(self.actor.layout, len(is_first), allowed, actor_key)
            action = jnp.where((history.frames > 1) | greedy, action, uniform)
        return PolicyState(history, action)

    def memory(self, latent: Any) -> dict[str, Array]:
        return {}
