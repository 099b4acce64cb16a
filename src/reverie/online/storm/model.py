"""STORM's world model and its loss."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reverie.core.distributions import UNIFORM_MIX, Categorical, PerExample, SymlogTwoHot, split_kl
from reverie.core.layers import MLP, Activations, Rng
from reverie.core.layouts import Observations
from reverie.core.sharding import by_row
from reverie.online.replay import Sequences
from reverie.online.storm import images
from reverie.online.storm.config import StormConfig
from reverie.online.storm.images import ImageDecoder, ImageEncoder, Statistics
from reverie.online.storm.layers import Affine, Head
from reverie.online.storm.transformer import Positions, Transformer, positions_since
from reverie.online.vectors import VectorDecoder, vector_inputs
from reverie.online.world_model import Task


class NormStatistics(NamedTuple):
    """Those of the batch norms. Both lists are empty if there is no image."""

    encoder: list[Statistics]
    decoder: list[Statistics]


class Window(NamedTuple):
    """Replayed steps in STORM's alignment: row t holds o_t, a_t and what a_t led to. Columns are time-major."""

    observations: Observations
    actions: Activations
    rewards: PerExample
    terminal: Bool[Array, " time*batch"]
    is_first: Bool[Array, "time+1 batch"]

    @classmethod
    def of(cls, batch: Sequences, observed: int) -> Window:
        """All of `batch` but its last step, with the observations of its first `observed` steps."""
        steps = batch.steps
        observations = by_row(jax.tree.map(lambda x: x[:observed], steps.observation))
        actions = batch.previous_actions[1:].reshape(steps.reward[1:].size, -1).T
        return cls(observations, actions, steps.reward[1:].ravel(), steps.is_terminal[1:].ravel(), steps.is_first)


def start_as_hash(encoder: ImageEncoder, posterior: Affine, decoder: ImageDecoder) -> None:
    """Rescale initial weights, in place.

    The decoder learns the commonest object first. At a high rate the encoder then learns to ignore the others, as
    noise, before the decoder has found them. So the first latents depend sharply on the whole image, the encoder
    moves slowly (under batch norm, larger weights change only that), and the decoder starts with little to undo.
    """
    posterior.kernel[:] = 10 * (posterior.kernel - posterior.kernel.mean(1, keepdims=True))
    for weights, factor in (
        *((kernel, 30) for kernel in encoder.kernels),
        (decoder.kernels[-1], 0.05),
        (decoder.bias, 0),
    ):
        weights *= factor


