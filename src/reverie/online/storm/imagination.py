"""Rolling STORM's actor out from replayed contexts, with a cache of keys and values."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from reverie.core.codecs import Observations
from reverie.core.distributions import SymlogTwoHot
from reverie.core.layers import Activations, by_column, product, sigmoid, split_rows
from reverie.online.replay import Sequences
from reverie.online.storm.agent import StormAgent
from reverie.online.storm.config import StormLearnerConfig
from reverie.online.storm.layers import Head
from reverie.online.storm.model import NormStatistics, Storm, Window
from reverie.online.storm.transformer import Positions, with_room

FRAMES_AT_ONCE = 32
"""On a CPU, context frames are encoded in groups whose maps stay in the cache."""


class State(NamedTuple):
    z: Float[Array, "*time features batch"]
    h: Float[Array, "*time width batch"]

    @property
    def features(self) -> Activations:
        return jnp.concatenate(self)


class Appraisal(NamedTuple):
    value: Float[Array, "*time batch"]
    slow_value: Float[Array, "*time batch"]
    actor_product: Float[Array, "*time width batch"]
    """The first layer's product, which is most of the work and is kept for the losses."""
    critic_product: Float[Array, "*time width batch"]


class Rollout(NamedTuple):
    """Row t holds s_t, a_t and what followed, for t < horizon."""

    state: State
    appraisal: Appraisal
    action: Float[Array, "*time features batch"]
    reward: Float[Array, "*time batch"]
    goes_on: Float[Array, "*time batch"]
    next_state: State


class Dream(NamedTuple):
    rollout: Rollout
    final: Appraisal
    weights: Float[Array, "time batch"]
    """Each step's weight in the losses."""
    context: tuple[Activations, Activations]
    """The latents and actions of the tokens before the rollout's."""
    positions: Positions
    """Of the context's tokens and the rollout's."""


def first_products(heads: list[Head], features: Activations) -> list[Activations]:
    """The first-layer products of several heads, as one matrix product."""
    kernels = [head.layers[0].kernel for head in heads]
    return split_rows(product(jnp.concatenate(kernels), features), [len(kernel) for kernel in kernels])


def encoded(model: Storm, statistics: NormStatistics, observations: Observations) -> Activations:
    if "image" not in observations or jax.default_backend() != "cpu":
        return model.encode(observations, statistics)[0]
    size = math.gcd(len(observations["image"]), FRAMES_AT_ONCE)
    groups = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), observations)
    return by_column(jax.lax.map(lambda group: model.encode(group, statistics)[0], groups))


def imagine(
    agent: StormAgent,
    statistics: NormStatistics,
    slow_critic: Head,
    context: Sequences,
    config: StormLearnerConfig,
    key: PRNGKeyArray,
) -> Dream:
    model, (actor, critic), horizon = agent.model, agent.behaviour, config.imagination_horizon
    (length, batch), sees_newest = context.steps.reward[1:].shape, model.config.act_on == "posterior"
    context_key, start_key, step_key = jax.random.split(key, 3)
    window = Window.of(context, length + sees_newest)
    z, newest = jnp.split(
        model.sampled(encoded(model, statistics, window.observations), context_key), [length * batch], 1
    )
    positions = model.positions(jnp.pad(window.is_first, ((0, horizon - 1), (0, 0))))
    h, caches = model.transformer(z, window.actions, positions[:length], outputs=1)
    h = jnp.where(positions[length] > 0, h, 0)
    start = State(newest if sees_newest else model.sampled(model.prior(h), start_key), h)

    def appraise(state: State) -> Appraisal:
        products = first_products([actor.head, critic, slow_critic], state.features)
        values = (
            SymlogTwoHot(head(state.features, known)).mean()
            for head, known in zip((critic, slow_critic), products[1:], strict=True)
        )
        return Appraisal(*values, *products[:2])

    def advance(carry: tuple[State, list], row: tuple[Array, ...]) -> tuple[tuple[State, list], Rollout]:
        (state, caches), (place, position, keys) = carry, row
        appraisal = appraise(state)
        action = actor(state.features, appraisal.actor_product).sample(keys[0])
        h, caches = model.transformer.step(caches, place, state.z, action, position)
        ending, next_state = model.termination(h)[0], State(model.sampled(model.prior(h), keys[1]), h)
        goes_on = sigmoid(-ending) if config.soft_endings else (ending <= 0).astype(float)
        return (next_state, caches), Rollout(
            state, appraisal, action, SymlogTwoHot(model.reward(h)).mean(), goes_on, next_state
        )

    rows = (length + jnp.arange(horizon), positions[length:], jax.random.split(step_key, (horizon, 2)))
    (final, _), rollout = jax.lax.scan(advance, (start, with_room(caches, horizon)), rows)
    weights = jnp.ones_like(rollout.reward)
    if model.config.separate_episodes:
        began = ~context.steps.terminated[-1] & (sees_newest | ~window.is_first[-1])
        weights = jnp.cumprod(jnp.concatenate([began[None], rollout.goes_on[:-1]]), 0)
    return Dream(rollout, appraise(final), weights, (z, window.actions), positions)
