"""Recording datasets in real environments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from reverie.api.matching import suited
from reverie.api.own_models import ModelFactory
from reverie.api.policies import load_policy
from reverie.core.codecs import Codecs
from reverie.core.options import checked_options
from reverie.core.spaces import assemble
from reverie.data import files
from reverie.data.alignment import Reading
from reverie.data.config import DataConfig
from reverie.data.dataset import Dataset, join
from reverie.data.inference import leaf_arrays, with_spaces
from reverie.data.linking import link, tidied
from reverie.data.log import Log
from reverie.envs.batch import Envs
from reverie.envs.config import EnvConfig
from reverie.envs.copies import Start
from reverie.envs.source import EnvLike, EnvSource
from reverie.errors import ReverieError
from reverie.offline.collection import Collector, Episode, play_and_record, random_policy, spread
from reverie.offline.config import CollectConfig, RecordingConfig
from reverie.offline.presets import resolve_collection
from reverie.policies.policy import Policy
from reverie.ppo.real import CompiledEnvs, HostEnvs
from reverie.runs.progress import Display
from reverie.storage import Location

Recording = dict[int | None, list[Episode]]
"""The episodes of each behaviour policy, by the steps that it was trained for."""


def collect(
    env: EnvLike,
    *,
    out: Location | None = None,
    policy: Location | Callable[[Any], Any] | None = None,
    agent: ModelFactory | str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Dataset:
    """Train PPO in `env`, and record its checkpoints from untrained to trained. With `out`, also save the data.

    `policy` is recorded in place of PPO: "random", a run, or any function from an observation to an action.
    `agent` is as for `load_policy`. `options` are those of `reverie collect --help`, with underscores.
    """
    given = checked_options(CollectConfig, options)
    if policy is not None and (unused := given.keys() - {"steps", "seed", "time_limit"}):
        raise ReverieError(f"{min(unused)} is for training PPO, which a given policy replaces. Leave out one of them.")
    if out is not None:
        files.require_writable(Path(out).expanduser())
    if isinstance(policy, str | PathLike) and policy != "random":
        policy = load_policy(policy, agent)
    presented = policy.env_config if isinstance(policy, Policy) else EnvConfig()
    source = EnvSource(env, replace(presented, time_limit=given.get("time_limit", presented.time_limit)), env_kwargs)
    config = resolve_collection(
        ({"envs": 1, "minibatches": 1, "rollout_length": 128} if source.is_instance else {}) | given
    )
    with source.batch(1) as first:
        if not isinstance(policy, Policy):
            first.reset({0: Start(config.recording.seed)})  # which shows whether it has action masks
        if policy is None:
            recording = record_checkpoints(source, first, config, quiet)
        else:
            recording = record_policy(policy, source, first, config.recording, quiet)
        data = dataset_of(recording, source.name, first)
    if out is not None:
        files.save(data, Path(out).expanduser())
    return data


def record_checkpoints(source: EnvSource, first: Envs, config: CollectConfig, quiet: bool) -> Recording:
    codecs, wanted = Codecs.of(first.observation_space, first.action_space), config.recording
    if codecs.observations.cameras:
        raise ReverieError("PPO here takes vectors, not images. Train a policy with reverie train, and give --policy.")
    with source.batch(1 if source.pure else config.ppo.envs) as envs:
        envs.masked = first.masked
        simulator = CompiledEnvs(source.pure, *codecs, wanted.time_limit) if source.pure else HostEnvs(envs, *codecs)
        if not source.pure and len(envs) < config.ppo.envs:
            raise ReverieError("envs cannot exceed 1 for an environment that is already made. Pass its id or factory.")
        collector = Collector(simulator, config)
        with Display(config.ppo.whole_updates(wanted.train_steps), quiet) as display:
            display.say(f"Training PPO in {source.name}.")
            chosen = spread(collector.train(display), wanted.checkpoints)
        recording: Recording = {}
        with Display(wanted.steps, quiet) as display:
            display.say(f"Recording {len({snapshot.steps for snapshot in chosen})} checkpoints.")
            for index, snapshot in enumerate(chosen):
                episodes = collector.record(snapshot.controller, -(-wanted.steps // len(chosen)), index)
                recording.setdefault(snapshot.steps, []).extend(episodes)
                display.update(wanted.steps * (index + 1) // len(chosen))
    return recording


def record_policy(policy: Any, source: EnvSource, env: Envs, config: RecordingConfig, quiet: bool) -> Recording:
    if isinstance(policy, Policy):
        suited(env, source.name, policy)
        policy.reset(config.seed)
    elif policy == "random":
        policy = random_policy(Codecs.of(env.observation_space, env.action_space), config.seed)
    elif callable(policy) and env.masked:
        policy = Unmasked(policy)
    elif not callable(policy):
        raise ReverieError(f"policy cannot be a {type(policy).__name__}. Give 'random', a run or a function.")
    with Display(config.steps, quiet) as display:
        return {None: play_and_record(policy, env, config.steps, config.seed, display)}


class Unmasked:
    """A user's function, which is given the environment's own observations."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self.reset = function, getattr(function, "reset", lambda: None)

    def __call__(self, masked: Mapping[str, Any]) -> Any:
        return self._function(masked["observation"])


def dataset_of(recording: Recording, name: str, env: Envs) -> Dataset:
    """The behaviour policy's score is that of the last checkpoint."""
    checkpoints = [
        {
            "train_steps": steps,
            "episodes": len(episodes),
            "return": float(np.mean([e["rewards"].sum() for e in episodes])),
        }
        for steps, episodes in recording.items()
    ]
    arrays = join([episode for episodes in recording.values() for episode in episodes])
    for role, space in (("observations", env.observation_space), ("actions", env.action_space)):
        typed = {
            leaf.path: np.asarray(values, leaf.space.dtype) for leaf, values in leaf_arrays(arrays[role], space, role)
        }
        arrays[role] = assemble(space, typed)
    behaviour = {"env": name, "return": checkpoints[-1]["return"], "checkpoints": checkpoints}
    log = Log(name, arrays, observation_space=env.observation_space, action_space=env.action_space, behaviour=behaviour)
    return with_spaces(link(tidied(log), DataConfig(), Reading()), DataConfig())
