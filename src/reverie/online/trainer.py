"""An agent with its replay: it acts, stores what it sees and learns from that."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reverie.core.cohorts import shared_update
from reverie.core.guards import Measurements, if_finite
from reverie.core.layouts import Observations
from reverie.core.sharding import mesh_of, replicated, shared_out, spread_over
from reverie.core.trees import Packed, filled, host_zeros, named_arrays
from reverie.envs.stream import Step
from reverie.online.algorithm import Algorithm, RecordingController, random_actions
from reverie.online.budget import ReplayBudget
from reverie.online.config import OnlineConfig
from reverie.online.optimism import Lean
from reverie.online.replay import Notes, Places, Replay, Row, Sequences
from reverie.online.world_model import Task
from reverie.policies.policy import PolicyState
from reverie.storage import Group, Stored

PURPOSES = ACTING, LEARNING, SAMPLING = range(3)


def as_key(draw: Array) -> PRNGKeyArray:
    return jax.random.wrap_key_data(draw, impl="threefry2x32")


@partial(jax.jit, static_argnums=0)
def acted(
    random_start: Task | None,
    packed: Packed[RecordingController],
    old: PolicyState,
    observations: Observations,
    flags: Array,
    draw: Array,
) -> tuple[PolicyState, dict[str, Array]]:
    """Also returns the model's memory, with a time axis of one. With a `random_start`, rows may act at random."""
    controller, (is_first, moved, at_random) = packed.unpack(), flags
    state = controller.act(old, observations, is_first, as_key(draw))
    if task := random_start:
        uniform = random_actions(task.actions, len(is_first), task.observations.allowed(observations), as_key(draw))
        state = state._replace(action=jnp.where(at_random, uniform, state.action))
    state = jax.tree.map(lambda new, kept: jnp.where(moved, new, kept), state, old)
    return state, jax.tree.map(lambda x: x[None], controller.memory(state.latent))


def updated(
    algorithm: Algorithm[Any], mesh: Any, packed: Packed[Any], batch: Any, numbers: Array, draw: Array
) -> tuple[Packed[Any], Notes, Measurements]:
    old, (alpha, eta, beta, progress) = packed.unpack(), numbers
    with spread_over(mesh):
        new, notes, metrics = algorithm.update(old, batch, Lean(alpha, eta, beta), progress, as_key(draw))
        state, measurements = if_finite(new._replace(workspace=None), old._replace(workspace=None), metrics)
        state = shared_out(state, None)._replace(workspace=shared_out(new.workspace, -1))
        notes = shared_out(jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), notes), None)
    return replace(packed, leaves=jax.tree.leaves(state)), notes, measurements


@dataclass
class Counters:
    rows: int = 0
    """Steps stored over all environments, the first of each episode included."""
    updates: int = 0
    prefill_rows: int = 0
    """The rows stored when training began, or 0 until then."""


class Trainer:
    def __init__(
        self,
        algorithm: Algorithm[Any],
        agent: Any,
        task: Task,
        example: Step,
        config: OnlineConfig,
        folder: Path,
        logged: int = 0,
    ) -> None:
        """`example` has a row for each stream. Replay writes into `folder` once it is given a step.

        `logged` is the most rows that logs will put into each stream.
        """
        self._algorithm, self._config = algorithm, config
        self.counters = Counters()

        state, plan = algorithm.initial_state(agent), algorithm.plan
        controller = algorithm.controller(state)
        # Zeros will do, since every stream starts with is_first.
        self._acting = host_zeros(lambda: controller.initial_state(len(example.reward)))
        row, memory = Row(example, self.actions), jax.eval_shape(controller.memory, self._acting.latent)
        self.budget = ReplayBudget(row, memory, config.run, plan.length, logged)
        self.replay = Replay(row, memory, self.budget.tables(folder), plan.length, plan.online_queue)

        self._mesh = mesh_of(config.run.devices)
        self._state = replicated(Packed.of(state), self._mesh)
        self._select_controller = self._state.selector(algorithm.controller)
        self._act = partial(acted, task if plan.random_start else None)
        self._update = shared_update(updated, algorithm, self._mesh)

    @property
    def state(self) -> Any:
        """Its arrays are valid until the next update."""
        return self._state.unpack()

    @property
    def controller(self) -> RecordingController:
        return self._algorithm.controller(self.state)

    @property
    def actions(self) -> np.ndarray:
        """The latest encoded action of each stream, as [batch, width]."""
        return np.asarray(self._acting.action).T

    @property
    def updates_due(self) -> int:
        """One as soon as replay can fill a batch, and from then on as many as keep the train ratio."""
        if not self.counters.prefill_rows:
            return 0
        replayed = (self.counters.rows - self.counters.prefill_rows) * self._config.run.train_ratio
        due = 1 + int(replayed // self._config.learner.batch_steps) + (self._config.run.pretrain_updates or 0)
        return due - self.counters.updates

    def act(self, step: Step, moved: np.ndarray, count: int) -> None:
        """Choose the `actions` of streams that have `moved`, and store them with `step`. `count` picks the noise."""
        controller, counters = self._select_controller(self._state), self.counters
        flags = np.stack([step.is_first, moved, moved & (not counters.prefill_rows)])
        self._acting, memory = self._act(controller, self._acting, step.observation, flags, self._draw(ACTING, count))
        if moved.any():
            self.replay.add(Row(step, self.actions), memory, moved)
            counters.rows += int(moved.sum())

    def begin_if_ready(self) -> None:
        if not self.counters.prefill_rows and len(self.replay) >= self._algorithm.plan.prefill:
            self.counters.prefill_rows = self.counters.rows

    def sample(self) -> tuple[Sequences, Places]:
        return self._algorithm.sample(self.replay, np.random.default_rng(self._draw(SAMPLING, self.counters.updates)))

    def update(self, batch: Any, places: Places, lean: Lean, progress: float) -> Measurements:
        """It returns at once, and the device works on."""
        numbers, draw = np.array([*lean, progress], np.float32), self._draw(LEARNING, self.counters.updates)
        self._state, notes, metrics = self._update(self._state, batch, numbers, draw)
        self.replay.refresh(places, notes)
        self.counters.updates += 1
        return metrics

    def wait(self) -> None:
        self._state.leaves[0].block_until_ready()

    def snapshot(self) -> dict[str, Group]:
        return {
            "state": named_arrays(self.state._replace(workspace=None)),
            "acting": named_arrays(self._acting),
            "replay": self.replay.snapshot(),
            "counters": named_arrays(asdict(self.counters)),
        }

    def restore(self, stored: Stored) -> None:
        state = filled(self.state._replace(workspace=None), stored.group("state"))
        state = state._replace(workspace=self.state.workspace)
        self._state = replace(self._state, leaves=replicated(jax.tree.leaves(state), self._mesh))
        self._acting = filled(self._acting, stored.group("acting"))
        self.replay.restore(stored.group("replay"))
        counters = filled(named_arrays(asdict(self.counters)), stored.group("counters"))
        self.counters = Counters(**{name: int(value) for name, value in counters.items()})

    def _draw(self, purpose: int, count: int) -> np.ndarray:
        """Names one use of random numbers. They follow from the counters, so a checkpoint needs no generator."""
        return np.array([self._config.run.seed, len(PURPOSES) * count + purpose], np.uint32)
