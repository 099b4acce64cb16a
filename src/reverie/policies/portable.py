"""A policy, with its codecs, as one function of plain arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reverie.core.images import Camera
from reverie.core.spaces import Leaf, assemble, leaves
from reverie.policies.jaxprs import drawing_from, evaluated
from reverie.policies.policy import Policy, acted

PILLOW_BITS = 22


def pillow_weights(old: int, new: int) -> np.ndarray:
    """[new, old]: Pillow's bilinear filter, in its own fixed point, so that every pixel comes out the same."""
    scale = old / new
    weights = np.maximum(0, 1 - np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * scale) / max(1, scale))
    return (0.5 + weights / weights.sum(1, keepdims=True) * 2**PILLOW_BITS).astype(np.int32)


def traced_pixels(camera: Camera, frames: Array) -> Array:
    """`Camera.pixels` for a batch."""
    x = frames.astype(jnp.float32).reshape(len(frames), -1)
    x = x if (np.diff(places := camera.places.ravel()) == 1).all() else jnp.take(x, places, 1, mode="clip")
    x = jnp.round((x - camera.black) * camera.gain).clip(0, 255).astype(jnp.int32)
    x = x.reshape(-1, camera.height, camera.width, camera.channels)
    for axis in (2, 1):
        if x.shape[axis] != camera.size:
            sums = jnp.moveaxis(x, axis, -1) @ pillow_weights(x.shape[axis], camera.size).T
            x = jnp.moveaxis(jax.lax.div(sums + 2 ** (PILLOW_BITS - 1), 2**PILLOW_BITS).clip(0, 255), -1, axis)
    return x.astype(jnp.uint8)


def port_name(root: str, leaf: Leaf) -> str:
    return "/".join(map(str, (root, *leaf.path)))


def port_type(leaf: Leaf) -> Any:
    dtype = leaf.space.dtype
    return np.float32 if dtype.kind == "f" else np.uint8 if dtype == np.uint8 else np.int32


class Portable:
    """The recurrent state is one float32 row for each episode, and all random numbers are one uniform vector."""

    def __init__(self, policy: Policy, batch: int) -> None:
        self._policy, self._batch = policy, batch
        self._seen, self._played = (
            list(leaves(policy.observation_space, "observation")),
            list(leaves(policy.action_space, "action")),
        )
        self._blank = jax.eval_shape(lambda: policy.initial_state(batch))
        width = sum(x.size // batch for x in jax.tree.leaves(self._blank))
        shapes = {port_name("observation", leaf): ((batch, *leaf.space.shape), port_type(leaf)) for leaf in self._seen}
        shapes |= {"state": ((batch, width), np.float32), "is_first": ((batch,), bool), "greedy": ((batch,), bool)}
        self.inputs = {name: jax.ShapeDtypeStruct(*form) for name, form in shapes.items()}
        self._jaxpr = jax.make_jaxpr(self._keyed)(jax.random.key(0), *self.inputs.values())
        self.inputs["noise"] = jax.eval_shape(self.noise, jax.random.key(0))
        names = [*(port_name("action", leaf) for leaf in self._played), "next_state"]
        self.outputs = dict(zip(names, self._jaxpr.out_avals, strict=True))

    def __call__(self, *inputs: Array) -> list[Array]:
        used = 0

        def draw(_: None, shape: tuple[int, ...]) -> Array:
            nonlocal used
            used += math.prod(shape)
            return inputs[-1][used - math.prod(shape) : used].reshape(shape)

        return evaluated(self._jaxpr, [None, *inputs[:-1]], drawing_from(draw))

    def noise(self, key: PRNGKeyArray) -> Array:
        """What `Policy.step` draws from `key`."""
        drawn: list[Array] = []

        def draw(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
            drawn.append(jax.random.uniform(key, shape))
            return drawn[-1]

        evaluated(
            self._jaxpr,
            [key, *(jnp.zeros(form.shape, form.dtype) for form in self._jaxpr.in_avals[1:])],
            drawing_from(draw),
        )
        return jnp.concatenate([x.ravel() for x in drawn])

    def _keyed(self, key: PRNGKeyArray, *inputs: Array) -> Sequence[Array]:
        (*seen, flat, is_first, greedy), (observations, actions) = inputs, self._policy.codecs
        batch = assemble(observations.space, {leaf.path: x for leaf, x in zip(self._seen, seen, strict=True)})
        encoded = observations.encode_batch(batch, traced_pixels)
        forms, structure = jax.tree.flatten(self._blank)
        parts = jnp.split(flat.T, np.cumsum([form.size // self._batch for form in forms[:-1]]))
        state = jax.tree.unflatten(
            structure, [x.reshape(f.shape).astype(f.dtype) for x, f in zip(parts, forms, strict=True)]
        )
        state = acted(self._policy.controller, state, encoded, is_first, key, 0, greedy)
        played = actions.from_vectors(state.action.T)
        flat = jnp.concatenate([x.reshape(-1, self._batch).astype(jnp.float32) for x in jax.tree.leaves(state)]).T
        return *(leaf.of(played).astype(port_type(leaf)) for leaf in self._played), flat
