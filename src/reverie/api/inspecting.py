"""Saying how logs or an environment are understood, what looks wrong, and what a run will need."""

import time
from collections.abc import Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import jax
import numpy as np
import psutil

from reverie.api import logs
from reverie.api.agents import drafted, resolved_config
from reverie.api.costs import offline_seconds, online_counts
from reverie.api.datasets import load_dataset
from reverie.api.latent import LatentLaunch, World
from reverie.api.launching import Audience
from reverie.core.codecs import Codecs
from reverie.core.trees import count_parameters
from reverie.data.dataset import UNKNOWN, Dataset, Ending
from reverie.data.inference import inferred_horizon, leaf_arrays
from reverie.data.sources import SUFFIXES
from reverie.envs.config import SUITE_OPTIONS
from reverie.envs.faults import examined
from reverie.envs.source import PURE_SUITES, EnvSource, suite_of
from reverie.envs.stream import EnvStream
from reverie.offline import presets as offline_presets
from reverie.online.optimism import Lean
from reverie.online.trainer import Trainer
from reverie.runs.folder import RunFolder

BASE_MEMORY = 0.7e9
"""Python, the libraries and the compiler."""


def inspect(subject: Any, **options: Any) -> dict[str, Any]:
    """Describe logs or an environment, as data for JSON.

    Logs take the options of `load_dataset`. An environment takes `env_kwargs` and the options of `train`, and is played
    at random for a few seconds. Unless `measure` is false, a few updates are also compiled and timed.
    """
    subject = subject[0] if isinstance(subject, list) and len(subject) == 1 else subject
    return inspect_env(subject, **options) if is_env(subject) else inspect_logs(subject, **options)


def is_env(subject: Any) -> bool:
    if not isinstance(subject, str):
        return isinstance(subject, gym.Env | gym.vector.VectorEnv) or (
            callable(subject) and not isinstance(subject, PathLike)
        )
    path = Path(subject).expanduser()
    return not (
        path.exists()
        or path.suffix.lower() in SUFFIXES
        or subject.startswith(("/", ".", "~"))
        or (path.parent.name and path.parent.is_dir() and path.parent.name not in (*SUITE_OPTIONS, *PURE_SUITES))
    )


def inspect_logs(data: Any, **options: Any) -> dict[str, Any]:
    dataset = load_dataset(data, **options)
    lengths, returns = dataset.episode_lengths, dataset.episode_returns if dataset.has_rewards else np.empty(0)
    horizon, reason = inferred_horizon(dataset)
    return {
        "kind": "logs",
        "episodes": dataset.num_episodes,
        "steps": dataset.num_steps,
        "mean_return": dataset.mean_return,
        "return_range": [returns.min().item(), returns.max().item()] if returns.size else None,
        "length_range": [lengths.min().item(), lengths.max().item()] if lengths.size else None,
        "endings": {
            ending.name.lower(): int(np.count_nonzero(dataset.endings == ending))
            for ending in (Ending.TERMINATED, Ending.TRUNCATED, Ending.UNFINISHED, Ending.UNEXPLAINED)
        },
        "steps_without_next_observation": int(np.count_nonzero(dataset.successors == UNKNOWN)),
        "observation_space": str(dataset.observation_space),
        "action_space": str(dataset.action_space),
        "action_labels": list(dataset.action_labels),
        "horizon": horizon,
        "horizon_reason": reason,
        "columns": {role: list(names) for role, names in dataset.columns.items()},
        "behaviour": dataset.behaviour,
        "notes": [*dataset.notes, *remarks(dataset)],
        "cost": cost_of_logs(dataset),
    }


def remarks(data: Dataset) -> list[str]:
    notes = list(logs.open_questions(data))
    for root, arrays, space in (
        ("observation", data.pool, data.observation_space),
        ("action", data.actions, data.action_space),
    ):
        for leaf, values in leaf_arrays(arrays, space, root):
            if values.ndim <= 2 and (constant := np.flatnonzero((values == values[0]).all(0))).size:
                names = data.columns.get(f"{root}s", ())
                entries = (
                    [names[index] for index in constant.tolist()] if len(names) == leaf.size else constant.tolist()
                )
                notes.append(f"Entries {entries} of '{leaf.name}' never change, so nothing is learned about them.")
    if data.has_rewards and data.rewards.min() == data.rewards.max() and not (data.endings == Ending.TERMINATED).any():
        notes.append("Every reward is the same and no episode terminates, so no policy is better than another.")
    return notes


def cost_of_logs(data: Dataset) -> dict[str, Any]:
    """Of a run with the default settings."""
    codecs = Codecs.of(data.observation_space, data.action_space)
    arrays = jax.tree.leaves((data.pool, data.actions, data.rewards, data.origins, data.successors))
    memory = BASE_MEMORY + 1.5 * sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    if codecs.observations.cameras:
        return {
            "memory_bytes": memory,
            "disk_bytes": data.num_steps * int(np.prod(codecs.observations.layout.image or ())),
        }
    config = offline_presets.resolve(
        {}, offline_presets.laptop_options(codecs.observations.layout, codecs.actions.layout)
    )
    return {"memory_bytes": memory, "core_seconds": sum(offline_seconds(config, codecs))}


def inspect_env(
    env: Any, env_kwargs: Mapping[str, Any] | None = None, measure: bool = True, **options: Any
) -> dict[str, Any]:
    given, code, draft = drafted(options, suite := suite_of(env))
    source = EnvSource(env, draft.env, env_kwargs)
    with source.batch(draft.run.envs, draft.run.workers) as envs, TemporaryDirectory() as scratch:
        stream = EnvStream(envs, source.config.image_size, draft.run.seed)
        codecs, findings = stream.codecs, examined(stream, replaying=not draft.run.updates_between_episodes)
        config = resolved_config(given | {"envs": len(envs)}, suite, codecs, None)
        launch = LatentLaunch(config, RunFolder(scratch), codecs, World(source, stream), None, None, code, Audience())
        trainer, cost = launch.trainer(), online_counts(config, codecs, source.config.frames_per_step)
        cost |= {"replay": str(trainer.budget), "parameters": count_parameters(trainer.state.agent)}
        if measure:
            with closing(trainer.replay):
                cost |= timed(trainer, stream, cost, findings["seconds_per_step"])
    return {
        "kind": "environment",
        "env": source.name,
        "observation_space": str(envs.observation_space),
        "action_space": str(envs.action_space),
        "observations": str(codecs.observations.layout),
        "actions": str(codecs.actions),
        "action_mask": bool(codecs.observations.layout.mask),
        **findings,
        "cost": cost,
    }


def timed(trainer: Trainer, stream: EnvStream, counts: Mapping[str, Any], seconds_per_step: float) -> dict[str, float]:
    """Act and update on copies of the first step."""
    moved, acts, updates = np.ones(len(stream), bool), [], list[float]()
    for count in range(trainer.budget.length + 3):
        began = time.monotonic()
        trainer.act(stream.example, moved, count)
        acts.append(time.monotonic() - began)
    while len(updates) < 2 or (len(updates) < 20 and sum(updates[1:]) < 2):
        began = time.monotonic()
        trainer.update(*trainer.sample(), Lean(), 0.0).read()
        updates.append(time.monotonic() - began)
    update, step = float(np.median(updates[1:])), seconds_per_step + float(np.median(acts)) / len(stream)
    return {
        "seconds_per_update": update,
        "seconds": acts[0] + updates[0] + counts["updates"] * update + counts["steps"] * step,
        "memory_bytes": psutil.Process().memory_info().rss + trainer.budget.resident,
    }
