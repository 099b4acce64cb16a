"""Playing a controller in a simulator."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.ppo.network import RecurrentController
from reverie.ppo.simulator import Outcome, Simulator


class Play(NamedTuple):
    """Episodes in progress. It carries over from one rollout to the next."""

    simulator: Any
    observation: Float[Array, "features batch"]
    is_first: Bool[Array, " batch"]
    hidden: Float[Array, "hidden batch"]
    """The recurrent state before it has seen `observation`."""
    episode_return: Float[Array, " batch"]


class Rollout(NamedTuple):
    """Row t holds o_t, a_t and what followed."""

    observation: Float[Array, "time features batch"]
    is_first: Bool[Array, "time batch"]
    hidden: Float[Array, "time hidden batch"]
    action: Float[Array, "time features batch"]
    """Continuous entries are not clipped."""
    log_prob: Float[Array, "time batch"]
    value: Float[Array, "time batch"]
    outcome: Outcome
    final_value: Float[Array, "time batch"]
    """The value of the true final observation. It means something only where the episode was truncated."""
    episode_return: Float[Array, "time batch"]
    """The rewards of the episode so far, this step's included."""


def begin(controller: RecurrentController, simulator: Simulator[Any], batch: int, key: PRNGKeyArray) -> Play:
    state, observation = simulator.reset(batch, key)
    return Play(state, observation, jnp.ones(batch, bool), controller.initial_state(batch).latent, jnp.zeros(batch))


def roll(
    controller: RecurrentController, simulator: Simulator[Any], play: Play, length: int, key: PRNGKeyArray
) -> tuple[Play, Rollout]:
    def step(play: Play, keys: PRNGKeyArray) -> tuple[Play, Rollout]:
        hidden = controller.observe(play.hidden, play.observation, play.is_first)
        policy, value = controller.policy(hidden, play.observation), controller.value(hidden)
        action = policy.sample(keys[0])
        state, outcome, observation = simulator.step(play.simulator, action, keys[1])
        final_value = jax.lax.cond(
            outcome.truncated.any(),
            lambda: controller.value(controller.observe(hidden, outcome.observation, jnp.zeros_like(play.is_first))),
            lambda: value,
        )
        total = jnp.where(play.is_first, 0, play.episode_return) + outcome.reward
        row = Rollout(
            play.observation, play.is_first, hidden, action, policy.log_prob(action), value, outcome, final_value, total
        )
        return Play(state, observation, outcome.is_last, hidden, total), row

    return jax.lax.scan(step, play, jax.random.split(key, (length, 2)))
