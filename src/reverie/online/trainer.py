"""An agent with its replay: it acts, stores what it sees and learns from that."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import numpy as np
import psutil
from jaxtyping import Array, PRNGKeyArray

from reverie.core.codecs import ActionLayout, Observations
from reverie.core.compilation import compiled_in_place
from reverie.core.trees import Packed, filled, host_zeros, named_arrays
from reverie.envs.stream import Step
from reverie.errors import ReverieError
from reverie.online.algorithm import Algorithm, Metrics, RecordingController, ReplayPlan, random_actions
from reverie.online.config import OnlineConfig, RunConfig
from reverie.online.replay import Replay, Row
from reverie.policies.policy import PolicyState
from reverie.storage import Stored

PURPOSES = ACTING, LEARNING, SAMPLING = range(3)
MEMORY_SHARE = 0.8


def as_key(draw: Array) -> PRNGKeyArray:
    return jax.random.wrap_key_data(draw, impl="threefry2x32")


def allocate_replay(example: Row, run: RunConfig, plan: ReplayPlan) -> Replay:
    """A replay for the whole budget, or a refusal if that would not fit in memory."""
    length, streams = plan.length, len(example.action)
    row_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(example))
    fitting = int(MEMORY_SHARE * psutil.virtual_memory().total) // row_bytes
    capacity = math.ceil(run.replay_capacity / streams) + length
    rows = math.ceil(run.steps / streams) + length
    if (needed := min(capacity, rows)) > fitting:
        raise ReverieError(
            f"Replay would grow to {needed * row_bytes / 1e9:,.1f} GB, more than {MEMORY_SHARE:.0%} of this machine's "
            f"memory. Set replay_capacity to at most {(fitting - length) * streams}."
        )
    # Resets take rows too, at most one per step. Rows that stay unused are never touched, so they take no memory.
    return Replay(example, min(capacity, 2 * rows, fitting), length, plan.online_queue)


@dataclass
class Counters:
    rows: int = 0
    """Steps stored over all environments, the first of each episode included."""
    updates: int = 0
    prefill_rows: int = 0
    """The rows stored when training began, or 0 until then."""


class Trainer:
    def __init__(
        self, algorithm: Algorithm[Any], agent: Any, actions: ActionLayout, example: Step, config: OnlineConfig
    ) -> None:
        self._algorithm, self._actions, self._config = algorithm, actions, config
        self.counters = Counters()

        state = algorithm.initial_state(agent)
        controller = algorithm.controller(state)
        # Zeros will do, since every stream starts with is_first.
        self._acting = host_zeros(lambda: controller.initial_state(len(example.reward)))
        memory = jax.eval_shape(controller.memory, self._acting.latent)
        self.replay = allocate_replay(Row(example, self._acting.action.T, memory), config.run, algorithm.plan)

        self._state = jax.device_put(Packed.of(state))
        self._select_controller = self._state.selector(algorithm.controller)
        self._act = jax.jit(self._traced_act)
        self._update = compiled_in_place(self._traced_update)

    @property
    def state(self) -> Any:
        """Its arrays are valid until the next update."""
        return self._state.unpack()

    @property
    def controller(self) -> RecordingController:
        return self._algorithm.controller(self.state)

    @property
    def updates_due(self) -> int:
        """One as soon as replay can fill a batch, and from then on as many as keep the train ratio."""
        if not self.counters.prefill_rows:
            return 0
        replayed = (self.counters.rows - self.counters.prefill_rows) * self._config.run.train_ratio
        return 1 + int(replayed // self._config.learner.batch_steps) - self.counters.updates

    def act(self, step: Step) -> np.ndarray:
        """Choose encoded actions, [batch, width], and store them with `step`."""
        controller, counters = self._select_controller(self._state), self.counters
        draw = self._draw(ACTING, counters.rows)
        at_random = not counters.prefill_rows
        self._acting, memory = self._act(controller, self._acting, step.observation, step.is_first, draw, at_random)
        actions = np.asarray(self._acting.action).T
        self.replay.add(Row(step, actions, memory))
        counters.rows += len(actions)
        if not counters.prefill_rows and len(self.replay) >= self._algorithm.plan.prefill:
            counters.prefill_rows = counters.rows
        return actions

    def update(self, alpha: float, progress: float) -> dict[str, float]:
        rng = np.random.default_rng(self._draw(SAMPLING, self.counters.updates))
        batch, places = self._algorithm.sample(self.replay, rng)
        draw = self._draw(LEARNING, self.counters.updates)
        self._state, memory, metrics = self._update(self._state, batch, *np.array([alpha, progress], np.float32), draw)
        self.replay.refresh(places, memory)
        self.counters.updates += 1
        return {name: float(value) for name, value in metrics.items()}

    def snapshot(self) -> dict[str, Mapping[str, np.ndarray]]:
        counters = named_arrays(asdict(self.counters))
        return {
            "state": named_arrays(self.state._replace(workspace=None)),
            "replay": self.replay.snapshot(),
            "counters": counters,
        }

    def restore(self, stored: Stored) -> None:
        state = filled(self.state._replace(workspace=None), stored.group("state"))
        state = state._replace(workspace=self.state.workspace)
        self._state = replace(self._state, leaves=jax.device_put(jax.tree.leaves(state)))
        self.replay.restore(stored.group("replay"))
        counters = filled(named_arrays(asdict(self.counters)), stored.group("counters"))
        self.counters = Counters(**{name: int(value) for name, value in counters.items()})

    def _draw(self, purpose: int, count: int) -> np.ndarray:
        """Names one use of random numbers. They follow from the counters, so a checkpoint needs no generator."""
        return np.array([self._config.run.seed, len(PURPOSES) * count + purpose], np.uint32)

    def _traced_act(
        self,
        packed: Packed[RecordingController],
        state: PolicyState,
        observations: Observations,
        is_first: Array,
        draw: Array,
        at_random: Array,
    ) -> tuple[PolicyState, dict[str, Array]]:
        controller = packed.unpack()
        state = controller.act(state, observations, is_first, as_key(draw))
        if self._algorithm.plan.random_start:
            uniform = random_actions(self._actions, len(is_first), as_key(draw))
            state = state._replace(action=jax.numpy.where(at_random, uniform, state.action))
        return state, controller.memory(state.latent)

    def _traced_update(
        self, packed: Packed[Any], batch: Any, alpha: Array, progress: Array, draw: Array
    ) -> tuple[Packed[Any], dict[str, Array], Metrics]:
        state, memory, metrics = self._algorithm.update(packed.unpack(), batch, alpha, progress, as_key(draw))
        return replace(packed, leaves=jax.tree.leaves(state)), memory, metrics
