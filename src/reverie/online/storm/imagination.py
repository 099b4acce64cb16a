"""Rolling STORM's actor out from replayed contexts, with a cache of keys and values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reverie.core.distributions import SymlogTwoHot
from reverie.core.layers import Activations, product, sigmoid
from reverie.core.loops import scan
from reverie.core.sharding import shared_out
from reverie.online.replay import Sequences
from reverie.online.storm.agent import StormAgent
from reverie.online.storm.config import StormLearnerConfig
from reverie.online.storm.layers import Head
from reverie.online.storm.model import NormStatistics, Window
from reverie.online.storm.transformer import Positions, with_room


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


def first_kernel(heads: list[Head]) -> Float[Array, "outputs features"]:
    """The first layers of several heads, as one matrix."""
    return jnp.concatenate([head.layers[0].kernel for head in heads])


def one_hot_product(
    kernel: Float[Array, "outputs latents*classes"], classes: int
) -> Callable[[Activations], Activations]:
    """z → kernel @ z. With many classes, a CPU is several times faster at adding up the columns that z picks."""
    if classes < 16 or jax.default_backend() != "cpu":
        return partial(product, kernel)
    table = optimization_barrier(kernel.T)

    def picked(z: Activations) -> Activations:
        rows = optimization_barrier(
            z.reshape(-1, classes, z.shape[1]).argmax(1) + np.arange(0, len(z), classes)[:, None]
        )
        columns = [table.at[row].get(mode="promise_in_bounds") for row in rows]
        sums = [optimization_barrier(sum(columns[start : start + 8])) for start in range(0, len(columns), 8)]
        return optimization_barrier(sum(sums)).T.astype(z.dtype)

    return picked


def imagine(
    agent: StormAgent,
    statistics: NormStatistics,
    slow_critic: Head,
    context: Sequences,
    config: StormLearnerConfig,
    key: PRNGKeyArray,
    last_trained: Int[Array, ""] | None = None,
) -> Dream:
    """Short episodes train only the first positions. A rollout that outlasts them stays at the `last_trained`."""
    model, (actor, critic), horizon = agent.model, agent.behaviour, config.imagination_horizon
    (length, batch), sees_newest = context.steps.reward[1:].shape, model.config.act_on == "posterior"
    context_key, start_key, step_key = jax.random.split(key, 3)
    window = Window.of(context, length + sees_newest)
    z, newest = jnp.split(
        model.sampled(model.encode(window.observations, statistics)[0], context_key), [length * batch], 1
    )
    positions = model.positions(jnp.pad(window.is_first, ((0, horizon - 1), (0, 0)))).clip(max=last_trained)
    h, caches = model.transformer(z, window.actions, positions[:length], outputs=1)
    h = jnp.where(positions[length] > 0, h, 0)
    start = shared_out(State(newest if sees_newest else model.sampled(model.prior(h), start_key), h), -1)

    # The stem and the three heads all begin with a product of z.
    kernel, stem = first_kernel([actor.head, critic, slow_critic]), model.transformer.stem.kernel
    from_z = one_hot_product(jnp.concatenate([kernel[:, : len(z)], stem[:, : len(z)]]), model.config.classes)
    from_h = optimization_barrier(kernel[:, len(z) :])

    def appraise(state: State) -> tuple[Appraisal, Activations]:
        """Also gives z's share of the stem's product."""
        heads, stem = jnp.split(from_z(state.z), [len(kernel)])
        products = jnp.split(heads + product(from_h, state.h), 3)
        values = (
            SymlogTwoHot(head(state.features, known)).mean()
            for head, known in zip((critic, slow_critic), products[1:], strict=True)
        )
        return Appraisal(*values, *products[:2]), stem

    def advance(carry: tuple[State, list], row: tuple[Array, ...]) -> tuple[tuple[State, list], Rollout]:
        (state, caches), (place, position, keys) = carry, row
        appraisal, stem = appraise(state)
        action = actor(state.features, appraisal.actor_product).sample(keys[0])
        h, caches = model.transformer.step(caches, place, stem, action, position)
        ending, next_state = model.termination(h)[0], State(model.sampled(model.prior(h), keys[1]), h)
        goes_on = sigmoid(-ending) if config.soft_endings else (ending <= 0).astype(float)
        return (next_state, caches), Rollout(
            state, appraisal, action, SymlogTwoHot(model.reward(h)).mean(), goes_on, next_state
        )

    rows = (length + jnp.arange(horizon), positions[length:], jax.random.split(step_key, (horizon, 2)))
    (final, _), rollout = scan(advance, (start, with_room(caches, horizon)), rows)
    weights = jnp.ones_like(rollout.reward)
    if model.config.separate_episodes:
        began = ~context.steps.terminated[-1] & (sees_newest | ~window.is_first[-1])
        weights = jnp.cumprod(jnp.concatenate([began[None], rollout.goes_on[:-1]]), 0)
    return Dream(rollout, appraise(final)[0], weights, (z, window.actions), positions)
