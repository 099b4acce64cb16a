"""Recording a dataset: train PPO in a real environment, and play checkpoints from untrained to trained."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from reverie.core.codecs import Codecs
from reverie.core.compilation import compiled_in_place
from reverie.core.spaces import batched
from reverie.core.trees import Packed
from reverie.data.dataset import join
from reverie.envs.batch import Envs
from reverie.envs.copies import Start
from reverie.errors import ReverieError
from reverie.offline.config import CollectConfig
from reverie.ppo.learner import PPO, PPOState
from reverie.ppo.network import RecurrentController
from reverie.ppo.real import CompiledEnvs, HostEnvs
from reverie.ppo.rollout import Play, begin, roll
from reverie.runs.journal import diverged
from reverie.runs.progress import Display

Episode = dict[str, Any]
"""Arrays by role, with one more observation than actions."""

SNAPSHOTS = 200
LONGEST_EPISODE = 5000
"""An episode is cut when it is longer than both this and the steps that are wanted."""


class Snapshot(NamedTuple):
    steps: int
    controller: RecurrentController
    recent_return: float


def spread(snapshots: Sequence[Snapshot], count: int) -> list[Snapshot]:
    """Snapshots evenly spaced in progress, which is mostly the best return so far and partly time.

    By time alone, a task that is soon solved would give almost only expert data.
    """
    returns = np.array([snapshot.recent_return for snapshot in snapshots])
    known = returns[np.isfinite(returns)]
    best = np.fmax.accumulate(np.append(known[:1] if known.size else 0, returns))[1:]
    progress = 3 * (best - best[0]) / (np.ptp(best) or 1) + np.linspace(0, 1, len(best))
    goals = np.linspace(progress[-1], 0, count)[::-1]
    return [snapshots[index] for index in np.abs(progress - goals[:, None]).argmin(1)]


def episode_of(observations: Any, actions: Any, rewards: Any, terminated: bool) -> Episode:
    last = np.arange(1, len(rewards) + 1) == len(rewards)
    flags = {"terminated": last & terminated, "truncated": last}
    return {"observations": observations, "actions": actions, "rewards": np.asarray(rewards, np.float32), **flags}


class Collector:
    def __init__(self, simulator: CompiledEnvs | HostEnvs, config: CollectConfig) -> None:
        self._simulator, self._config, self._ppo = simulator, config, PPO(config.ppo)
        self._start_key, self._training_key, self._recording_key = jax.random.split(
            jax.random.key(config.recording.seed), 3
        )
        self._begin = jax.jit(begin, static_argnums=2)
        self._roll = jax.jit(self._traced_roll)

    def train(self, display: Display) -> list[Snapshot]:
        config, simulator = self._config, self._simulator
        rng = np.random.default_rng(config.recording.seed)
        controller = RecurrentController(simulator.observations.layout, simulator.actions.layout, config.ppo, rng)
        snapshots = [Snapshot(0, controller, np.nan)]
        updates = config.ppo.whole_updates(config.recording.train_steps) // config.ppo.update_steps
        if not updates:
            return snapshots
        state = Packed.of(jax.jit(self._ppo.initial_state)(controller, simulator, self._start_key))
        update, recent = compiled_in_place(self._traced_update), np.empty(0)
        for count in range(1, updates + 1):
            state, metrics, ended, returns = update(state, np.float32((count - 1) / updates), count)
            simulator.raise_failure()
            if broken := diverged(jax.device_get(metrics)):
                raise ReverieError(f"PPO diverged at update {count}: {broken} is not finite. Lower learning_rate.")
            recent = np.append(recent, np.asarray(returns)[np.asarray(ended)])[-config.ppo.envs :]
            display.note_update()
            if recent.size:
                display.returns["return"] = recent.mean()
            steps = count * config.ppo.update_steps
            display.update(steps, force=count == updates)
            if count * SNAPSHOTS // updates > (count - 1) * SNAPSHOTS // updates:
                copy = jax.tree.map(np.array, state.unpack().controller)
                snapshots.append(Snapshot(steps, copy, recent.mean() if recent.size else np.nan))
        return snapshots

    def record(self, controller: RecurrentController, steps: int, draw: int) -> list[Episode]:
        """The whole episodes that begin first, until they hold `steps`. Going by their ends would favour short ones."""
        envs, limit = self._config.ppo.envs, max(steps, LONGEST_EPISODE)
        key, spans = jax.random.fold_in(self._recording_key, draw), None
        chunks: list[Any] = []
        play = self._begin(controller, self._simulator, envs, key)
        while spans is None:
            play, rows = self._roll(controller, play, key, len(chunks) + 1)
            self._simulator.raise_failure()
            chunks.append(jax.device_get(rows))
            spans = earliest_spans(np.concatenate([outcome.is_last for _, _, outcome in chunks]), steps, limit)
        observations, actions, outcome = join(chunks)
        codecs = self._simulator
        return [
            episode_of(
                codecs.observations.from_vectors(
                    np.vstack([observations[first:end, :, env], outcome.observation[end - 1, :, env]])
                ),
                codecs.actions.from_vectors(actions[first:end, :, env]),
                outcome.reward[first:end, env],
                outcome.terminated[end - 1, env],
            )
            for first, end, env in spans
        ]

    def _traced_update(self, packed: Packed[PPOState], progress: Array, count: int) -> tuple[Any, ...]:
        key = jax.random.fold_in(self._training_key, count)
        state, report = self._ppo.update(packed.unpack(), self._simulator, progress, key)
        return Packed.of(state), report.metrics, report.rollout.outcome.is_last, report.rollout.episode_return

    def _traced_roll(
        self, controller: RecurrentController, play: Play, key: PRNGKeyArray, count: int
    ) -> tuple[Play, Any]:
        play, rows = roll(controller, self._simulator, play, 50, jax.random.fold_in(key, count))
        return play, (rows.observation, jnp.clip(rows.action, -1, 1), rows.outcome)


def earliest_spans(is_last: np.ndarray, steps: int, limit: int) -> list[tuple[int, int, int]] | None:
    """The start, end and environment of the earliest episodes that hold `steps`. None if more must be played.

    `is_last` is [time, environment]. An episode that has not ended counts once it has `limit` steps.
    """
    if is_last.size < steps:
        return None
    spans, played = [], len(is_last)
    lasts = [np.flatnonzero(column) for column in is_last.T]
    for first, env in np.argwhere(np.vstack([np.ones_like(is_last[:1]), is_last])).tolist():
        index = lasts[env].searchsorted(first)
        if index == len(lasts[env]) and played - first < limit:
            return None
        end = int(lasts[env][index]) + 1 if index < len(lasts[env]) else first + limit
        spans.append((first, end, env))
        if (steps := steps - (end - first)) <= 0:
            return spans
    return None


def play_and_record(policy: Callable[[Any], Any], envs: Envs, steps: int, seed: int, display: Display) -> list[Episode]:
    """Whole episodes of any function from observations to actions. Its `reset`, if it has one, begins each."""
    if not envs.copies.independent:
        raise ReverieError("Recording plays one episode at a time. Pass one copy, not a vector environment.")
    episodes: list[Episode] = []
    recorded, limit = 0, max(steps, LONGEST_EPISODE)
    while recorded < steps:
        (arrival,) = envs.reset({0: Start(None if episodes else seed)})[0]
        observations, actions, rewards = [deepcopy(arrival.observation)], [], list[float]()
        getattr(policy, "reset", lambda: None)()
        while not arrival.is_last and len(rewards) < limit:
            actions.append(policy(observations[-1]))
            (arrival,) = envs.step(actions[-1:], [0])[0]
            observations.append(deepcopy(arrival.observation))  # an environment may reuse its arrays
            rewards.append(arrival.reward)
        arrays = batched(envs.observation_space, observations), batched(envs.action_space, actions)
        episodes.append(episode_of(*arrays, rewards, arrival.terminated))
        recorded += len(rewards)
        display.update(min(recorded, steps))
    return episodes


def random_policy(codecs: Codecs, seed: int) -> Callable[[Any], Any]:
    rng = np.random.default_rng([seed, 1])  # with the environment's own seed, actions would echo its random numbers
    drawn: list[Any] = []

    def act(seen: Any) -> Any:
        if not drawn:  # without a mask, what is seen does not matter, and many are drawn for the price of one
            encoded, count = codecs.observations.encode([seen]), 1 if codecs.observations.layout.mask else 256
            copies = {name: np.broadcast_to(x, (count, *x.shape[1:])) for name, x in encoded.items()}
            drawn.extend(reversed(codecs.actions.decode(codecs.random_actions(copies, rng))))
        return drawn.pop()

    return act
