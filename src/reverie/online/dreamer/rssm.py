"""The recurrent state-space model: a block GRU with a categorical prior and posterior."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.core.distributions import UNIFORM_MIX, Categorical
from reverie.core.layers import (
    Activations,
    Dense,
    Head,
    Linear,
    NormAct,
    Pieces,
    Rng,
    add_bias,
    block_product,
    by_column,
    by_time,
    constant,
    initial_kernel,
    product,
    sigmoid,
)
from reverie.core.loops import scan
from reverie.online.dreamer.config import DreamerConfig


class Latent(NamedTuple):
    h: Activations
    z: Activations


class Core(eqx.Module):
    """h' = Core(h, z, a)."""

    from_h: Dense
    from_z: Dense
    from_action: Dense
    hidden: Pieces
    """Each block reads its own slice of h (the first piece) and all three projections (the second)."""
    hidden_bias: Array
    hidden_norm: NormAct
    gates: Float[Array, "blocks outputs inputs"]
    """Each block's outputs are its share of the reset gate, the candidate and the update gate."""
    gate_bias: Float[Array, "blocks outputs"]

    def __init__(self, action_width: int, config: DreamerConfig, rng: Rng) -> None:
        size, width, blocks = config.recurrent_size, config.width, config.blocks
        block = size // blocks
        self.from_h = Dense(size, width, rng)
        self.from_z = Dense(config.latents * config.classes, width, rng)
        self.from_action = Dense(action_width, width, rng)
        fan_in = size + blocks * 3 * width  # the whole input of a block layer counts
        shapes = (blocks, block, block), (size, 3 * width)
        self.hidden = Pieces(tuple(initial_kernel(rng, shape, fan_in) for shape in shapes))
        self.hidden_bias = constant(0, size)
        self.hidden_norm = NormAct(size)
        self.gates = initial_kernel(rng, (blocks, 3 * block, block), size)
        self.gate_bias = constant(0, blocks, 3 * block)

    def embed_action(self, action: Activations, dtype: jax.typing.DTypeLike) -> Activations:
        return self.from_action(jnp.clip(action, -1, 1).astype(dtype))

    def __call__(self, state: Latent, embedded_action: Activations) -> Activations:
        h = state.h
        own, shared = self.hidden.parts
        inputs = jnp.concatenate([self.from_h(h), self.from_z(state.z), embedded_action])
        y = self.hidden_norm(add_bias(block_product(own, h) + product(shared, inputs), self.hidden_bias))
        by_block = (len(self.gates), -1, h.shape[-1])
        reset, candidate, update = jnp.split(add_bias(product(self.gates, y.reshape(by_block)), self.gate_bias), 3, 1)
        update = sigmoid(update - 1)
        return (update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h.reshape(by_block)).reshape(h.shape)


class Posterior(eqx.Module):
    """The logits of q(z | h, e). The embedding's share of the first layer is computed apart, outside the scan."""

    kernel: Pieces
    bias: Array
    norm: NormAct
    out: Linear

    def __init__(self, embedding_width: int, config: DreamerConfig, rng: Rng) -> None:
        inputs = (config.recurrent_size, embedding_width)
        self.kernel = Pieces(tuple(initial_kernel(rng, (config.width, size), sum(inputs)) for size in inputs))
        self.bias = constant(0, config.width)
        self.norm = NormAct(config.width)
        self.out = Linear(config.width, config.latents * config.classes, rng)

    def evidence(self, embedding: Activations) -> Activations:
        return add_bias(product(self.kernel.parts[1], embedding), self.bias)

    def __call__(self, h: Activations, evidence: Activations) -> Activations:
        return self.out(self.norm(product(self.kernel.parts[0], h) + evidence))


class RSSM(eqx.Module):
    core: Core
    prior: Head
    posterior: Posterior
    classes: int = eqx.field(static=True)

    def __init__(self, embedding_width: int, action_width: int, config: DreamerConfig, rng: Rng) -> None:
        self.core = Core(action_width, config, rng)
        self.prior = Head(config.recurrent_size, config.width, 2, config.latents * config.classes, rng)
        self.posterior = Posterior(embedding_width, config, rng)
        self.classes = config.classes

    def distribution(self, logits: Activations) -> Categorical:
        return Categorical(logits, self.classes, UNIFORM_MIX)

    def advance(self, state: Latent, action: Activations) -> Activations:
        return self.core(state, self.core.embed_action(action, state.h.dtype))

    def imagine(self, state: Latent, action: Activations, key: PRNGKeyArray) -> Latent:
        h = self.advance(state, action)
        return Latent(h, self.distribution(self.prior(h)).sample(key).astype(h.dtype))

    def filter(
        self,
        state: Latent,
        actions: Float[Array, "features time*batch"],
        embeddings: Float[Array, "features time*batch"],
        is_first: Bool[Array, "time batch"],
        key: PRNGKeyArray,
    ) -> tuple[Latent, Activations]:
        """The posterior state and logits at every step, given the action that led to it. Columns are time-major."""
        length, dtype = len(is_first), state.h.dtype

        # Keeping every intermediate for the backward pass costs more than repeating all but the dense products.
        @partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
        def step(state: Latent, row: tuple[Array, ...]) -> tuple[Latent, tuple[Latent, Activations]]:
            action, evidence, is_first, uniform = row
            h = self.core(jax.tree.map(lambda x: jnp.where(is_first, 0, x), state), action)
            logits = self.posterior(h, evidence)
            posterior = self.distribution(logits)
            z = posterior.straight_through(posterior.sample_with(uniform))
            state = Latent(h, z.astype(dtype))
            return state, (state, logits)

        inputs = self.core.embed_action(actions * ~is_first.ravel(), dtype), self.posterior.evidence(embeddings)
        rows = [by_time(x, length) for x in inputs]
        uniforms = jax.random.uniform(key, (length, len(state.z) // self.classes, is_first.shape[1]))
        _, outputs = scan(step, state, (*rows, is_first, uniforms))
        return jax.tree.map(by_column, outputs)
