"""Starting and resuming online runs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from reverie.api.agents import build_agent, build_algorithm
from reverie.api.env_records import record_of, recorded_id, source_to_resume
from reverie.api.evaluators import periodic_evaluator, require_matching_spaces
from reverie.api.own_models import ModelFactory, own_model
from reverie.api.policies import save_policy
from reverie.api.runs import Run, adjusted_options, vacant_folder
from reverie.core.codecs import ActionCodec, ObservationCodec
from reverie.core.compilation import default_precision
from reverie.core.options import from_options, to_options
from reverie.core.spaces import stored_spaces
from reverie.core.trees import count_parameters
from reverie.envs.source import EnvLike, EnvSource, import_attribute, suite_of
from reverie.envs.stream import EnvStream
from reverie.errors import ReverieError
from reverie.online import presets
from reverie.online.config import OnlineConfig, RunConfig
from reverie.online.loop import Interaction
from reverie.online.optimism import Schedule, alpha_schedule
from reverie.online.trainer import Trainer
from reverie.policies.evaluation import STEP_LIMIT
from reverie.policies.policy import Policy
from reverie.reports.curve import draw_curve
from reverie.runs.folder import RunFolder, library_versions
from reverie.runs.loop import Cadence, Loop, stored_position
from reverie.runs.progress import aligned, preset_line
from reverie.storage import Location, open_arrays


def train(
    env: EnvLike,
    *,
    out: Location | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Train an agent in `env`: an id, a `gymnasium.Env`, or a function that makes one.

    `options` are those of `reverie train --help`, with underscores. `out` must be new or empty, and is by default
    a new folder under `runs`. Evaluation uses further copies of `env`, or `eval_env` if given. An instance has no
    copies, so without `eval_env` it is evaluated only at the end.
    """
    options, code = split_code(options)
    given = presets.checked_for(options.get("agent", RunConfig.agent), options)
    suite = suite_of(env)
    presets.require_applicable(given, suite)
    source = EnvSource(env, presets.resolve(given, suite).env, env_kwargs)
    folder = vacant_folder(out, source.name)
    if source.is_instance and given.setdefault("envs", 1) > 1:
        raise ReverieError("envs cannot exceed 1 for an environment that is already made. Pass its id or factory.")
    with source.open(1) as (first,):
        observations = ObservationCodec(first.observation_space, source.config.image_size).layout
        config = presets.resolve(given, suite, observations, ActionCodec(first.action_space).layout)
        learner = replace(config.learner, precision=config.learner.precision or default_precision())
        config = replace(config, env=source.config, learner=learner)
        with source.open(config.run.envs, [first]) as envs:
            Launch(config, folder, source, eval_env, code, quiet).run(envs)
    return Run(folder.path, code.model)


