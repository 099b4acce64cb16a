"""An agent with its replay: it acts, stores what it sees and learns from that."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import jax
import numpy as np
import psutil
from jaxtyping import Array, PRNGKeyArray

from reverie.core.codecs import Observations
from reverie.core.compilation import compiled_in_place
from reverie.core.trees import Packed, filled, host_zeros, named_arrays
from reverie.envs.stream import Step
from reverie.errors import ReverieError
from reverie.online.agent import Agent
from reverie.online.config import TrainConfig
from reverie.online.controller import LatentController
from reverie.online.learner import Learner, Metrics, TrainState
from reverie.online.replay import Replay, Row, Sequences
from reverie.policies.policy import PolicyState
from reverie.storage import Stored

PURPOSES = ACTING, LEARNING, SAMPLING = range(3)
MEMORY_SHARE = 0.8


def as_key(draw: Array) -> PRNGKeyArray:
    return jax.random.wrap_key_data(draw, impl="threefry2x32")


def controller_of(state: TrainState) -> LatentController:
    return LatentController(state.agent.model, state.agent.actor)


def allocate_replay(example: Row, config: TrainConfig) -> Replay:
    """A replay for the whole budget, or a refusal if that would not fit in memory."""
    run, length, streams = config.run, config.learner.sequence_length, len(example.action)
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
    return Replay(example, min(capacity, 2 * rows, fitting), length)


@dataclass
class Counters:
    rows: int = 0
    """Steps stored over all environments, the first of each episode included."""
    updates: int = 0
    prefill_rows: int = 0
    """The rows stored when training began, or 0 until then."""


class Trainer:
    def __init__(self, agent: Agent, example: Step, config: TrainConfig) -> None:
        self._config = config
        self._learner = Learner(config.learner, config.optimism)
        self.counters = Counters()

        streams = len(example.reward)
        # Zeros will do, since every stream starts with is_first.
        self._acting = host_zeros(lambda: LatentController(agent.model, agent.actor).initial_state(streams))
        memory = jax.eval_shape(agent.model.memory, self._acting.latent)
        self.replay = allocate_replay(Row(example, self._acting.action.T, memory), config)

        self._state = jax.device_put(Packed.of(self._learner.initial_state(agent)))
        self._select_controller = self._state.selector(controller_of)
        self._act = jax.jit(self._traced_act)
        self._update = compiled_in_place(self._traced_update)

    @property
    def state(self) -> TrainState:
        """Its arrays are valid until the next update."""
        return self._state.unpack()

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
        self._acting, memory = self._act(controller, self._acting, step.observation, step.is_first, draw)
        actions = np.asarray(self._acting.action).T
        self.replay.add(Row(step, actions, memory))
        counters.rows += len(actions)
        if not counters.prefill_rows and len(self.replay) >= self._config.learner.batch_steps:
            counters.prefill_rows = counters.rows
        return actions

    def update(self, alpha: float, progress: float) -> dict[str, float]:
        rng = np.random.default_rng(self._draw(SAMPLING, self.counters.updates))
        batch, places = self.replay.sample(self._config.learner.batch_size, rng)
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
        packed: Packed[LatentController],
        state: PolicyState,
        observations: Observations,
        is_first: Array,
        draw: Array,
    ) -> tuple[PolicyState, dict[str, Array]]:
        controller = packed.unpack()
        state = controller.act(state, observations, is_first, as_key(draw))
        return state, controller.model.memory(state.latent)

    def _traced_update(
        self, packed: Packed[TrainState], batch: Sequences, alpha: Array, progress: Array, draw: Array
    ) -> tuple[Packed[TrainState], dict[str, Array], Metrics]:
        state, memory, metrics = self._learner.update(packed.unpack(), batch, alpha, progress, as_key(draw))
        return replace(packed, leaves=jax.tree.leaves(state)), memory, metrics
