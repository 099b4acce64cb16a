"""One update of PPO: a rollout, its advantages, and a few passes of clipped gradient steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reverie.core.distributions import Joint
from reverie.core.layers import by_column
from reverie.core.moments import Moments
from reverie.core.returns import lambda_returns
from reverie.ppo.config import PPOConfig
from reverie.ppo.network import Network, RecurrentController
from reverie.ppo.rollout import Play, Rollout, begin, roll
from reverie.ppo.simulator import Simulator

Metrics = dict[str, Float[Array, ""]]
Penalty = Callable[[Joint, "Batch"], Float[Array, ""]]
"""One more term of the loss, from the policy at each step of a minibatch, time-major."""
FIRST_PACE = 0.1


def generalised_advantages(
    rewards: Float[Array, "time batch"],
    values: Float[Array, "time batch"],
    next_values: Float[Array, "time batch"],
    terminated: Bool[Array, "time batch"],
    truncated: Bool[Array, "time batch"],
    discount: float,
    gae_lambda: float,
) -> Float[Array, "time batch"]:
    """A_t = Σ_k (γλ)^(k-t) δ_k within the episode, where δ_t = r_t + γ V(o_t+1) - V(o_t).

    A termination has no next value. A truncation, like the rollout's end, has one and cuts the sum.
    """
    return lambda_returns(rewards, discount * ~terminated, next_values, gae_lambda * ~truncated) - values


class PPOState(NamedTuple):
    controller: RecurrentController
    optimiser: optax.OptState
    play: Play
    discounted: Float[Array, " batch"]
    """Each episode's G ← γ G + r."""
    return_moments: Moments
    """Those of `discounted`. Rewards are divided by its standard deviation."""
    pace: Float[Array, ""]
    """The share of the learning rate that keeps updates within `target_kl`."""


class Batch(NamedTuple):
    """What the loss needs of a rollout. The batch axis is last."""

    hidden: Array
    observation: Array
    is_first: Array
    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    info: Any = None


class Report(NamedTuple):
    rollout: Rollout
    advantages: Float[Array, "time batch"]
    """Before they are standardised."""
    metrics: Metrics


