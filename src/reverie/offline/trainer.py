"""Training PPO inside the ensemble."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from reverie.core.compilation import compiled_in_place
from reverie.core.trees import Packed, filled, named_arrays
from reverie.offline.config import OfflineConfig
from reverie.offline.curricula import curriculum, mean_by_level, positive_value_loss
from reverie.offline.ensemble import Ensemble
from reverie.offline.rules import Rules
from reverie.offline.simulator import ModelSimulator
from reverie.ppo.learner import PPO, PPOState
from reverie.ppo.network import RecurrentController
from reverie.runs.loop import Journal, require_finite
from reverie.storage import Stored

POLICY_STREAM = 1
"""Keeps the policy's random numbers apart from those of the fit."""


class Measured(NamedTuple):
    metrics: dict[str, Float[Array, ""]]
    by_model: dict[str, Float[Array, " models"]]
    episodes: Array
    """How many whole episodes ended."""
    total_return: Array


def initial_controller(ensemble: Ensemble, rules: Rules, config: OfflineConfig) -> RecurrentController:
    """It standardises as the models do, and takes no discrete action that the logs never show."""
    layout, survey = rules.observations.layout, ensemble.survey
    rng = np.random.default_rng([config.run.seed, POLICY_STREAM])
    controller = RecurrentController(layout, rules.actions.layout, config.ppo, rng)
    moments = survey.inputs.of(np.s_[: layout.vector_width])
    return eqx.tree_at(lambda old: (old.moments, old.offered), controller, (moments, survey.offered))


class ModelTraining:
    """The `Work` of an offline run."""

    def __init__(self, ensemble: Ensemble, rules: Rules, config: OfflineConfig) -> None:
        self._config, self._ppo = config, PPO(config.ppo)
        levels = curriculum(config.curriculum, ensemble.size)
        simulator = ModelSimulator(ensemble, levels, config.simulation, config.ppo.discount, rules)
        self._simulator = jax.device_put(Packed.of(simulator))
        start_key, self._key = jax.random.split(jax.random.key(config.run.seed ^ 0x5EED))
        controller = initial_controller(ensemble, rules, config)
        self._state = Packed.of(jax.jit(self._ppo.initial_state)(controller, simulator, start_key))
        self._update = compiled_in_place(self._traced_update)

    @property
    def controller(self) -> RecurrentController:
        return self._state.unpack().controller

    def advance(self, journal: Journal) -> None:
        update = journal.steps // self._config.ppo.update_steps
        progress = np.float32(journal.steps / self._config.run.steps)
        self._state, measured = self._update(self._state, self._simulator, progress, self._key, update)
        measured = jax.device_get(measured)
        metrics = {name: float(value) for name, value in measured.metrics.items()}
        require_finite(metrics, update + 1)
        journal.steps += self._config.ppo.update_steps
        for name, values in measured.by_model.items():
            metrics |= {f"models/{name}/{index}": value for index, value in enumerate(values.tolist())}
        journal.average(metrics)
        if episodes := int(measured.episodes):
            mean = float(measured.total_return) / episodes
            for _ in range(episodes):
                journal.average({"imagined/episode_return": mean})
            journal.show_return("imagined", mean)
        journal.display.note_update()

    def totals(self, steps: int) -> dict[str, float]:
        return {"frames": steps, "updates": steps // self._config.ppo.update_steps}

    def snapshot(self) -> dict[str, Mapping[str, np.ndarray]]:
        return {"state": named_arrays(self._state.unpack())}

    def restore(self, stored: Stored) -> None:
        self._state = jax.device_put(Packed.of(filled(self._state.unpack(), stored.group("state"))))

    def _traced_update(
        self,
        packed: Packed[PPOState],
        simulator: Packed[ModelSimulator],
        progress: Array,
        key: PRNGKeyArray,
        count: int,
    ) -> tuple[Packed[PPOState], Measured]:
        models = simulator.unpack()
        state, report = self._ppo.update(packed.unpack(), models, progress, jax.random.fold_in(key, count))
        outcome, info = report.rollout.outcome, report.rollout.outcome.info
        levels = state.play.simulator.curriculum.learn(info.level, report.advantages)
        state = state._replace(play=state.play._replace(simulator=state.play.simulator._replace(curriculum=levels)))

        regrets, steps = mean_by_level(positive_value_loss(report.advantages), info.level, models.ensemble.size)
        by_model = {"score": regrets, "share": steps / info.level.size, **levels.figures()}
        metrics = report.metrics | {
            "imagined/reward": outcome.reward.mean(),
            "imagined/out_of_range": info.out_of_range.mean(),
        }
        ended = outcome.is_last & info.is_whole
        measured = Measured(metrics, by_model, ended.sum(), jnp.sum(ended * report.rollout.episode_return))
        return replace(packed, leaves=jax.tree.leaves(state)), measured
