"""Starting and resuming online runs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from reverie.api.env_records import recorded_id, source_to_resume
from reverie.api.launch import Launch
from reverie.api.policies import require_matching_spaces
from reverie.api.runs import Run
from reverie.core import spaces
from reverie.core.compilation import default_precision
from reverie.core.options import checked_options, from_options
from reverie.envs.source import EnvLike, EnvSource, import_attribute, suite_of
from reverie.envs.stream import EnvStream
from reverie.errors import ReverieError
from reverie.online import presets
from reverie.online.config import ADJUSTABLE, TrainConfig
from reverie.online.optimism import Schedule
from reverie.runs.arrays import open_arrays
from reverie.runs.folder import Location, RunFolder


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
        probe = EnvStream([first], source.config.image_size)
        config = presets.resolve(given, suite, probe.observations.layout, probe.actions.layout)
        learner = replace(config.learner, precision=config.learner.precision or default_precision())
        config = replace(config, env=source.config, learner=learner)
        with source.open(config.run.envs, [first]) as envs:
            Launch(config, folder, source, eval_env, schedule, quiet).run(envs)
    return Run(folder.path)


def resume(
    run: Location,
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
    folder = RunFolder(run)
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
    with open_arrays(folder.checkpoint, "checkpoint") as (header, _):
        taken = header["position"]["steps"]
    if config.run.steps < taken:
        raise ReverieError(f"This run has already taken {taken} steps. Ask for at least that many.")
    source = source_to_resume(stored["env"], env, config.env, env_kwargs)
    if eval_env is None and stored["eval_env"]:
        eval_env = recorded_id(stored["eval_env"], "eval_env")
    with source.open(config.run.envs) as envs:
        if len(envs) != config.run.envs:
            raise ReverieError(
                f"This run steps {config.run.envs} environments. Pass an id or factory, not an instance."
            )
        with open_arrays(folder.policy, "policy") as (header, _):
            trained_for = [spaces.rebuild(header[name]) for name in ("observation_space", "action_space")]
        require_matching_spaces(envs[0], source.name, *trained_for)
        Launch(config, folder, source, eval_env, schedule, quiet).run(envs, resume_at=taken)
    return Run(folder.path)


def split_schedule(options: Mapping[str, Any]) -> tuple[dict[str, Any], Schedule | None]:
    """Take a schedule that is given as code out of the options, which are stored."""
    schedule = options.get("alpha_schedule")
    if isinstance(schedule, str) and ":" in schedule:
        schedule = import_attribute(schedule)
    return ({**options, "alpha_schedule": "custom"}, schedule) if callable(schedule) else (dict(options), None)


def default_folder(env_name: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", env_name).strip("-")
    return Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3])
