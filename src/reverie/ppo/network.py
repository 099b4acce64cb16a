"""The recurrent actor-critic: a dense layer, a GRU and two heads."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.core.distributions import Joint, Normal, PerExample, action_distribution
from reverie.core.layers import (
    Activations,
    Linear,
    Rng,
    by_column,
    by_time,
    constant,
    orthogonal_kernel,
    product,
    sigmoid,
)
from reverie.core.layouts import ActionLayout, ObservationLayout, Observations
from reverie.core.moments import Moments
from reverie.policies.policy import PolicyState
from reverie.ppo.config import PPOConfig

LARGEST_INPUT = 10.0
"""Standardised observations are clipped to this."""


def orthogonal(inputs: int, outputs: int, rng: Rng, gain: float) -> Linear:
    kernel = orthogonal_kernel(rng, outputs, inputs, gain)
    return eqx.tree_at(lambda layer: layer.kernel, Linear(inputs, outputs, None), kernel)


class Network(eqx.Module):
    """Everything that the optimiser trains."""

    embedding: Linear
    input_gates: Linear
    recurrent_gates: Float[Array, "3*hidden hidden"]
    actor: tuple[Linear, Linear]
    log_std: Float[Array, "reals 1"]
    critic: tuple[Linear, Linear]

    def __init__(self, inputs: int, actions: ActionLayout, config: PPOConfig, rng: Rng) -> None:
        width, size = config.width, config.recurrent_size
        self.embedding = orthogonal(inputs, width, rng, math.sqrt(2))
        self.input_gates = Linear(width, 3 * size, rng)
        self.recurrent_gates = np.concatenate([orthogonal_kernel(rng, size, size, 1) for _ in range(3)])  # type: ignore[assignment]
        self.actor = orthogonal(size, width, rng, 2), orthogonal(width, actions.width, rng, 0.01)
        self.log_std = constant(0, actions.reals, 1)
        self.critic = orthogonal(size, width, rng, 2), orthogonal(width, 1, rng, 1)


class RecurrentController(eqx.Module):
    """The network, with all else that its actions depend on."""

    network: Network
    moments: Moments
    offered: Bool[Array, "classes 1"]
    """The discrete actions that may be taken."""
    observations: ObservationLayout = eqx.field(static=True)
    actions: ActionLayout = eqx.field(static=True)

    def __init__(self, observations: ObservationLayout, actions: ActionLayout, config: PPOConfig, rng: Rng) -> None:
        self.network = Network(observations.vector_width, actions, config, rng)
        self.moments = Moments.initial(observations.vector_width)
        self.offered = constant(1, sum(actions.classes), 1) > 0
        self.observations, self.actions = observations, actions

    def initial_state(self, batch: int) -> PolicyState:
        return PolicyState(
            *(jnp.zeros((size, batch)) for size in (self.network.recurrent_gates.shape[1], self.actions.width))
        )

    def act(
        self, state: PolicyState, observations: Observations, is_first: Array, key: PRNGKeyArray, greedy: bool = False
    ) -> PolicyState:
        observation = self.observations.vectors(observations).T
        hidden = self.observe(state.latent, observation, is_first)
        policy = self.policy(hidden, observation)
        return PolicyState(hidden, policy.choose(key, greedy))

    def observe(self, hidden: Activations, observation: Activations, is_first: Bool[Array, " batch"]) -> Activations:
        return self._gru(hidden, self._gate_inputs(observation), is_first)

    def replay(
        self,
        hidden: Activations,
        observations: Float[Array, "time features batch"],
        is_first: Bool[Array, "time batch"],
    ) -> Float[Array, "hidden time*batch"]:
        """`observe` along whole sequences. What does not depend on the past is computed outside the scan."""

        def step(hidden: Activations, row: tuple[Array, Array]) -> tuple[Activations, Activations]:
            hidden = self._gru(hidden, *row)
            return hidden, hidden

        inputs = by_time(self._gate_inputs(by_column(observations)), len(is_first))
        return by_column(jax.lax.scan(step, hidden, (inputs, is_first))[1])

    def policy(self, hidden: Activations, observation: Activations) -> Joint:
        """`observation` is read for its action mask alone."""
        trunk, out = self.network.actor
        means, logits = jnp.split(out(jnp.tanh(trunk(hidden))), [self.actions.reals])
        reals = Normal(means, jnp.broadcast_to(jnp.exp(self.network.log_std), means.shape))
        logits = jnp.where(self.offered, logits, logits - 1e4)  # a mask may leave only what was never logged
        mask = self.observations.mask
        allowed = observation[1 - 2 * mask :: 2] > 0 if mask else jnp.asarray(self.offered)
        return action_distribution(self.actions, reals, logits, allowed)

    def value(self, hidden: Activations) -> PerExample:
        trunk, out = self.network.critic
        return out(jnp.tanh(trunk(hidden)))[0]

    def _gate_inputs(self, observation: Activations) -> Activations:
        x = jnp.clip(self.moments.standardised(observation), -LARGEST_INPUT, LARGEST_INPUT)
        return self.network.input_gates(jnp.tanh(self.network.embedding(x)))

    def _gru(self, hidden: Activations, inputs: Activations, is_first: Array) -> Activations:
        hidden = jnp.where(is_first, 0, hidden)
        x, h = jnp.split(inputs, 3), jnp.split(product(self.network.recurrent_gates, hidden), 3)
        reset, keep = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
        return (1 - keep) * jnp.tanh(x[2] + reset * h[2]) + keep * hidden
