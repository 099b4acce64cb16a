"""Training PPO inside the ensemble."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reverie.core.cohorts import shared_update
from reverie.core.guards import Measurements, if_finite
from reverie.core.trees import Packed, filled, named_arrays
from reverie.offline.config import OfflineConfig
from reverie.offline.curricula import curriculum, mean_by_level, positive_value_loss
from reverie.offline.ensemble import Ensemble
from reverie.offline.rules import Rules
from reverie.offline.simulator import ModelSimulator
from reverie.ppo.learner import PPO, PPOState
from reverie.ppo.network import RecurrentController
from reverie.runs.journal import Journal
from reverie.storage import Group, Stored

POLICY_STREAM = 1
"""Keeps the policy's random numbers apart from those of the fit."""


def initial_controller(ensemble: Ensemble, rules: Rules, config: OfflineConfig) -> RecurrentController:
    """It standardises as the models do, and takes no discrete action that the logs never show."""
    layout, survey = rules.observations.layout, ensemble.survey
    rng = np.random.default_rng([config.run.seed, POLICY_STREAM])
    controller = RecurrentController(layout, rules.actions.layout, config.ppo, rng)
    moments = survey.inputs.of(np.s_[: layout.vector_width])
    return eqx.tree_at(lambda old: (old.moments, old.offered), controller, (moments, survey.offered))


def updated(
    ppo: PPO,
    packed: Packed[PPOState],
    simulator: Packed[ModelSimulator],
    progress: Array,
    key: PRNGKeyArray,
    count: int,
) -> tuple[Packed[PPOState], Measurements, Array]:
    """Also returns how many whole episodes ended, and the sum of their returns."""
    models = simulator.unpack()
    state, report = ppo.update(packed.unpack(), models, progress, jax.random.fold_in(key, count))
    outcome, info = report.rollout.outcome, report.rollout.outcome.info
    levels = state.play.simulator.curriculum.learn(info.level, report.advantages)
    state = state._replace(play=state.play._replace(simulator=state.play.simulator._replace(curriculum=levels)))

    regrets, steps = mean_by_level(positive_value_loss(report.advantages), info.level, models.ensemble.size)
    by_model = {"score": regrets, "share": steps / info.level.size, **levels.figures()}
    metrics = report.metrics | {
        "imagined/reward": outcome.reward.mean(),
        "imagined/out_of_range": info.out_of_range.mean(),
    }
    metrics |= {f"models/{name}/{index}": x for name, values in by_model.items() for index, x in enumerate(values)}
    ended = outcome.is_last & info.is_whole
    leaves, measured = if_finite(jax.tree.leaves(state), packed.leaves, metrics)
    return (
        replace(packed, leaves=leaves),
        measured,
        jnp.stack([ended.sum(), jnp.sum(ended * report.rollout.episode_return)]),
    )


class ModelTraining:
    """The `Work` of an offline run."""

    def __init__(self, ensemble: Ensemble, rules: Rules, config: OfflineConfig) -> None:
        self._config, self._ppo = config, PPO(config.ppo)
        levels = curriculum(config.curriculum, ensemble.size)
        simulator = ModelSimulator(ensemble, levels, config.simulation, config.ppo.discount, rules)
        self._simulator = jax.device_put(Packed.of(simulator))
        start_key, self._key = jax.random.split(jax.random.key(config.run.seed ^ 0x5EED))
        controller = initial_controller(ensemble, rules, config)
        self._state = Packed.of(
            jax.jit(PPO.initial_state, static_argnums=0)(self._ppo, controller, simulator, start_key)
        )
        self._update = shared_update(updated, self._ppo)

    @property
    def controller(self) -> RecurrentController:
        return self._state.unpack().controller

    def advance(self, journal: Journal) -> None:
        update = journal.steps // self._config.ppo.update_steps
        progress = np.float32(journal.steps / self._config.run.steps)
        with journal.timing("update"):
            self._state, measured, ended = self._update(self._state, self._simulator, progress, self._key, update)
            journal.learned(measured)
            journal.steps += self._config.ppo.update_steps
            episodes, total = ended.tolist()
        if episodes and np.isfinite(total):
            journal.average({"imagined/episode_return": total / episodes}, episodes)
            journal.show_return("imagined", total / episodes)

    def is_busy(self, steps: int) -> bool:
        return False

    def tidy(self) -> None:
        """A snapshot is all in the checkpoint."""

    def totals(self, steps: int) -> dict[str, float]:
        return {"frames": steps, "updates": steps // self._config.ppo.update_steps}

    def snapshot(self) -> dict[str, Group]:
        return {"state": named_arrays(self._state.unpack())}

    def restore(self, stored: Stored) -> None:
        self._state = jax.device_put(Packed.of(filled(self._state.unpack(), stored.group("state"))))
