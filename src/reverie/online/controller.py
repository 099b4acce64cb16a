"""Acting: filter the observation, then sample the actor. Training and saved policies share this code."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from reverie.core.codecs import Observations
from reverie.online.agent import Actor
from reverie.online.world_model import WorldModel
from reverie.policies.policy import PolicyState


class LatentController(eqx.Module):
    """The parts of an agent that act."""

    model: WorldModel[Any]
    actor: Actor

    def initial_state(self, batch: int) -> PolicyState:
        return PolicyState(self.model.initial_state(batch), jnp.zeros((self.actor.layout.width, batch)))

    def act(
        self,
        state: PolicyState,
        observations: Observations,
        is_first: Bool[Array, " batch"],
        key: PRNGKeyArray,
        greedy: bool = False,
    ) -> PolicyState:
        model_key, actor_key = jax.random.split(key)
        latent = self.model.observe(state.latent, state.action, observations, is_first, model_key)
        policy = self.actor(self.model.features(latent))
        return PolicyState(latent, policy.mode() if greedy else policy.sample(actor_key))

    def memory(self, latent: Any) -> dict[str, Array]:
        return self.model.memory(latent)