def resume_online(
    folder: RunFolder,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    stored = folder.read_config()
    options, code = split_code(options)
    kind = presets.config_class(stored["options"]["agent"])
    config = from_options(kind, adjusted_options(folder, kind, options))
    taken = stored_position(folder).steps
    source = source_to_resume(stored["env"], env, config.env, env_kwargs)
    if eval_env is None and stored["eval_env"]:
        eval_env = recorded_id(stored["eval_env"], "eval_env")
    with source.open(config.run.envs) as envs:
        if len(envs) != config.run.envs:
            raise ReverieError(
                f"This run steps {config.run.envs} environments. Pass an id or factory, not an instance."
            )
        with open_arrays(folder.policy, "policy") as (header, _):
            require_matching_spaces(envs[0], source.name, *stored_spaces(header))
        Launch(config, folder, source, eval_env, code, quiet).run(envs, resume_at=taken)
    return Run(folder.path, code.model)


class Code(NamedTuple):
    schedule: Schedule | None
    model: ModelFactory | None


def split_code(options: Mapping[str, Any]) -> tuple[dict[str, Any], Code]:
    """Take what is given as code out of the options, which are stored."""
    schedule = options.get("alpha_schedule")
    if isinstance(schedule, str) and ":" in schedule:
        schedule = import_attribute(schedule)
    code = Code(schedule if callable(schedule) else None, own_model(options.get("agent")))
    return {
        **options,
        **{name: "custom" for name, given in zip(("alpha_schedule", "agent"), code, strict=True) if given},
    }, code


@dataclass(frozen=True)
class Launch:
    """An online run, new or resumed, whose config is resolved."""

    config: OnlineConfig
    folder: RunFolder
    source: EnvSource
    eval_env: EnvLike | None
    code: Code
    quiet: bool

    def run(self, envs: Sequence[gym.Env], resume_at: int | None = None) -> None:
        """Build everything first, so that what can be refused is refused before the folder is touched. Then train."""
        config, run, folder = self.config, self.config.run, self.folder
        alpha = alpha_schedule(config.optimism, run.steps, self.code.schedule)
        stream = EnvStream(envs, config.env.image_size)
        first = stream.reset(np.random.SeedSequence([run.seed, resume_at or 0]))
        rng = np.random.default_rng(run.seed) if resume_at is None else None
        agent = build_agent(
            config, stream.observations.layout, stream.actions.layout, rng, first.observation, self.code.model
        )
        introduction, description = self._introduction(stream, agent), self._description()
        trainer = Trainer(build_algorithm(config), agent, stream.actions.layout, first, config)
        del agent  # the trainer has its own copy
        work = Interaction(trainer, stream, first, config, alpha)
        policy = Policy(work.controller, stream.observations, stream.actions, config.env, description["env"])
        # Where episodes need not end, evaluation would otherwise cost far more than training.
        limit = min(STEP_LIMIT, max(5000, run.steps // run.envs))

        evaluator = periodic_evaluator(self._eval_source, policy, run.eval_episodes, run.seed, limit)
        with evaluator as evaluate, folder.writing(new=resume_at is None):
            cadence = Cadence(run.steps, self._eval_every, run.log_every, run.checkpoint_seconds)
            save = partial(save_policy, folder.policy, description, policy)
            Loop(work, cadence, folder, description, save, evaluate).run(introduction, self.quiet)
            draw_curve(folder, self.source.name)
        if not trainer.counters.updates:
            warnings.warn(
                "The budget ended before training began, so the policy is untrained. Raise steps.", stacklevel=3
            )

    @property
    def _eval_source(self) -> EnvSource:
        if self.eval_env is None or self.eval_env == self.source.env:
            return self.source
        return EnvSource(self.eval_env, self.config.env)

    @property
    def _eval_every(self) -> int:
        run = self.config.run
        if self.source.is_instance and self._eval_source is self.source:
            return run.steps  # evaluating in the one instance would cut a training episode short
        return run.eval_every or max(5000, run.steps // 10)

    def _description(self) -> dict[str, Any]:
        return {
            "env": record_of(self.source),
            "eval_env": None if self._eval_source is self.source else record_of(self._eval_source),
            "options": to_options(self.config),
            "departures": presets.departures(self.config),
            "versions": library_versions(),
        }

    def _introduction(self, stream: EnvStream, agent: Any) -> str:
        """What was understood, and what is about to happen."""
        config, run = self.config, self.config.run
        protocol = f"{run.envs} at once, action repeat {config.env.action_repeat}"
        protocol += f", sticky actions {config.env.sticky_actions}" if suite_of(self.source.env) == "atari" else ""
        kind = {"dreamer": "DreamerV3", "storm": "STORM"}.get(run.agent) or type(agent.model).__name__
        kind = kind if config.optimism.optimism == "none" else f"Optimistic {kind}"
        plan = build_algorithm(config).plan
        device = f"{config.learner.precision} on {jax.default_backend()}"
        prefill = plan.prefill + plan.length * run.envs
        pace = f"{run.train_ratio / config.learner.batch_steps:.3g} updates per step from about step {prefill:,}"
        when = "at the end" if self._eval_every >= run.steps else f"every {self._eval_every:,} steps"
        lines = {
            "environment": f"{self.source.name}, {protocol}",
            "observations": stream.observations.layout,
            "actions": stream.actions.layout,
            "agent": f"{kind}, {count_parameters(agent):,} parameters, {device}",
            "schedule": f"{run.steps:,} steps, {pace}",
            "evaluation": f"{run.eval_episodes} episodes {when}" if run.eval_episodes else "off",
            "folder": self.folder.path,
        }
        return aligned(lines | preset_line(run.preset, presets.departures(config)))
