"""Starting and resuming offline runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import jax

from reverie.api import logs
from reverie.api.env_records import record_of, recorded_judge
from reverie.api.evaluators import LEAST_EPISODE_LIMIT, periodic_evaluator
from reverie.api.latent_offline import train_latent
from reverie.api.launching import Audience, Stage, configurable
from reverie.api.policies import save_policy
from reverie.api.runs import Run, adjusted_options, vacant_folder
from reverie.core.codecs import Codecs
from reverie.core.images import image_shape
from reverie.core.options import checked_options, option_names, to_options
from reverie.core.spaces import described_spaces, leaves, stored_spaces
from reverie.core.trees import count_parameters
from reverie.data import files
from reverie.data.config import DATA_OPTIONS
from reverie.data.dataset import Dataset, Ending
from reverie.data.inference import inferred_horizon
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvLike, EnvSource, import_attribute
from reverie.errors import ReverieError
from reverie.offline import presets
from reverie.offline.baseline import Baseline
from reverie.offline.config import OfflineConfig
from reverie.offline.examples import Encoded
from reverie.offline.fitting import Fitter
from reverie.offline.history import chosen_history
from reverie.offline.judging import Judges
from reverie.offline.rules import NAMES, Rules
from reverie.offline.selection import Selection
from reverie.offline.storage import Fitted, fit_in_folder, fit_once, load_fitted
from reverie.offline.trainer import ModelTraining
from reverie.online.presets import CONFIGS
from reverie.policies.policy import Policy
from reverie.ppo.network import RecurrentController
from reverie.runs.folder import RunFolder, library_versions
from reverie.runs.loop import Cadence
from reverie.runs.progress import Display
from reverie.runs.words import aligned, preset_line
from reverie.storage import Location, writing

Function = Callable[..., Any] | str | None
"""A function, or module:name."""


LATENT_OPTIONS = set().union(*map(option_names, CONFIGS.values())) - option_names(OfflineConfig)


@configurable
def train_offline(
    data: files.DataLike | None = None,
    *,
    out: Location | None = None,
    eval_env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    observation_space: gym.Space | None = None,
    action_space: gym.Space | None = None,
    reward_fn: Function = None,
    termination_fn: Function = None,
    start_fn: Function = None,
    shared_models: Location | None = None,
    **options: Any,
) -> Run:
    """Fit world models to `data`, which is anything that `load_dataset` takes, and train a policy inside them.

    `options` are those of `reverie offline --help`, with underscores. `out` must be new or empty, and is by default a
    new folder under `runs`. Returns in `eval_env` are only logged. `reward_fn` and `termination_fn` take an
    observation, an action and the next observation, and `start_fn` a JAX key. They replace what the logs would teach.
    Runs that are given one `shared_models` folder fit each ensemble only once. Logs with images, or an `agent`, train a
    latent world model in place of the ensemble.
    """
    assert data is not None
    audience = Audience.taken_from(options)
    reading = {name: options[name] for name in options.keys() & DATA_OPTIONS}
    if not options.keys() & LATENT_OPTIONS:  # a mistake is refused before the logs are read
        checked_options(OfflineConfig, {name: value for name, value in options.items() if name != "preset"})
    functions = imported(reward_fn=reward_fn, termination_fn=termination_fn, start_fn=start_fn)
    folder, judge = vacant_folder(out, logs.name_of(data)), recorded_judge(None, eval_env, env_kwargs)
    dataset = logs.load(data, data_config := logs.data_config(reading), observation_space, action_space)
    if "agent" in options or any(map(image_shape, leaves(dataset.observation_space, "observation"))):
        if functions:
            raise ReverieError(
                f"{min(functions)} is for an ensemble on vectors. Put its results into the logs instead."
            )
        if shared_models:
            raise ReverieError("shared_models is for an ensemble, and this is a latent world model. Leave it out.")
        others = {name: options[name] for name in options.keys() - reading.keys()}
        return train_latent(logs.record_of(data, dataset, data_config), dataset, folder, judge, audience, others)

    given = checked_options(OfflineConfig, options)
    config, rules = presets.resolve(given), rules_for(dataset.observation_space, dataset.action_space, functions)
    dataset = prepared(dataset, rules, config)
    config, findings = fitted_to(dataset, rules, given)
    record = logs.record_of(data, dataset, data_config) | findings
    EnsembleLaunch(config, folder, record, rules, judge, audience, shared_models).run(dataset, new=True)
    return Run(folder.path)


def resume_offline(
    folder: RunFolder,
    *,
    data: files.DataLike | None = None,
    eval_env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    shared_models: Location | None = None,
    **options: Any,
) -> Run:
    stored, audience = folder.read_config(), Audience.taken_from(options)
    rules = stored_rules(stored, {name: options.pop(name, None) for name in NAMES})
    config = presets.resolve(adjusted_options(folder, OfflineConfig, options))
    judge, record = recorded_judge(stored["eval_env"], eval_env, env_kwargs), stored["data"]
    prepare = partial(prepared, rules=rules, config=config)
    dataset = None if folder.models.exists() else logs.loaded_again(record, data, prepare)
    EnsembleLaunch(config, folder, record, rules, judge, audience, shared_models).run(dataset, new=False)
    return Run(folder.path)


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
    rules = Rules(*Codecs.of(observation_space, action_space, from_logs=True), **functions)
    rules.require_traceable()
    return rules


def stored_rules(stored: Mapping[str, Any], given: Mapping[str, Function]) -> Rules:
    """The rules of a run, from the same functions given again."""
    functions = imported(**given)
    for name in functions.keys() - set(stored.get("functions", ())):
        raise ReverieError(f"This run has no {name}, and that cannot change. Leave it out, or start a new run.")
    require_given(stored.get("functions", ()), functions)
    return rules_for(*stored_spaces(stored), functions)


def require_given(names: Iterable[str], functions: Mapping[str, Any]) -> None:
    for name in set(names) - functions.keys():
        raise ReverieError(
            f"This run's {name} was given as code, and a run never imports code by itself. "
            f"Give it again with --{name.replace('_', '-')}, or {name}= in Python."
        )


def prepared(data: Dataset, rules: Rules, config: OfflineConfig) -> Dataset:
    """The steps to fit."""
    logs.require_settled(data, bool(rules.reward_fn), bool(rules.termination_fn))
    data = rules.rewarded(data)
    return data.subsample(config.run.transitions, config.run.seed) if config.run.transitions else data


def fitted_to(data: Dataset, rules: Rules, given: Mapping[str, Any]) -> tuple[OfflineConfig, dict[str, Any]]:
    """The config with all that the data settles, and what a run records of that."""
    config = presets.resolve(given)
    horizon, reason = (config.simulation.horizon, "as given") if config.simulation.horizon else inferred_horizon(data)
    history = config.ensemble.history or chosen_history(data, config.run.seed)
    if history > 1 and not data.is_connected:
        raise ReverieError(
            "These steps are not in the order of their episodes, so they have no past. Leave out history."
        )
    can_end = rules.termination_fn or (data.endings == Ending.TERMINATED).any()
    suited = presets.laptop_options(rules.observations.layout, rules.actions.layout, horizon if can_end else 1)
    findings = {"horizon_reason": reason, "baseline": Baseline.of(data, rules, horizon)._asdict()}
    return presets.resolve({**given, "horizon": horizon, "history": history}, suited), findings


@dataclass(frozen=True)
class EnsembleLaunch:
    """An offline run, new or resumed, whose config is resolved."""

    config: OfflineConfig
    folder: RunFolder
    data: Mapping[str, Any]
    """What is recorded of the logs."""
    rules: Rules
    judge: EnvSource | None
    audience: Audience
    shared_models: Location | None

    def run(self, dataset: Dataset | None, new: bool) -> None:
        """Fit `dataset`, if the models are not fitted yet, and train. What can be refused is refused before that."""
        config, run, folder, rules = self.config, self.config.run, self.folder, self.rules
        fitter = (
            None
            if dataset is None
            else Fitter(Encoded(dataset, config.ensemble.history or 1), config.ensemble, run.seed)
        )
        blank = RecurrentController(rules.observations.layout, rules.actions.layout, config.ppo, rng=None)
        policy = Policy(blank, rules.codecs, EnvConfig(), None, self.data["action_labels"])
        description, limit = self._description(), max(LEAST_EPISODE_LIMIT, config.simulation.horizon or 0)

        evaluator = periodic_evaluator(self.judge, policy, run.eval_episodes, run.seed, limit)
        with evaluator as evaluate, folder.writing(new):
            Display(0, self.audience.quiet).say(self._introduction(blank))
            if fitter:
                folder.write_config(description)
                fit = partial(fit_in_folder, fitter, folder, config, self.audience.quiet)
                identity = [self.data["checksum"], run.seed, asdict(config.ensemble), described_spaces(policy)]
                fit_once(fit, folder, self.shared_models, [*identity, config.ppo.width, config.ppo.recurrent_size])
            fitted, baseline = load_fitted(folder, rules.codecs, config), Baseline(**self.data["baseline"])
            judges = Judges(fitted.judges, fitted.clone, rules, config.simulation, baseline)
            selection = Selection(judges, fitted.clone, config, partial(self._save_candidate, description))
            periods = run.eval_every or max(1, run.steps // 10), run.log_every or max(1, run.steps // 100)
            work = ModelTraining(fitted, rules, selection, config)
            cadence = Cadence(run.steps, *periods, run.checkpoint_seconds)
            Stage(folder, description, evaluate, self.audience).perform(work, cadence, self._fit_summary(fitted))

    def _save_candidate(self, description: Mapping[str, Any], number: int, controller: RecurrentController) -> None:
        with writing(self.folder.candidates):
            self.folder.candidates.mkdir(exist_ok=True)
        save_policy(self.folder.candidates / f"{number}.npz", description, controller)

    def _description(self) -> dict[str, Any]:
        return {
            "kind": "offline",
            "env": None,
            "data": self.data,
            "functions": [name for name in NAMES if getattr(self.rules, name)],
            "eval_env": record_of(self.judge) if self.judge else None,
            "options": to_options(self.config),
            "departures": presets.departures(self.config),
            "versions": library_versions(),
            **described_spaces(self.rules.codecs),
        }

    def _introduction(self, controller: RecurrentController) -> str:
        """What was understood, and what is about to happen."""
        config, fit = self.config, self.config.ensemble
        size = f"{fit.model_depth} x {fit.model_width}"
        lines = {
            **logs.lines_of(self.data),
            "observations": self.rules.observations.layout,
            "actions": self.rules.actions.space,
            "horizon": f"{config.simulation.horizon:,} steps ({self.data['horizon_reason']})",
            "models": f"{fit.models} and {fit.judges} judges, of {size}, {fit.model_updates:,} updates",
            "history": f"{fit.history} observations" if fit.history != 1 else "",
            "agent": f"recurrent PPO, {count_parameters(controller.network):,} parameters, on {jax.default_backend()}",
            "schedule": f"{config.run.steps:,} steps in the models, chosen by {config.curriculum.method}",
            "folder": self.folder.path,
        }
        return aligned(lines | preset_line(config.run.preset, presets.departures(config)))

    def _fit_summary(self, fitted: Fitted) -> str:
        ensemble = fitted.training.ensemble
        errors = ensemble.errors.dynamics
        kept = f"{ensemble.size} of {self.config.ensemble.models} models kept"
        return aligned({"fit": f"{kept}, held-out error {errors.min():.2g} to {errors.max():.2g} of the variance"})
