"""The ensemble as a `Predictor`. Each rollout is in one model, drawn when it begins."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from reverie.core.layers import Activations
from reverie.core.layouts import Observations
from reverie.offline.simulator import Episodes, ModelSimulator
from reverie.worlds.predictor import Forecast

State = tuple[Episodes, Array]


class EnsemblePredictor(eqx.Module):
    simulator: ModelSimulator

    def initial_state(self, batch: int) -> State:
        return self.simulator.started(batch, jax.random.key(0)), jnp.zeros(batch, int)

    def observe(
        self, state: State, action: Activations, observations: Observations, is_first: Array, key: PRNGKeyArray
    ) -> State:
        levels = jax.random.randint(key, is_first.shape, 0, self.simulator.ensemble.size)
        episodes = self.simulator.moved(
            state[0], action, self.simulator.rules.observations.layout.vectors(observations).T
        )
        return episodes._replace(past=episodes.past * ~is_first), levels

    def forecast(self, state: State, action: Activations, key: PRNGKeyArray) -> tuple[State, Forecast]:
        step = self.simulator.predicted(state[0], action, state[1], key)
        encoded = self.simulator.rules.observations.layout.from_vectors(step.episodes.observation.T)
        return (step.episodes, state[1]), Forecast(encoded, step.reward, step.ending)
