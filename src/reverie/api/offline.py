"""Starting and resuming offline runs."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from reverie.api.env_records import record_of, recorded_id, recorded_kwargs
from reverie.api.evaluators import periodic_evaluator
from reverie.api.policies import save_policy
from reverie.api.runs import Run, adjusted_options, vacant_folder
from reverie.core.codecs import ActionCodec, ObservationCodec
from reverie.core.options import checked_options, to_options
from reverie.core.spaces import described_spaces, stored_spaces
from reverie.core.trees import count_parameters
from reverie.data import files
from reverie.data.dataset import Dataset, Ending
from reverie.data.inference import inferred_horizon
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvLike, EnvSource, import_attribute
from reverie.errors import ReverieError
from reverie.offline import presets
from reverie.offline.config import OfflineConfig
from reverie.offline.ensemble import Ensemble
from reverie.offline.examples import Encoded
from reverie.offline.fitting import Fitter
from reverie.offline.rules import NAMES, Rules
from reverie.offline.storage import fit_in_folder, load_ensemble
from reverie.offline.trainer import ModelTraining
from reverie.policies.policy import Policy
from reverie.ppo.network import RecurrentController
from reverie.reports.curve import draw_curve
from reverie.runs.folder import RunFolder, library_versions
from reverie.runs.loop import Cadence, Loop
from reverie.runs.progress import Display, aligned, column_list, preset_line
from reverie.storage import Location

Function = Callable[..., Any] | str | None
"""A function, or module:name."""


def train_offline(
    data: files.DataLike,
    *,
    out: Location | None = None,
    eval_env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    observation_space: gym.Space | None = None,
    action_space: gym.Space | None = None,
    reward_fn: Function = None,
    termination_fn: Function = None,
    start_fn: Function = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Fit world models to `data`, which is anything that `load_dataset` takes, and train a policy inside them.

    `options` are those of `reverie offline --help`, with underscores. `out` must be new or empty, and is by default a
    new folder under `runs`. Returns in `eval_env` are only logged. `reward_fn` and `termination_fn` take an
    observation, an action and the next observation, and `start_fn` a JAX key. They replace what the logs would teach.
    """
    given = checked_options(OfflineConfig, options)
    config = presets.resolve(given)
    functions = imported(reward_fn=reward_fn, termination_fn=termination_fn, start_fn=start_fn)
    paths = [Path(source).expanduser() for source in files.listed(data) if isinstance(source, str | PathLike)]
    name = paths[0].absolute().stem if paths else "data"
    folder, source = vacant_folder(out, name), eval_source(eval_env, env_kwargs)

    logs = files.load(data, config.data, observation_space, action_space)
    rules = rules_for(logs.observation_space, logs.action_space, functions)
    logs = prepared(logs, rules, config)
    horizon, reason = (config.simulation.horizon, "as given") if config.simulation.horizon else inferred_horizon(logs)
    suited = presets.laptop_options(rules.observations.layout, rules.actions.layout)
    config = presets.resolve(given | {"horizon": horizon}, suited)
    record = {
        "name": name,
        "paths": [str(path.absolute()) for path in paths] if len(paths) == len(files.listed(data)) else None,
        "checksum": checksum(logs),
        "episodes": logs.num_episodes,
        "steps": logs.num_steps,
        "mean_return": logs.mean_return,
        "behaviour": logs.behaviour,
        "horizon_reason": reason,
        "columns": logs.columns,
        "notes": logs.notes,
        **described_spaces(logs),
    }
    Launch(config, folder, record, rules, source, quiet).run(logs, new=True)
    return Run(folder.path)


