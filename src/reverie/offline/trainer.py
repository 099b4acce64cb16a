"""Training PPO inside the ensemble."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reverie.core.cohorts import shared_update
from reverie.core.distributions import Joint
from reverie.core.guards import Measurements, if_finite
from reverie.core.layers import by_column
from reverie.core.trees import Packed, filled, named_arrays
from reverie.offline.cloning import blank_controller, departure
from reverie.offline.config import OfflineConfig
from reverie.offline.curricula import curriculum, mean_by_level, positive_value_loss
from reverie.offline.rules import Rules
from reverie.offline.selection import Selection
from reverie.offline.simulator import ModelSimulator
from reverie.offline.storage import Fitted
from reverie.offline.support import Support
from reverie.ppo.learner import PPO, Batch, PPOState
from reverie.ppo.network import RecurrentController
from reverie.runs.journal import Journal
from reverie.storage import Group, Stored


def tethered(support: Support, weight: float, policy: Joint, batch: Batch) -> Array:
    logged = support.clone.policy(by_column(batch.info.memory), by_column(batch.observation))
    return weight * departure(policy, logged).mean()


def updated(
    ppo: PPO,
    tether: float,
    packed: Packed[PPOState],
    simulator: Packed[ModelSimulator],
    progress: Array,
    key: PRNGKeyArray,
    count: int,
) -> tuple[Packed[PPOState], Measurements, Array]:
    """Also returns how many whole episodes ended, and the sum of their returns."""
    models = simulator.unpack()
    penalty = partial(tethered, models.support, tether) if models.support and tether else None
    state, report = ppo.update(packed.unpack(), models, progress, jax.random.fold_in(key, count), penalty)
    outcome, info = report.rollout.outcome, report.rollout.outcome.info
    levels = state.play.simulator.curriculum.learn(info.level, report.advantages)
    state = state._replace(play=state.play._replace(simulator=state.play.simulator._replace(curriculum=levels)))

    regrets, steps = mean_by_level(positive_value_loss(report.advantages), info.level, models.ensemble.size)
    by_model = {"score": regrets, "share": steps / info.level.size, **levels.figures()}
    metrics = report.metrics | {
        "imagined/reward": outcome.reward.mean(),
        "imagined/out_of_range": info.out_of_range.mean(),
        "imagined/unsupported": info.unsupported.mean(),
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

    def __init__(self, fitted: Fitted, rules: Rules, selection: Selection, config: OfflineConfig) -> None:
        self._config, self._ppo, self._selection = config, PPO(config.ppo), selection
        (ensemble, limits), safety = fitted.training, config.safety
        simulator = ModelSimulator(
            *(ensemble, curriculum(config.curriculum, ensemble.size), config.simulation, config.ppo.discount, rules),
            support=Support(fitted.clone, limits) if safety.caution or safety.tether else None,
            noise_share=selection.judges.noise_share,
            caution=safety.caution,
        )
        self._simulator = jax.device_put(Packed.of(simulator))
        start_key, self._key = jax.random.split(jax.random.key(config.run.seed ^ 0x5EED))
        controller = fitted.clone
        if safety.start_from == "scratch":
            controller = blank_controller(rules, ensemble.survey, config.ppo, config.run.seed)
        self._state = Packed.of(
            jax.jit(PPO.initial_state, static_argnums=0)(self._ppo, controller, simulator, start_key)
        )
        self._update = shared_update(updated, self._ppo, safety.tether)

    @property
    def controller(self) -> RecurrentController:
        """The policy that would be delivered now."""
        return self._selection.standing.leader if self._config.safety.deliver == "best" else self._latest()

    def advance(self, journal: Journal) -> None:
        if not journal.steps:
            self._select(journal)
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
        self._select(journal)

    def conclude(self, journal: Journal) -> None:
        leader = self._selection.standing.number
        self._select(journal, is_last=True)
        if self._selection.standing.number != leader:
            journal.position.evaluated_at = 0  # a real return at this step was another policy's
        self._selection.conclude(journal)

    def is_busy(self, steps: int) -> bool:
        return False

    def tidy(self) -> None:
        """A snapshot is all in the checkpoint."""

    def totals(self, steps: int) -> dict[str, float]:
        return {"frames": steps, "updates": steps // self._config.ppo.update_steps}

    def snapshot(self) -> dict[str, Group]:
        return {"state": named_arrays(self._state.unpack()), "standing": named_arrays(self._selection.standing)}

    def restore(self, stored: Stored) -> None:
        self._state = jax.device_put(Packed.of(filled(self._state.unpack(), stored.group("state"))))
        self._selection.standing = filled(self._selection.standing, stored.group("standing"))

    def _latest(self) -> RecurrentController:
        return self._state.unpack().controller

    def _select(self, journal: Journal, is_last: bool = False) -> None:
        with journal.timing("judge"):
            self._selection.attend(self._latest, journal, is_last)
