"""Starting and resuming online runs."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from reverie.api.agents import build_agent
from reverie.api.policies import require_matching_spaces, save_policy
from reverie.api.runs import Run, describe_env, stored_env, stored_env_kwargs
from reverie.core import spaces
from reverie.core.codecs import ObservationCodec
from reverie.core.compilation import default_precision
from reverie.core.options import checked_options, from_options, to_options
from reverie.core.trees import count_parameters
from reverie.envs.source import EnvLike, EnvSource, import_attribute, suite_of
from reverie.envs.stream import EnvStream
from reverie.errors import ReverieError
from reverie.online import presets
from reverie.online.agent import Agent
from reverie.online.config import ADJUSTABLE, TrainConfig
from reverie.online.evaluation import PARALLEL_EPISODES, Evaluation, play_episodes
from reverie.online.loop import Loop
from reverie.online.optimism import Schedule, alpha_schedule
from reverie.online.policy import Controller, Policy
from reverie.online.trainer import Trainer
from reverie.reports.curve import draw_curve
from reverie.runs.arrays import open_arrays
from reverie.runs.folder import RunFolder, library_versions
from reverie.runs.progress import Display


def train(
    env: EnvLike,
    *,
    out: str | Path | None = None,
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
    options, schedule = split_schedule(options)
    given = checked_options(TrainConfig, options)
    suite = suite_of(env)
    presets.require_applicable(given, suite)
    source = EnvSource(env, presets.resolve(given, suite).env, env_kwargs)
    folder = RunFolder(default_folder(source.name) if out is None else out)
    folder.require_vacant()
    if source.is_instance and given.setdefault("envs", 1) > 1:
        raise ReverieError("envs cannot exceed 1 for an environment that is already made. Pass its id or factory.")
    with source.open(1) as (first,):
        config = presets.resolve(
            given, suite, ObservationCodec(first.observation_space, source.config.image_size).layout
        )
        learner = replace(config.learner, precision=config.learner.precision or default_precision())
        config = replace(config, env=source.config, learner=learner)
        with source.open(config.run.envs, [first]) as envs:
            return run_loop(envs, source, eval_env, config, schedule, folder, quiet, resuming=False)


def resume(
    run: str | Path | Run,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Continue a run from its checkpoint. `steps` may raise the budget.

    What was given as code (an environment or its factory, a schedule for α) must be given again.
    """
    folder = RunFolder(run.path if isinstance(run, Run) else run)
    stored = folder.read_config()
    options, schedule = split_schedule(options)
    given = checked_options(TrainConfig, options)
    for name, value in given.items():
        if name not in ADJUSTABLE and value != stored["options"][name]:
            raise ReverieError(
                f"{name} is {stored['options'][name]} in this run and cannot become {value}. "
                f"Only {', '.join(ADJUSTABLE)} can change; otherwise start a new run."
            )
    config = from_options(TrainConfig, stored["options"] | given)
    with open_arrays(folder.checkpoint) as (header, _):
        if config.run.steps < header["steps"]:
            raise ReverieError(f"This run has already taken {header['steps']} steps. Ask for at least that many.")
    env = stored_env(stored["env"]) if env is None else env
    source = EnvSource(env, config.env, stored_env_kwargs(stored["env"], env, env_kwargs))
    with source.open(config.run.envs) as envs:
        if len(envs) != config.run.envs:
            raise ReverieError(
                f"This run steps {config.run.envs} environments. Pass an id or factory, not an instance."
            )
        with open_arrays(folder.policy) as (header, _):
            trained_for = [spaces.rebuild(header[name]) for name in ("observation_space", "action_space")]
        require_matching_spaces(envs[0], source.name, *trained_for)
        return run_loop(envs, source, eval_env, config, schedule, folder, quiet, resuming=True)


def split_schedule(options: Mapping[str, Any]) -> tuple[dict[str, Any], Schedule | None]:
    """Take a schedule that is given as code out of the options, which are stored."""
    schedule = options.get("alpha_schedule")
    if isinstance(schedule, str) and ":" in schedule:
        schedule = import_attribute(schedule)
    return ({**options, "alpha_schedule": "custom"}, schedule) if callable(schedule) else (dict(options), None)


