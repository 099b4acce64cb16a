"""STORM's actor and critic, and acting on a short history."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reverie.core.codecs import ActionLayout, Observations
from reverie.core.distributions import Categorical, Joint, Normal, bounded_normal, categoricals
from reverie.core.layers import Activations, Rng, by_column, split_rows
from reverie.online.algorithm import random_actions
from reverie.online.storm.config import StormConfig, StormLearnerConfig
from reverie.online.storm.layers import Head
from reverie.online.storm.model import NormStatistics, Storm
from reverie.online.world_model import Task
from reverie.policies.policy import PolicyState


class Actor(eqx.Module):
    head: Head
    layout: ActionLayout = eqx.field(static=True)

    def __init__(self, features: int, actions: ActionLayout, config: StormLearnerConfig, rng: Rng) -> None:
        head = Head(features, config.actor_critic_width, config.actor_critic_depth, actions.reals + actions.width, rng)
        for weights in jax.tree.leaves(head.out):  # as in DreamerV3, a Gaussian starts out wide and centred
            weights[: 2 * actions.reals] *= 0.01
        self.head, self.layout = head, actions

    def __call__(self, features: Activations, known: Activations | None = None) -> Joint:
        reals = self.layout.reals
        mean, std, logits = split_rows(self.head(features, known), [reals, reals, sum(self.layout.classes)])
        parts: list[Categorical | Normal] = [bounded_normal(mean, std)] if reals else []
        parts.extend(categoricals(logits, self.layout.classes) if self.layout.classes else [])
        return Joint(parts)


class ActorCritic(NamedTuple):
    """Both read [z, h]."""

    actor: Actor
    critic: Head


class StormAgent(NamedTuple):
    model: Storm
    behaviour: ActorCritic

    @classmethod
    def build(cls, task: Task, model: StormConfig, config: StormLearnerConfig, rng: Rng) -> "StormAgent":
        features = model.latents * model.classes + model.width
        critic = Head(features, config.actor_critic_width, config.actor_critic_depth, config.value_bins, rng)
        behaviour = ActorCritic(Actor(features, task.actions, config, rng), critic)
        return cls(Storm(task, model, config.sequence_length, rng), behaviour)


class History(NamedTuple):
    """The latest steps, newest last. Each frame is encoded once, and its latent is sampled anew at every step."""

    logits: Float[Array, "history+1 features batch"]
    actions: Float[Array, "history features batch"]
    frames: Int[Array, " batch"]
    """How many of `logits` are real."""


class HistoryController(eqx.Module):
    model: Storm
    statistics: NormStatistics
    actor: Actor

    def initial_state(self, batch: int) -> PolicyState:
        config, action = self.model.config, jnp.zeros((self.actor.layout.width, batch))
        logits = jnp.zeros((config.history + 1, config.latents * config.classes, batch), self.model.task.precision)
        return PolicyState(History(logits, jnp.stack([action] * config.history), jnp.zeros(batch, int)), action)

    def act(
        self, state: PolicyState, observations: Observations, is_first: Array, key: PRNGKeyArray, greedy: bool = False
    ) -> PolicyState:
        model, config, (logits, actions, frames) = self.model, self.model.config, state.latent
        past_key, latent_key, actor_key = jax.random.split(key, 3)
        newest, _ = model.encode(observations, self.statistics)
        frames = jnp.minimum(config.history, jnp.where(is_first & config.separate_episodes, 0, frames)) + 1
        action = jnp.where(is_first, 0, state.action)  # the one that a reset ignored, as replay stores it
        history = History(
            jnp.concatenate([logits[1:], newest[None]]), jnp.concatenate([actions[1:], action[None]]), frames
        )

        positions = jnp.maximum(0, jnp.arange(config.history)[:, None] - (config.history + 1 - frames))
        z = model.sampled(by_column(history.logits[:-1]), past_key)
        h = jnp.where(frames > 1, model.transformer(z, by_column(history.actions), positions, outputs=1)[0], 0)
        z = model.sampled(newest if config.act_on == "posterior" else model.prior(h), latent_key)
        policy = self.actor(jnp.concatenate([z, h]))
        action = policy.mode() if greedy else policy.sample(actor_key)
        if config.act_on == "prior" and not greedy:  # with no history there is nothing to act on
            action = jnp.where(frames > 1, action, random_actions(self.actor.layout, len(frames), actor_key))
        return PolicyState(history, action)

    def memory(self, latent: Any) -> dict[str, Array]:
        return {}