@dataclass(frozen=True)
class PPO:
    config: PPOConfig

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(self.config.max_gradient_norm), optax.adam(self.config.learning_rate, eps=1e-5)
        )

    def initial_state(self, controller: RecurrentController, simulator: Simulator[Any], key: PRNGKeyArray) -> PPOState:
        play = begin(controller, simulator, self.config.envs, key)
        statistics = self.optimiser.init(controller.network)
        pace = jnp.float32(FIRST_PACE if self.config.target_kl else 1)
        return PPOState(controller, statistics, play, jnp.zeros(self.config.envs), Moments.initial(1), pace)

    def update(
        self,
        state: PPOState,
        simulator: Simulator[Any],
        progress: Float[Array, ""],
        key: PRNGKeyArray,
        penalty: Penalty | None = None,
    ) -> tuple[PPOState, Report]:
        """`progress` is the share of the run's budget that has been spent."""
        config, controller = self.config, state.controller
        play_key, order_key = jax.random.split(key)
        play, rollout = roll(controller, simulator, state.play, config.rollout_length, play_key)
        outcome = rollout.outcome
        discounted, return_moments = self._tracked_returns(state, rollout)

        last_value = controller.value(controller.observe(play.hidden, play.observation, play.is_first))
        next_values = jnp.concatenate([rollout.value[1:], last_value[None]])
        advantages = generalised_advantages(
            outcome.reward * jax.lax.rsqrt(return_moments.variance[0] + 1e-8),
            rollout.value,
            jnp.where(outcome.truncated, rollout.final_value, next_values),
            outcome.terminated,
            outcome.truncated,
            config.discount,
            config.gae_lambda,
        )
        batch = Batch(
            state.play.hidden,
            *(rollout.observation, rollout.is_first, rollout.action, rollout.log_prob, rollout.value, advantages),
            outcome.info if penalty else None,
        )
        rate, pace = state.pace * (1 - config.anneal * progress), state.pace
        network, statistics, metrics = self._optimise(state, batch, rate, order_key, penalty)
        if config.target_kl:  # the divergence grows with the square of the step
            pace = jnp.minimum(
                1, pace * jnp.clip(jnp.sqrt(config.target_kl / (abs(metrics["policy/kl"]) + 1e-9)), 0.5, 1.2)
            )
        # The moments move only now, so that the loss sees the inputs that the rollout saw.
        moments = controller.moments.updated(by_column(rollout.observation))
        controller = eqx.tree_at(lambda old: (old.network, old.moments), controller, (network, moments))
        state = PPOState(controller, statistics, play, discounted, return_moments, pace)
        return state, Report(rollout, advantages, metrics)

    def loss(
        self, network: Network, controller: RecurrentController, batch: Batch, penalty: Penalty | None = None
    ) -> tuple[Array, Metrics]:
        config, controller = self.config, eqx.tree_at(lambda old: old.network, controller, network)
        hidden = controller.replay(batch.hidden, batch.observation, batch.is_first)
        policy, value = controller.policy(hidden, by_column(batch.observation)), controller.value(hidden)
        old_value, advantage = batch.value.ravel(), batch.advantage.ravel()

        target = old_value + advantage
        clipped_value = old_value + jnp.clip(value - old_value, -config.clip, config.clip)
        value_loss = 0.5 * jnp.maximum((value - target) ** 2, (clipped_value - target) ** 2).mean()

        advantage = (advantage - advantage.mean()) / jnp.maximum(config.advantage_floor, advantage.std())
        log_ratio = policy.log_prob(by_column(batch.action)) - batch.log_prob.ravel()
        ratio = jnp.exp(log_ratio)
        clipped_ratio = jnp.clip(ratio, 1 - config.clip, 1 + config.clip)
        actor_loss = -jnp.minimum(ratio * advantage, clipped_ratio * advantage).mean()
        entropy = policy.entropy().mean()

        metrics = {"loss/actor": actor_loss, "loss/critic": value_loss, "policy/entropy": entropy}
        metrics["policy/kl"] = jnp.mean(ratio - 1 - log_ratio)
        if penalty:
            metrics["loss/penalty"] = penalty(policy, batch)
            actor_loss += metrics["loss/penalty"]
        return actor_loss + config.value_weight * value_loss - config.entropy_weight * entropy, metrics

    def _tracked_returns(self, state: PPOState, rollout: Rollout) -> tuple[Array, Moments]:
        def add(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            is_first, reward = row
            total = self.config.discount * jnp.where(is_first, 0, total) + reward
            return total, total

        discounted, totals = jax.lax.scan(add, state.discounted, (rollout.is_first, rollout.outcome.reward))
        return discounted, state.return_moments.updated(totals.reshape(1, -1))

    def _optimise(
        self, state: PPOState, batch: Batch, rate: Array, key: PRNGKeyArray, penalty: Penalty | None
    ) -> tuple[Network, optax.OptState, Metrics]:
        config = self.config

        def descend(carry: tuple[Network, Any], envs: Int[Array, " batch"]) -> tuple[tuple[Network, Any], Metrics]:
            network, statistics = carry
            minibatch = jax.tree.map(lambda x: x[..., envs], batch)
            gradients, metrics = jax.grad(self.loss, has_aux=True)(network, state.controller, minibatch, penalty)
            changes, statistics = self.optimiser.update(gradients, statistics)
            metrics["gradient_norm"] = optax.tree.norm(gradients)
            return (optax.tree.add_scale(network, rate, changes), statistics), metrics

        order = jax.random.permutation(key, jnp.tile(jnp.arange(config.envs), (config.epochs, 1)), 1, independent=True)
        minibatches = order.reshape(config.epochs * config.minibatches, -1)
        (network, statistics), metrics = jax.lax.scan(descend, (state.controller.network, state.optimiser), minibatches)
        return network, statistics, jax.tree.map(jnp.mean, metrics)
