"""Acting: filter the observation, then sample the actor. Training and saved policies share this code."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from reverie.core.layouts import ObservationLayout, Observations
from reverie.online.world_model import WorldModel
from reverie.policies.policy import PolicyState


class LatentController(eqx.Module):
    """The parts of an agent that act."""

    model: WorldModel[Any]
    actor: Any
    layout: ObservationLayout = eqx.field(static=True)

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
        policy = self.actor(self.model.features(latent), allowed=self.layout.allowed(observations))
        return PolicyState(latent, policy.choose(actor_key, greedy))

    def memory(self, latent: Any) -> dict[str, Array]:
        return self.model.memory(latent)
