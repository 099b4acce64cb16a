"""DreamerV3's networks as one `WorldModel`, which is also a `Predictor`."""

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from reverie.core.distributions import Categorical, PerExample, TwoHot, one_hot, split_kl
from reverie.core.layers import Activations, Head, Rng, first_products, sigmoid
from reverie.core.layouts import Observations
from reverie.core.sharding import by_row
from reverie.online.config import Reach
from reverie.online.dreamer.config import DreamerConfig
from reverie.online.dreamer.decoder import ImageDecoder
from reverie.online.dreamer.encoder import Encoder
from reverie.online.dreamer.rssm import RSSM, Latent
from reverie.online.replay import Sequences
from reverie.online.vectors import VectorDecoder
from reverie.online.world_model import Fit, Outcome, Task
from reverie.worlds.predictor import Forecast


def kl_losses(posterior: Categorical, prior: Categorical, free_nats: float) -> tuple[PerExample, PerExample]:
    """The dynamics and the representation loss. Their floor applies to each step's sum over the latents."""
    dynamics, representation = split_kl(posterior, prior)
    return jnp.maximum(free_nats, dynamics), jnp.maximum(free_nats, representation)


class Dreamer(eqx.Module):
    encoder: Encoder
    rssm: RSSM
    vector_decoder: VectorDecoder | None
    image_decoder: ImageDecoder | None
    reward: Head
    continuation: Head
    config: DreamerConfig = eqx.field(static=True)
    task: Task = eqx.field(static=True)

    def __init__(self, task: Task, config: DreamerConfig, rng: Rng, example: Observations) -> None:
        self.task, self.config = task, config
        layout, features = task.observations, config.recurrent_size + config.latents * config.classes
        self.encoder = Encoder(layout, config, rng)
        self.rssm = RSSM(self.encoder.width, task.actions.width, config, rng)
        self.vector_decoder = (
            VectorDecoder(layout, features, config.width, config.depth, rng) if layout.vector_width else None
        )
        self.image_decoder = ImageDecoder(layout.image, config, rng, example.get("image")) if layout.image else None
        self.reward = Head(features, config.width, 1, config.reward_bins, rng, scale=0.0)
        self.continuation = Head(features, config.width, 1, 1, rng)

    def initial_state(self, batch: int) -> Latent:
        sizes = (self.config.recurrent_size, self.config.latents * self.config.classes)
        return Latent(*(jnp.zeros((size, batch), self.task.precision) for size in sizes))

    def features(self, state: Latent) -> Activations:
        return jnp.concatenate(state)

    def observe(
        self, state: Latent, action: Activations, observations: Observations, is_first: Array, key: PRNGKeyArray
    ) -> Latent:
        embedding = self.encoder(observations, self.task.precision)
        return self.rssm.filter(state, action, embedding, is_first[None], key)[0]

    def memory(self, state: Latent) -> dict[str, Array]:
        classes = state.z.reshape(self.config.latents, self.config.classes, -1).argmax(1)
        return {"h": state.h.T, "z": classes.T.astype(jnp.uint8)}

    def fit(self, batch: Sequences, key: PRNGKeyArray) -> Fit[Latent]:
        config = self.config
        steps = by_row(batch.steps)
        actions = batch.previous_actions.reshape(len(steps.reward), -1).T
        h = batch.memory["h"].T
        start = Latent(h, one_hot(batch.memory["z"].T, config.classes).astype(h.dtype))
        embeddings = self.encoder(steps.observation, self.task.precision)
        states, logits = self.rssm.filter(start, actions, embeddings, batch.steps.is_first, key)

        features = self.features(states)
        posterior, prior = self.rssm.distribution(logits), self.rssm.distribution(self.rssm.prior(states.h))
        dynamics, representation = kl_losses(posterior, prior, config.free_nats)
        reward, continue_logit = self._predict(features)
        continues = self.task.discount * (1 - steps.is_terminal)
        weighted = {
            "dynamics": (config.dynamics_weight, dynamics),
            "representation": (config.representation_weight, representation),
            "reward": (1.0, reward.loss(steps.reward)),
            "continue": (1.0, optax.sigmoid_binary_cross_entropy(continue_logit, continues)),
        }
        if self.vector_decoder:
            for name, loss in self.vector_decoder.losses(features, steps.observation).items():
                weighted[f"decoder/{name}"] = (config.vector_weight, loss)
        if self.image_decoder:
            weighted["pixels"] = (1.0, self.image_decoder.loss(states, steps.observation, config.pixel_loss))

        metrics = {f"loss/{name}": loss.mean() for name, (_, loss) in weighted.items()}
        metrics["model/prior_kl"] = posterior.kl(prior).mean()
        metrics["model/prior_entropy"] = prior.entropy().mean()
        total = jnp.stack([weight * loss.mean() for weight, loss in weighted.values()]).sum()
        return Fit(total, states, metrics)

    def imagine(self, state: Latent, action: Activations, key: PRNGKeyArray) -> Latent:
        return self.rssm.imagine(state, action, key)

    def outcome(self, state: Latent) -> Outcome:
        reward, continue_logit = self._predict(self.features(state))
        return Outcome(reward.mean(), sigmoid(continue_logit))

    def forecast(self, state: Latent, action: Activations, key: PRNGKeyArray) -> tuple[Latent, Forecast]:
        state = self.imagine(state, action, key)
        observations = self.vector_decoder.predict(self.features(state)) if self.vector_decoder else {}
        if self.image_decoder:
            observations["image"] = jnp.rint(255 * sigmoid(self.image_decoder(state))).astype(jnp.uint8)
        reward, discount = self.outcome(state)
        return state, Forecast(observations, reward, jnp.clip(1 - discount / (self.task.discount or 1), 0, 1))

    def transition(
        self, state: Latent, action: Activations, next_state: Latent, reach: Reach
    ) -> tuple[PerExample, PerExample]:
        h = self.rssm.advance(state, action) if reach == "transition" else next_state.h
        prior = self.rssm.distribution(self.rssm.prior(h))
        return prior.log_prob(next_state.z), prior.entropy()

    def _predict(self, features: Activations) -> tuple[TwoHot, PerExample]:
        reward, continuation = first_products([self.reward.trunk, self.continuation.trunk], features)
        return TwoHot(self.reward(features, reward)), self.continuation(features, continuation)[0]
