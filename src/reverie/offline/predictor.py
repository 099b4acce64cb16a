"""The ensemble as a `Predictor`. Each rollout is in one model, drawn when it begins."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from reverie.core.layers import Activations
from reverie.core.layouts import Observations
from reverie.offline.simulator import ModelSimulator
from reverie.worlds.predictor import Forecast

State = tuple[Activations, Array]


class EnsemblePredictor(eqx.Module):
    simulator: ModelSimulator

    def initial_state(self, batch: int) -> State:
        return jnp.zeros((self.simulator.rules.observations.layout.vector_width, batch)), jnp.zeros(batch, int)

    def observe(
        self, state: State, action: Activations, observations: Observations, is_first: Array, key: PRNGKeyArray
    ) -> State:
        levels = jax.random.randint(key, is_first.shape, 0, self.simulator.ensemble.size)
        return self.simulator.rules.observations.layout.vectors(observations).T, levels

    def forecast(self, state: State, action: Activations, key: PRNGKeyArray) -> tuple[State, Forecast]:
        observation, reward, ending, _ = self.simulator.predicted(state[0], action, state[1], key)
        encoded = self.simulator.rules.observations.layout.from_vectors(observation.T)
        return (observation, state[1]), Forecast(encoded, reward, ending)
