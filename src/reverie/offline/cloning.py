"""A policy that imitates the logs. It is the baseline, PPO's first weights, and the measure of a familiar action."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Bool, Float

from reverie.core.distributions import Joint, Normal, PerExample
from reverie.core.layers import Activations, by_column
from reverie.core.trees import host_zeros
from reverie.offline.examples import Encoded
from reverie.offline.survey import Survey
from reverie.ppo.config import PPOConfig
from reverie.ppo.network import Network, RecurrentController

POLICY_STREAM = 1
"""Keeps the policy's random numbers apart from those of the fit."""
ROUNDS, BATCH_STEPS, LEARNING_RATE = 10, 256, 5e-3
MOST_HELD_OUT, MOST_ENTRIES = 5000, 1 << 23
LEAST_LOG_STD = -3.0
FORGETTING = -5.0
"""The bias of the GRU's keep gate in a clone that needs no memory."""
SHARPENING = 10.0


class Windows(NamedTuple):
    """Consecutive logged steps."""

    observation: Float[Array, "*updates time features batch"]
    action: Float[Array, "*updates time features batch"]
    is_first: Bool[Array, "*updates time batch"]


def blank_controller(data: Any, survey: Survey, config: PPOConfig, seed: int) -> RecurrentController:
    """It standardises as the models do, and takes no discrete action that the logs never show. `data` has codecs."""
    layout, rng = data.observations.layout, np.random.default_rng([seed, POLICY_STREAM])
    controller = RecurrentController(layout, data.actions.layout, config, rng)
    moments = survey.inputs.of(np.s_[: layout.vector_width])
    return eqx.tree_at(lambda old: (old.moments, old.offered), controller, (moments, survey.offered))


def log_likelihood(policy: Joint, action: Activations) -> PerExample:
    """An action at a bound stands for all those beyond it, which were clipped to there."""

    def of(part: Any, value: Activations) -> PerExample:
        if not isinstance(part, Normal):
            return part.log_prob(value)
        z = (value - part.mean) / part.std
        return jnp.where(abs(value) > 1 - 1e-5, log_ndtr(-z * jnp.sign(value)), -z * z / 2 - jnp.log(part.std)).sum(0)

    return policy.summed(of, action)


def surprise(policy: Joint, action: Activations) -> PerExample:
    """How far `action` is from the likeliest, in standard deviations or what is as improbable as so many."""

    def squared(part: Any, value: Activations) -> PerExample:
        if isinstance(part, Normal):
            return jnp.sum(((value - jnp.clip(part.mean, -1, 1)) / part.std) ** 2, 0)
        is_known = value.sum(0) == len(part.probs)  # a class beyond the logged ones has no entry
        return jnp.where(is_known, 2 * (part.log_prob(part.mode()) - part.log_prob(value)), jnp.inf)

    return jnp.sqrt(jnp.maximum(0, policy.summed(squared, action)))


def departure(policy: Joint, clone: Joint) -> PerExample:
    """How much less likely `clone` finds the actions of `policy` than its own likeliest. Noise is not counted."""

    def of(own: Any, logged: Any) -> PerExample:
        typical = own.mean if isinstance(own, Normal) else own.probs.reshape(own.width, -1)
        return logged.log_prob(logged.mode()) - logged.log_prob(typical)

    return jnp.stack([of(*pair) for pair in zip(policy.parts, clone.parts, strict=True)]).sum(0)


def sharpened(clone: RecurrentController) -> RecurrentController:
    """With almost no noise. Logs are often a good policy with noise added."""
    network, out = clone.network, clone.network.actor[1]
    gain = np.where(np.arange(clone.actions.width) < clone.actions.reals, 1, SHARPENING).astype(np.float32)
    changed = out.kernel * gain[:, None], out.bias * gain, network.log_std - np.float32(np.log(SHARPENING))
    return eqx.tree_at(
        lambda x: (x.network.actor[1].kernel, x.network.actor[1].bias, x.network.log_std), clone, changed
    )


class Cloner:
    """Where the models need no history, nor does the clone, and a memory would only copy its own last action."""

    def __init__(self, data: Encoded, blank: RecurrentController) -> None:
        self._data, self._blank = Encoded(data.data), blank
        self._length = 1 if data.history == 1 else max(16, 2 * data.history)

    def fitted(self, training: np.ndarray, held_out: np.ndarray, updates: int, seed: int) -> tuple[Any, np.ndarray]:
        """The weights that were best on the `held_out` steps, and their `surprise` at those."""
        width = self._blank.observations.vector_width + self._blank.actions.width
        rng, rounds = (
            np.random.default_rng([seed, POLICY_STREAM, 1]),
            max(ROUNDS, updates * BATCH_STEPS * width // MOST_ENTRIES),
        )
        per_round = -(-updates // rounds)
        optimiser = optax.chain(
            optax.clip_by_global_norm(10.0), optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, rounds * per_round))
        )

        def descend(carry: tuple[Network, Any], batch: Windows) -> tuple[tuple[Network, Any], None]:
            gradients = jax.grad(lambda network: self._loss_and_surprise(network, batch)[0])(carry[0])
            changes, statistics = optimiser.update(gradients, carry[1])
            return (optax.apply_updates(carry[0], changes), statistics), None

        @jax.jit
        def train(carry: tuple[Network, Any], batches: Windows, held: Windows) -> tuple[Any, ...]:
            carry = jax.lax.scan(descend, carry, batches)[0]
            return carry, self._controller(carry[0]), *self._loss_and_surprise(carry[0], held)

        held = self._windows(held_out[:: self._length * (1 + len(held_out) // MOST_HELD_OUT)])
        carry, results = (self._blank.network, host_zeros(optimiser.init, self._blank.network)), list[Any]()
        for _ in range(rounds):
            firsts = rng.choice(training, (per_round, max(8, BATCH_STEPS // self._length)))
            carry, *result = train(carry, self._windows(firsts), held)
            results = [min([*results, jax.device_get(result)], key=lambda x: np.nan_to_num(x[1], nan=np.inf))]
        ((clone, _, surprises),) = results
        return clone, surprises

    def _windows(self, firsts: np.ndarray) -> Windows:
        data, offsets = self._data, np.arange(self._length)[:, None]
        steps = (firsts[..., None, :] + offsets) % data.data.num_steps
        inputs = data.examples(steps.ravel()).inputs.reshape(*steps.shape, -1).swapaxes(-1, -2)
        observation, action = np.split(inputs, [data.observations.layout.vector_width], -2)
        return Windows(observation, action, ~data.follows[steps] | (offsets == 0))

    def _controller(self, network: Network) -> RecurrentController:
        network = eqx.tree_at(lambda old: old.log_std, network, jnp.maximum(LEAST_LOG_STD, network.log_std))
        if self._length == 1:
            gates, size = network.input_gates, network.recurrent_gates.shape[1]
            keep = np.s_[size : 2 * size]
            network = eqx.tree_at(
                lambda old: (old.input_gates.kernel, old.input_gates.bias, old.recurrent_gates),
                network,
                (gates.kernel.at[keep].set(0), gates.bias.at[keep].set(FORGETTING), jnp.zeros((3 * size, size))),
            )
        return eqx.tree_at(lambda old: old.network, self._blank, network)

    def _loss_and_surprise(self, network: Network, batch: Windows) -> tuple[Array, PerExample]:
        clone = self._controller(network)
        start = clone.initial_state(batch.is_first.shape[1]).latent
        policy = clone.policy(clone.replay(start, batch.observation, batch.is_first), by_column(batch.observation))
        action = by_column(batch.action)
        return -log_likelihood(policy, action).mean(), surprise(policy, action)
