"""Fitting all models at once, each from its own weights and in its own order of the data."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from reverie.core.compilation import compiled_in_place
from reverie.core.trees import host_zeros, stacked
from reverie.data.dataset import take
from reverie.errors import ReverieError
from reverie.offline.cloning import Cloner, blank_controller
from reverie.offline.config import EnsembleConfig
from reverie.offline.ensemble import Ensemble, Errors, Model
from reverie.offline.examples import Encoded, Examples
from reverie.offline.support import Limits, disagreement
from reverie.offline.survey import Survey, survey_of
from reverie.ppo.config import PPOConfig
from reverie.ppo.network import RecurrentController

ROUNDS = 12
"""The fit pauses at least this often, to measure the held-out errors and keep each model's best weights."""
KEPT_HELD_OUT = 5000
LONGEST_ROUND = 500
TABLE_ENTRIES = 1 << 21
"""The most inputs that are encoded at a time. Of larger data, each round draws a fresh sample."""


class FitState(NamedTuple):
    """Every array but `updates` has a first axis over the models."""

    models: Model
    optimiser: optax.OptState
    best: Model
    errors: Errors
    """Those of `best`."""
    updates: Array


class Panel(NamedTuple):
    """Some of the models, and how far they may be trusted."""

    ensemble: Ensemble
    limits: Limits


class Fitter:
    """Of the models that it fits, the last `judges` are held out of the policy's training."""

    def __init__(self, data: Encoded, config: EnsembleConfig, seed: int, judges_only: bool = False) -> None:
        self._data, self._config, self._seed = data, config, seed
        rng = np.random.default_rng(seed)
        self.survey = survey_of(data, rng)
        self._training, held_out = self._split = data.split(config.held_out, rng)
        self._held_out = jax.device_put(data.examples(held_out))
        self.held_out = data.data.only(held_out[:KEPT_HELD_OUT])
        """Steps that no model trains on, for measuring their errors later."""
        self._table_rows = max(16 * config.model_batch_size, TABLE_ENTRIES // len(self.survey.inputs.mean))
        fits = len(self._training) <= self._table_rows
        self._table = jax.device_put(data.examples(self._training)) if fits else None

        warmup = config.model_updates // 20
        rate = optax.warmup_cosine_decay_schedule(0, config.model_learning_rate, warmup, config.model_updates)
        self._optimiser = optax.adam(rate, b2=0.99)
        count = config.judges if judges_only else config.models + config.judges
        models = stacked([Model(self.survey, data.observations.layout, config, rng) for _ in range(count)])
        unmeasured = jax.tree.map(lambda x: x + np.inf, host_zeros(self._measure, models, self._held_out, self.survey))
        statistics = host_zeros(jax.vmap(self._optimiser.init), models)
        self.state = FitState(models, statistics, jax.tree.map(np.copy, models), unmeasured, np.zeros((), np.int32))  # type: ignore[arg-type]
        self._round = compiled_in_place(self._traced_round)

    @property
    def total(self) -> int:
        return self._config.model_updates

    @property
    def updates(self) -> int:
        return int(self.state.updates)

    def advance(self) -> None:
        total, done, table = self.total, self.updates, self._table
        if table is None:
            rows = np.random.default_rng([self._seed, done]).choice(self._training, self._table_rows)
            table = self._data.examples(np.sort(rows))
        until = min(total, done + min(LONGEST_ROUND, -(-total // ROUNDS)))
        self.state = self._round(self.state, table, self._held_out, self.survey, until, jax.random.key(self._seed))

    def kept(self, models: slice) -> np.ndarray:
        """The numbers of those `models` that fitted."""
        errors = jax.device_get(self.state.errors)
        numbers, dynamics = np.arange(len(errors.ending))[models], errors.dynamics[models]
        if not (finite := np.isfinite(dynamics + errors.ending[models])).any():
            raise ReverieError("No model could be fitted: all errors are infinite. Lower model_learning_rate.")
        return numbers[finite & (dynamics <= self._config.max_error_ratio * np.median(dynamics[finite]))]

    def ensemble(self, numbers: np.ndarray) -> Ensemble:
        models, errors = take(jax.device_get((self.state.best, self.state.errors)), numbers)
        return Ensemble(models, errors, self.survey)

    def panels(self, groups: Sequence[np.ndarray], ppo: PPOConfig) -> tuple[list[Panel], RecurrentController]:
        """One for each group of models, and the clone that they share."""
        blank = blank_controller(self._data, self.survey, ppo, self._seed)
        clone, surprises = Cloner(self._data, blank).fitted(*self._split, self._config.model_updates, self._seed)

        @jax.jit
        def disagreements(models: Model, inputs: Array) -> list[Array]:
            predictions = Ensemble(models, self.state.errors, self.survey).predict(inputs.T)
            return [disagreement(take(predictions, numbers), models.layout.counts) for numbers in groups]

        inputs = self._held_out.inputs[:: 1 + len(self._held_out.inputs) // KEPT_HELD_OUT]
        measured = zip(groups, jax.device_get(disagreements(self.state.best, inputs)), strict=True)
        return [Panel(self.ensemble(numbers), Limits.of(x, surprises)) for numbers, x in measured], clone

    def training_errors(self) -> Array:
        sample = self._data.examples(self._training[:: 1 + len(self._training) // KEPT_HELD_OUT])
        return jax.jit(self._measure)(self.state.best, sample, self.survey).dynamics

    @staticmethod
    def _measure(models: Model, held_out: Examples, survey: Survey) -> Errors:
        return jax.lax.map(lambda model: model.loss(held_out, survey)[1], models)

    def _traced_round(
        self, state: FitState, table: Examples, held_out: Examples, survey: Survey, until: Array, key: PRNGKeyArray
    ) -> FitState:
        def loss(model: Model, rows: Array) -> Array:
            return model.loss(take(table, rows), survey)[0]

        def descend(model: Model, statistics: Any, rows: Array) -> tuple[Model, Any]:
            changes, statistics = self._optimiser.update(jax.grad(loss)(model, rows), statistics)
            return optax.apply_updates(model, changes), statistics

        def update(index: Array, carry: tuple[Model, Any]) -> tuple[Model, Any]:
            shape = (len(state.errors.ending), self._config.model_batch_size)
            return jax.vmap(descend)(
                *carry, jax.random.randint(jax.random.fold_in(key, index), shape, 0, len(table.inputs))
            )

        models, statistics = jax.lax.fori_loop(state.updates, until, update, (state.models, state.optimiser))
        errors = self._measure(models, held_out, survey)
        choose = partial(jax.vmap(jnp.where), errors.overall < state.errors.overall)  # NaN is never better
        best, errors = jax.tree.map(choose, (models, errors), (state.best, state.errors))
        return FitState(models, statistics, best, errors, jnp.int32(until))