def default_folder(env_name: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", env_name).strip("-")
    return Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3])


def run_loop(
    envs: Sequence[gym.Env],
    source: EnvSource,
    eval_env: EnvLike | None,
    config: TrainConfig,
    schedule: Schedule | None,
    folder: RunFolder,
    quiet: bool,
    resuming: bool,
) -> Run:
    """Build everything, so that whatever can be refused is refused before the folder is touched, and then train."""
    run, stream = config.run, EnvStream(envs, config.env.image_size)
    alpha = alpha_schedule(config.optimism, run.steps, schedule)
    example = stream.reset(np.random.SeedSequence(run.seed))
    rng = None if resuming else np.random.default_rng(run.seed)
    agent = build_agent(config, stream.observations.layout, stream.actions.layout, rng)
    trainer = Trainer(agent, example, config)
    own_spaces = stream.observations.space, stream.actions.space
    description = {"env": describe_env(source), "options": to_options(config), "versions": library_versions()}
    description["departures"] = presets.departures(config)

    judge = (
        source
        if eval_env is None
        else EnvSource(eval_env, config.env, stored_env_kwargs(description["env"], eval_env, None))
    )
    shares_instance = source.is_instance and judge.env is source.env
    with ExitStack() as stack:
        eval_envs = stack.enter_context(judge.open(min(run.eval_episodes, PARALLEL_EPISODES)))
        for env in eval_envs[:1]:
            require_matching_spaces(env, judge.name, *own_spaces)

        def evaluate(controller: Controller, abandon: Callable[[], bool]) -> Evaluation:
            policy = Policy(controller, stream.observations, stream.actions, config.env, description["env"])
            seed = int(np.random.default_rng(run.seed).integers(2**30))  # the same episodes each time
            return play_episodes(policy, eval_envs, run.eval_episodes, seed, abandon=abandon)

        stack.enter_context(folder.writing())
        loop = Loop(
            trainer=trainer,
            stream=stream,
            config=config,
            folder=folder,
            display=stack.enter_context(Display(run.steps, quiet)),
            alpha=alpha,
            save_policy=partial(save_policy, folder.policy, description, *own_spaces),
            evaluate=evaluate if run.eval_episodes else None,
            eval_every=run.steps if shares_instance else run.eval_every or max(5000, run.steps // 10),
        )
        if resuming:
            loop.restore()
        else:
            folder.require_vacant()  # again, now that no other process can claim it
        if loop.steps < run.steps:
            folder.write_config(description)
            loop.display.say(introduction(source.name, stream, agent, config, folder))
            del agent
            loop.run()
        else:
            loop.display.say(f"The run is complete at {loop.steps:,} steps. Raise steps to go on.")
        draw_curve(folder, source.name)
    return Run(folder.path)


def introduction(name: str, stream: EnvStream, agent: Agent, config: TrainConfig, folder: RunFolder) -> str:
    """What was understood, and what is about to happen."""
    run, optimism = config.run, config.optimism
    protocol = f"{run.envs} at once, action repeat {config.env.action_repeat}"
    protocol += f", sticky actions {config.env.sticky_actions}" if suite_of(name) == "atari" else ""
    kind = "DreamerV3" if optimism.optimism == "none" else "Optimistic DreamerV3"
    lines = {
        "environment": f"{name}, {protocol}",
        "observations": stream.observations.layout,
        "actions": stream.actions.layout,
        "agent": f"{kind}, {count_parameters(agent):,} parameters, {config.learner.precision} on {jax.default_backend()}",
        "schedule": f"{run.steps:,} steps, {run.train_ratio / config.learner.batch_steps:.3g} updates per step",
        "folder": folder.path,
    }
    if run.preset:
        changes = [f"{key} {d['used']} (not {d['preset']})" for key, d in presets.departures(config).items()]
        lines["preset"] = run.preset + (f", except {', '.join(changes)}" if changes else "")
    return "\n".join(f"{label:<13}{text}" for label, text in lines.items())
