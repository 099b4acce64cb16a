"""STORM's world model as a `Predictor`."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from reverie.core.distributions import SymlogTwoHot
from reverie.core.layers import Activations, sigmoid
from reverie.core.layouts import Observations
from reverie.online.storm.agent import History
from reverie.online.storm.model import NormStatistics, Storm
from reverie.worlds.predictor import Forecast


class StormPredictor(eqx.Module):
    """Its history holds sampled latents."""

    model: Storm
    statistics: NormStatistics

    def initial_state(self, batch: int) -> History:
        return History.empty(self.model, batch)

    def observe(
        self, state: History, action: Activations, observations: Observations, is_first: Array, key: PRNGKeyArray
    ) -> History:
        return state.pushed(
            self.model.sampled(self.model.encode(observations, self.statistics)[0], key), action, is_first
        )

    def forecast(self, state: History, action: Activations, key: PRNGKeyArray) -> tuple[History, Forecast]:
        model, state = self.model, state.pushed(state.latents[-1], action, jnp.zeros(action.shape[1], bool))
        h = state.summary(model, state.past)
        z = model.sampled(model.prior(h), key)
        observations = model.vector_decoder.predict(z) if model.vector_decoder else {}
        if model.image_decoder:
            pixels, _ = model.image_decoder(z, self.statistics.decoder)
            observations["image"] = jnp.rint(255 * pixels.clip(0, 1)).astype(jnp.uint8)
        forecast = Forecast(observations, SymlogTwoHot(model.reward(h)).mean(), sigmoid(model.termination(h)[0]))
        return state._replace(latents=state.latents.at[-1].set(z)), forecast