class Storm(eqx.Module):
    vector_encoder: MLP | None
    image_encoder: ImageEncoder | None
    posterior: Affine
    vector_decoder: VectorDecoder | None
    image_decoder: ImageDecoder | None
    transformer: Transformer
    prior: Affine
    reward: Head
    termination: Head
    config: StormConfig = eqx.field(static=True)
    task: Task = eqx.field(static=True)

    def __init__(self, task: Task, config: StormConfig, positions: int, rng: Rng) -> None:
        self.task, self.config = task, config
        layout, width, depth, base = task.observations, config.width, config.depth, config.conv_channels
        latent, embedding = config.latents * config.classes, 0
        self.vector_encoder = self.vector_decoder = self.image_encoder = self.image_decoder = None
        if layout.vector_width:
            self.vector_encoder = MLP(layout.vector_width, width, depth, rng)
            self.vector_decoder = VectorDecoder(layout, latent, width, depth, rng)
            embedding += width
        if layout.image:
            self.image_encoder = ImageEncoder(layout.image[2], base, rng)
            self.image_decoder = ImageDecoder(layout.image, latent, base, rng)
            embedding += images.embedding_width(layout.image, base)
        self.posterior, self.prior = Affine(embedding, latent, rng), Affine(width, latent, rng)
        self.transformer = Transformer(latent + task.actions.width, positions, config, rng)
        self.reward = Head(width, width, depth, config.reward_bins, rng)
        self.termination = Head(width, width, depth, 1, rng)
        if config.start_as_hash and self.image_encoder and self.image_decoder:
            start_as_hash(self.image_encoder, self.posterior, self.image_decoder)

    def initial_statistics(self) -> NormStatistics:
        parts = (self.image_encoder, self.image_decoder)
        return NormStatistics(*(images.initial_statistics(part.norms) if part else [] for part in parts))

    def distribution(self, logits: Activations) -> Categorical:
        return Categorical(logits, self.config.classes, UNIFORM_MIX)

    def sampled(self, logits: Activations, key: PRNGKeyArray) -> Activations:
        """A latent, with the straight-through gradient."""
        distribution = self.distribution(logits)
        return distribution.straight_through(distribution.sample(key)).astype(self.task.precision)

    def encode(
        self, observations: Observations, running: NormStatistics | None
    ) -> tuple[Activations, list[Statistics]]:
        """The logits of q(z | o). Without `running` statistics, the batch's are used and returned."""
        dtype, parts = self.task.precision, []
        measured: list[Statistics] = []
        if self.vector_encoder:
            parts.append(self.vector_encoder(vector_inputs(observations, self.task.observations).astype(dtype)))
        if self.image_encoder:
            embedding, measured = self.image_encoder(observations["image"], dtype, running.encoder if running else None)
            parts.append(embedding)
        return self.posterior(jnp.concatenate(parts)), measured

    def positions(self, is_first: Bool[Array, "time batch"]) -> Positions:
        return positions_since(jnp.asarray(is_first) & self.config.separate_episodes)

    def fit(
        self, batch: Sequences, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], tuple[NormStatistics, Activations, dict[str, Array]]]:
        """The loss, the batch's statistics, the actor's view of all steps but the first and the last, and metrics."""
        config, (length, size) = self.config, batch.steps.reward[1:].shape
        window, (latent_key, dropout_key) = Window.of(batch, length), jax.random.split(key)
        logits, encoder_statistics = self.encode(window.observations, None)
        z = self.sampled(logits, latent_key)
        h, _ = self.transformer(z, window.actions, self.positions(window.is_first[:-1]), length, dropout_key)

        # An episode's final observation is followed by a reset, which nothing should learn to predict.
        followed = ~(window.is_first[1:].ravel() & config.separate_episodes)

        def mean(losses: PerExample) -> Array:
            weights = followed[: len(losses)]
            return jnp.sum(weights * losses) / jnp.maximum(1, weights.sum())

        posterior, prior = self.distribution(logits[:, size:]), self.distribution(self.prior(h[:, :-size]))
        dynamics, representation = map(mean, split_kl(posterior, prior))
        weighted = {
            "dynamics": (config.dynamics_weight, jnp.maximum(config.free_nats, dynamics)),
            "representation": (config.representation_weight, jnp.maximum(config.free_nats, representation)),
            "reward": (1.0, mean(SymlogTwoHot(self.reward(h)).loss(window.rewards))),
            "termination": (1.0, mean(optax.sigmoid_binary_cross_entropy(self.termination(h)[0], window.terminal))),
        }
        decoder_statistics: list[Statistics] = []
        if self.vector_decoder:
            for name, loss in self.vector_decoder.losses(z, window.observations).items():
                weighted[f"decoder/{name}"] = (config.vector_weight, loss.mean())
        if self.image_decoder:
            pixels, decoder_statistics = self.image_decoder(z)
            weighted["pixels"] = (
                1.0,
                jnp.sum((pixels - window.observations["image"] / 255) ** 2) / z.shape[1],
            )

        metrics = {f"loss/{name}": loss for name, (_, loss) in weighted.items()}
        metrics |= {"model/prior_kl": dynamics, "model/prior_entropy": prior.entropy().mean()}
        metrics["model/below_free_nats"] = (dynamics < config.free_nats).astype(float)
        metrics["loss/world_model"] = jnp.stack([weight * loss for weight, loss in weighted.values()]).sum()
        features = jnp.concatenate([z[:, size:], jnp.where(followed, h, 0)[:, :-size]])
        return metrics["loss/world_model"], (NormStatistics(encoder_statistics, decoder_statistics), features, metrics)
