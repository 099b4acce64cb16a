"""Rolling the actor out inside the world model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from reverie.core.distributions import TwoHot
from reverie.core.layers import Head, first_products
from reverie.core.loops import scan
from reverie.core.returns import lambda_returns
from reverie.core.trees import host_zeros
from reverie.online.agent import Agent
from reverie.online.config import LearnerConfig


class Appraisal(NamedTuple):
    """What the heads make of a state."""

    reward: Float[Array, "*time batch"]
    discount: Float[Array, "*time batch"]
    value: Float[Array, "*time batch"]
    slow_value: Float[Array, "*time batch"]
    actor_product: Float[Array, "*time width batch"]
    """The first layer's product, which is most of the work and is kept for the losses."""
    critic_product: Float[Array, "*time width batch"]


class Rollout(NamedTuple):
    """Row t holds s_t and a_t, for t < horizon. Nothing in it carries a gradient."""

    state: Any
    appraisal: Appraisal
    action: Float[Array, "*time features batch"]
    discount: Float[Array, "*time batch"]
    """That of arriving in s_{t+1}."""
    weight: Float[Array, "*time batch"]
    """The discounted chance of being alive: the product of the predicted discounts of s_0, ..., s_t."""
    target: Float[Array, "*time batch"]
    """The λ-return."""
    final: Any
    """The state after the last row."""

    def state_after(self, time: Array) -> Any:
        """s_{t+1}. Keeping all of those apart would double the rollout's memory."""

        def following(rows: Array, last: Array) -> Array:
            row = jax.lax.dynamic_index_in_dim(rows, time + 1, keepdims=False, allow_negative_indices=False)
            return jax.lax.optimization_barrier(jnp.where(time + 1 < len(rows), row, last))

        return jax.tree.map(following, self.state, self.final)


def empty_workspace(agent: Agent, config: LearnerConfig, batch: int) -> tuple[Any, Appraisal]:
    """Room on the host for the states and appraisals of a rollout."""

    def row(_: Array) -> tuple[Any, Appraisal]:
        state = agent.model.initial_state(batch)
        product = jnp.zeros((config.actor_critic_width, batch), agent.model.features(state).dtype)
        return state, Appraisal._make([jnp.zeros(batch)] * 4 + [product] * 2)

    return host_zeros(jax.vmap(row), np.arange(config.imagination_horizon))


def imagine(
    agent: Agent, slow_critic: Head, start: Any, workspace: Any, config: LearnerConfig, key: PRNGKeyArray
) -> Rollout:
    """The rollout overwrites `workspace`, if that is for a batch of this size."""
    agent, start = jax.lax.stop_gradient((agent, start))
    model = agent.model

    def appraise(state: Any) -> Appraisal:
        features = model.features(state)
        actor, critic, slow = first_products([agent.actor.trunk, agent.critic.trunk, slow_critic.trunk], features)
        values = TwoHot(agent.critic(features, critic)).mean(), TwoHot(slow_critic(features, slow)).mean()
        return Appraisal(*model.outcome(state), *values, actor, critic)

    def advance(carry: tuple[Any, Any], row: tuple[Array, PRNGKeyArray]) -> tuple[tuple[Any, Any], Array]:
        (state, written), (index, keys) = carry, row
        appraisal = appraise(state)
        action = agent.actor(model.features(state), appraisal.actor_product).sample(keys[0])
        next_state = model.imagine(state, action, keys[1])
        written = jax.tree.map(
            lambda rows, x: jax.lax.dynamic_update_index_in_dim(rows, x, index, 0), written, (state, appraisal)
        )
        return (next_state, written), action

    horizon = config.imagination_horizon
    if jax.tree.leaves(workspace)[0].shape[-1] != jax.tree.leaves(start)[0].shape[-1]:
        workspace = empty_workspace(agent, config, jax.tree.leaves(start)[0].shape[-1])
    rows = jnp.arange(horizon), jax.random.split(key, (horizon, 2))
    (final, (states, appraisals)), actions = scan(advance, (start, workspace), rows)
    arrivals = jax.tree.map(lambda rows, last: jnp.concatenate([rows[1:], last[None]]), appraisals, appraise(final))
    targets = lambda_returns(arrivals.reward, arrivals.discount, arrivals.value, config.return_lambda)
    return Rollout(states, appraisals, actions, arrivals.discount, jnp.cumprod(appraisals.discount, 0), targets, final)