def resume_offline(
    folder: RunFolder,
    *,
    data: files.DataLike | None = None,
    eval_env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    stored = folder.read_config()
    rules = stored_rules(stored, {name: options.pop(name, None) for name in NAMES})
    config = presets.resolve(adjusted_options(folder, OfflineConfig, options))
    if eval_env is None and stored["eval_env"]:
        eval_env, env_kwargs = (
            recorded_id(stored["eval_env"], "eval_env"),
            recorded_kwargs(stored["eval_env"], env_kwargs),
        )
    logs, record = None, stored["data"]
    if not folder.models.exists():
        if data is None and not record["paths"]:
            raise ReverieError("This run stopped while fitting data that was not in a file. Give it again as data=.")
        loaded = files.load(
            record["paths"] if data is None else data, replace(config.data, action_kind=None), *stored_spaces(record)
        )
        logs = prepared(loaded, rules, config)
        if checksum(logs) != record["checksum"]:
            raise ReverieError("This is not the data that the run began with. Give that with --data, or start anew.")
    Launch(config, folder, record, rules, eval_source(eval_env, env_kwargs), quiet).run(logs, new=False)
    return Run(folder.path)


def eval_source(env: EnvLike | None, kwargs: Mapping[str, Any] | None) -> EnvSource | None:
    if env is None and kwargs:
        raise ReverieError("env_kwargs are for the eval_env, and there is none. Give one, or leave them out.")
    return None if env is None else EnvSource(env, EnvConfig(), kwargs)


def imported(**functions: Function) -> dict[str, Any]:
    """Those that are given."""
    found = {}
    for name, given in functions.items():
        if given is not None:
            found[name] = import_attribute(given) if isinstance(given, str) else given
            if not callable(found[name]):
                raise ReverieError(f"{name} cannot be {given!r}. Give a function, or module:name.")
    return found


def rules_for(observation_space: Any, action_space: Any, functions: Mapping[str, Any]) -> Rules:
    rules = Rules(ObservationCodec(observation_space, from_logs=True), ActionCodec(action_space), **functions)
    rules.require_traceable()
    return rules


def stored_rules(stored: Mapping[str, Any], given: Mapping[str, Function]) -> Rules:
    """The rules of a run, from the same functions given again."""
    functions = imported(**given)
    for name in functions.keys() ^ set(stored["functions"]):
        if name in functions:
            raise ReverieError(f"This run has no {name}, and that cannot change. Leave it out, or start a new run.")
        raise ReverieError(
            f"This run's {name} was given as code, and a run never imports code by itself. "
            f"Give it again with --{name.replace('_', '-')}, or {name}= in Python."
        )
    return rules_for(*stored_spaces(stored["data"]), functions)


def prepared(data: Dataset, rules: Rules, config: OfflineConfig) -> Dataset:
    """The steps to fit, or a refusal if they leave open what is to be learned."""
    if not (data.has_rewards or rules.reward_fn):
        raise ReverieError(
            "The logs have no rewards. Name their column with --columns rewards=NAME, or give --reward-fn."
        )
    unexplained = np.count_nonzero(data.endings[:-1] == Ending.UNEXPLAINED)
    if unexplained and not rules.termination_fn and np.ptp(data.episodes.lengths[:-1]) > 0:
        raise ReverieError(
            f"{unexplained:,} episodes end early, and the logs do not say why. Give --endings terminal if the task "
            "ended them (a failure or a goal), or --endings time-limit if they were only cut short."
        )
    data = rules.rewarded(data)
    return data.subsample(config.run.transitions, config.run.seed) if config.run.transitions else data


def checksum(data: Dataset) -> int:
    total = 0
    for array in jax.tree.leaves((data.pool, data.actions, data.rewards, data.endings)):
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


@dataclass(frozen=True)
class Launch:
    """An offline run, new or resumed, whose config is resolved."""

    config: OfflineConfig
    folder: RunFolder
    data: Mapping[str, Any]
    """What is recorded of the logs."""
    rules: Rules
    eval_source: EnvSource | None
    quiet: bool

    def run(self, logs: Dataset | None, new: bool) -> None:
        """Fit `logs`, if the models are not fitted yet, and train. What can be refused is refused before that."""
        config, run, folder, rules = self.config, self.config.run, self.folder, self.rules
        fitter = None if logs is None else Fitter(Encoded(logs), config.ensemble, run.seed)
        blank = RecurrentController(rules.observations.layout, rules.actions.layout, config.ppo, rng=None)
        policy, description = Policy(blank, rules.observations, rules.actions, EnvConfig(), None), self._description()
        limit = max(5000, config.simulation.horizon or 0)

        evaluator = periodic_evaluator(self.eval_source, policy, run.eval_episodes, run.seed, limit)
        with evaluator as evaluate, folder.writing(new):
            Display(0, self.quiet).say(self._introduction(blank))
            if fitter:
                folder.write_config(description)
                fit_in_folder(fitter, folder, description, run.checkpoint_seconds, self.quiet)
            ensemble = load_ensemble(folder, rules.observations.layout, config.ensemble)
            periods = run.eval_every or max(1, run.steps // 10), run.log_every or max(1, run.steps // 100)
            cadence, save = (
                Cadence(run.steps, *periods, run.checkpoint_seconds),
                partial(save_policy, folder.policy, description, policy),
            )
            work = ModelTraining(ensemble, rules, config)
            Loop(work, cadence, folder, description, save, evaluate).run(self._fit_summary(ensemble), self.quiet)
            draw_curve(folder, self.data["name"])

    def _description(self) -> dict[str, Any]:
        return {
            "data": self.data,
            "functions": [name for name in NAMES if getattr(self.rules, name)],
            "eval_env": record_of(self.eval_source) if self.eval_source else None,
            "options": to_options(self.config),
            "departures": presets.departures(self.config),
            "versions": library_versions(),
        }

    def _introduction(self, controller: RecurrentController) -> str:
        """What was understood, and what is about to happen."""
        config, data, fit = self.config, self.data, self.config.ensemble
        logged = "" if data["mean_return"] is None else f", mean return {data['mean_return']:.5g}"
        lines = {
            "data": f"{data['name']}: {data['steps']:,} steps, {data['episodes']:,} episodes{logged}",
            "columns": column_list(data["columns"]),
            "notes": "\n".join(data["notes"]),
            "observations": self.rules.observations.layout,
            "actions": self.rules.actions.space,
            "horizon": f"{config.simulation.horizon:,} steps ({data['horizon_reason']})",
            "models": f"{fit.models} of {fit.model_depth} x {fit.model_width}, {fit.model_updates:,} updates",
            "agent": f"recurrent PPO, {count_parameters(controller.network):,} parameters, on {jax.default_backend()}",
            "schedule": f"{config.run.steps:,} steps in the models, chosen by {config.curriculum.method}",
            "folder": self.folder.path,
        }
        return aligned(lines | preset_line(config.run.preset, presets.departures(config)))

    def _fit_summary(self, ensemble: Ensemble) -> str:
        errors = ensemble.errors.dynamics
        kept = f"{ensemble.size} of {self.config.ensemble.models} models kept"
        return aligned({"fit": f"{kept}, held-out error {errors.min():.2g} to {errors.max():.2g} of the variance"})
