"""The causal transformer over (latent, action) tokens, as one masked pass or one cached step at a time."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reverie.core.layers import Activations, Rng, constant, product
from reverie.online.storm.config import StormConfig
from reverie.online.storm.layers import Affine, Hidden, LayerNorm, dropout, uniform

type Tokens = Float[Array, "features time*batch"]
type Positions = Int[Array, "time batch"]
"""How many earlier tokens each token may see. This is also its place in the table of positions."""

EPSILON = 1e-6
FEW_SCORES = 256
"""Up to this many per head, attention is faster along the batch than as a matrix product for each sequence."""


class Cached(NamedTuple):
    """One block's projections of the tokens so far."""

    keys: Float[Array, "features time batch"]
    values: Float[Array, "features time batch"]


def positions_since(is_first: Bool[Array, "time batch"]) -> Positions:
    steps = jnp.arange(len(is_first))[:, None]
    return steps - jax.lax.cummax(jnp.where(is_first, steps, 0))


def visibility(places: Int[Array, " queries"], positions: Positions, keys: int) -> Bool[Array, "queries keys batch"]:
    distance = (places[:, None] - jnp.arange(keys))[..., None]
    return (distance >= 0) & (distance <= positions[:, None])


class Block(eqx.Module):
    query: Float[Array, "width width"]
    key_value: Float[Array, "2*width width"]
    attention_out: Float[Array, "width width"]
    attention_norm: LayerNorm
    feedforward: tuple[Affine, Affine]
    feedforward_norm: LayerNorm
    config: StormConfig = eqx.field(static=True)

    def __init__(self, config: StormConfig, rng: Rng) -> None:
        width, self.config = config.width, config
        self.query, self.key_value, self.attention_out = (uniform(rng, width, n * width, width) for n in (1, 2, 1))
        self.feedforward = Affine(width, 2 * width, rng), Affine(2 * width, width, rng)
        self.attention_norm, self.feedforward_norm = LayerNorm(width), LayerNorm(width)

    def project(self, x: Tokens, batch: int) -> Cached:
        return Cached(*product(self.key_value, x).reshape(2, len(x), -1, batch))

    def __call__(self, x: Tokens, cached: Cached, visible: Array, key: PRNGKeyArray | None) -> Tokens:
        rate, keys = self.config.dropout, [None] * 3 if key is None else jax.random.split(key, 3)
        attended = self._attend(product(self.query, x), cached, visible, keys[0])
        x = self.attention_norm(x + dropout(product(self.attention_out, attended), rate, keys[1]), EPSILON)
        expand, contract = self.feedforward
        return self.feedforward_norm(x + dropout(contract(jax.nn.relu(expand(x))), rate, keys[2]), EPSILON)

    def _attend(self, queries: Tokens, cached: Cached, visible: Array, key: PRNGKeyArray | None) -> Tokens:
        heads = (self.config.heads, self.config.width // self.config.heads, -1, visible.shape[-1])
        q, k, v = (x.reshape(heads) for x in (queries, *cached))
        few = q.shape[2] * k.shape[2] <= FEW_SCORES
        scores = jnp.sum(q[:, :, :, None] * k[:, :, None], 1) if few else jnp.einsum("hdqb,hdkb->hqkb", q, k)
        weights = jax.nn.softmax(jnp.where(visible, scores.astype(jnp.float32) / math.sqrt(heads[1]), -1e30), 2)
        weights = dropout(weights, self.config.dropout, key).astype(v.dtype)
        mixed = jnp.sum(weights[:, None] * v[:, :, None], 3) if few else jnp.einsum("hqkb,hdkb->hdqb", weights, v)
        return mixed.reshape(queries.shape)


class Transformer(eqx.Module):
    stem: Hidden
    stem_out: Float[Array, "width width"]
    stem_norm: LayerNorm
    table: Float[Array, "width positions"]
    table_norm: LayerNorm
    blocks: tuple[Block, ...]

    def __init__(self, token_width: int, positions: int, config: StormConfig, rng: Rng) -> None:
        width = config.width
        self.stem, self.stem_out = Hidden(token_width, width, rng), uniform(rng, width, width, width)
        self.table = rng.standard_normal((width, positions), np.float32) if rng else constant(0, width, positions)  # type: ignore[assignment]
        self.stem_norm, self.table_norm = LayerNorm(width), LayerNorm(width)
        self.blocks = tuple(Block(config, rng) for _ in range(config.layers))

    def __call__(
        self, z: Tokens, actions: Tokens, positions: Positions, outputs: int, key: PRNGKeyArray | None = None
    ) -> tuple[Tokens, list[Cached]]:
        """h at the last `outputs` steps, and the cache of all steps. A key turns dropout on."""
        length, batch = positions.shape
        x, visible, caches = (
            self._embedded(product(self.stem.kernel[:, : len(z)], z), actions, positions),
            visibility(jnp.arange(length), positions, length),
            [],
        )
        for index, block in enumerate(self.blocks):
            caches.append(block.project(x, batch))
            if block is self.blocks[-1]:  # nothing reads its outputs for the earlier steps
                x, visible = x[:, -outputs * batch :], visible[-outputs:]
            x = block(x, caches[-1], visible, None if key is None else jax.random.fold_in(key, index))
        return x, caches

    def step(
        self, caches: list[Cached], place: Int[Array, ""], from_z: Activations, action: Activations, position: Array
    ) -> tuple[Activations, list[Cached]]:
        """h after one more token, which goes into the slot `place` of the caches.

        The token's latent is given as its share of the stem's product.
        """
        x, updated = self._embedded(from_z, action, position), []
        visible = visibility(place[None], position[None], caches[0].keys.shape[1])
        for block, cached in zip(self.blocks, caches, strict=True):
            added = block.project(x, len(position))
            updated.append(jax.tree.map(lambda old, new: old.at[:, place].set(new[:, 0]), cached, added))
            x = block(x, updated[-1], visible, None)
        return x, updated

    def _embedded(self, from_z: Tokens, actions: Tokens, positions: Array) -> Tokens:
        x = from_z + product(self.stem.kernel[:, -len(actions) :], jnp.clip(actions, -1, 1).astype(from_z.dtype))
        x = self.stem(x, known=x)
        places = jax.nn.one_hot(positions.ravel(), self.table.shape[1], dtype=x.dtype, axis=0)
        return self.table_norm(self.stem_norm(product(self.stem_out, x)) + product(self.table, places), EPSILON)


def with_room(caches: list[Cached], steps: int) -> list[Cached]:
    return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, steps), (0, 0))), caches)
