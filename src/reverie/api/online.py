"""Starting and resuming runs in an environment."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from reverie.api import logs
from reverie.api.agents import Code, drafted, resolved_config
from reverie.api.env_records import recorded_id, source_to_resume
from reverie.api.latent import LatentLaunch, Logs, World, resumed_config
from reverie.api.launching import Audience, configurable
from reverie.api.matching import require_matching_spaces
from reverie.api.runs import Run, vacant_folder
from reverie.core.codecs import Codecs, Scale
from reverie.core.spaces import leaves, stored_spaces
from reverie.data.config import READING
from reverie.data.files import DataLike
from reverie.envs.source import EnvLike, EnvSource, suite_of
from reverie.envs.stream import EnvStream
from reverie.errors import ReverieError
from reverie.runs.folder import RunFolder
from reverie.storage import Location

PRETRAIN_UPDATES = 3000


@configurable
def train(
    env: EnvLike | None = None,
    *,
    out: Location | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    data: DataLike | None = None,
    **options: Any,
) -> Run:
    """Train an agent in `env`: an id, a Gymnasium environment or vector environment, or a function that makes one.

    `options` are those of `reverie train --help`, with underscores, and `callbacks`. `out` must be new or empty, and is
    by default a new folder under `runs`. Evaluation uses further copies of `env`, or `eval_env` if given. An instance
    has no copies, so without `eval_env` it is evaluated only at the end. With `data`, the agent first learns from logs.
    """
    assert env is not None
    audience = Audience.taken_from(options)
    reading = {name: options.pop(name) for name in READING if name in options}
    if data is None and (reading or options.get("pretrain_updates")):
        raise ReverieError(f"{min(reading, default='pretrain_updates')} is for logs. Give --data, or leave it out.")
    given, code, draft = drafted(options, suite := suite_of(env))
    source = EnvSource(env, draft.env, env_kwargs)
    folder = vacant_folder(out, source.name)
    with source.batch(draft.run.envs, draft.run.workers) as envs:
        if given.setdefault("envs", len(envs)) != len(envs):
            raise ReverieError(
                f"envs must be {len(envs)} for an environment that is already made. Pass the id or factory of one copy."
            )
        stream = EnvStream(envs, source.config.image_size, draft.run.seed)
        past = None if data is None else logs_for(stream.codecs, data, reading, source.config.image_size)
        if past and given.get("pretrain_updates") is None:
            given["pretrain_updates"] = PRETRAIN_UPDATES
        config = replace(
            resolved_config(given, suite, stream.codecs, past.dataset if past else None), env=source.config
        )
        launch(config, folder, World(source, stream), past, eval_env, code, audience, new=True)
    return Run(folder.path, code.model)


def logs_for(codecs: Codecs, data: DataLike, reading: Mapping[str, Any], image_size: int) -> Logs:
    """Logs in the environment's own spaces, but that their images may have another size."""
    config, observations = logs.data_config(reading), codecs.observations
    dataset = logs.load(data, config, None if observations.cameras else observations.space, codecs.actions.space)
    found = Codecs.of(dataset.observation_space, codecs.actions.space, image_size).observations.layout
    if replace(found, gains=observations.layout.gains) != observations.layout:  # logs do not show their bounds
        raise ReverieError(f"The logs observe {found}, and the environment {observations.layout}. Give logs of it.")
    for leaf in (leaf for leaf in leaves(dataset.action_space, "action") if not leaf.classes):
        scale = Scale.of(leaf.of(codecs.actions.space))
        low, high = (scale.values(np.full(leaf.space.shape, end)) for end in (-1.0, 1.0))
        if (scale.is_open & ((leaf.space.low < low - 1e-3) | (leaf.space.high > high + 1e-3))).any():
            raise ReverieError(
                f"The logged actions span {leaf.space}, which the agent cannot reach. Give --action-bounds."
            )
    logs.require_settled(dataset)
    return Logs(logs.record_of(data, dataset, config), dataset)


def resume_online(
    folder: RunFolder,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    data: DataLike | None = None,
    **options: Any,
) -> Run:
    stored, audience = folder.read_config(), Audience.taken_from(options)
    config, code = resumed_config(folder, options)
    source = source_to_resume(stored["env"], env, config.env, env_kwargs)
    if eval_env is None and stored["eval_env"]:
        eval_env = recorded_id(stored["eval_env"], "eval_env")
    past = Logs(stored["data"], None) if stored["data"] else None
    if past and not folder.checkpoint.exists():
        past = past._replace(dataset=logs.loaded_again(past.record, data))
    with source.batch(config.run.envs, config.run.workers) as envs:
        if len(envs) != config.run.envs:
            raise ReverieError(
                f"This run steps {config.run.envs} environments, not {len(envs)}. Give what it began with."
            )
        stream = EnvStream(envs, config.env.image_size, config.run.seed)
        require_matching_spaces(envs, source.name, *stored_spaces(stored))
        launch(config, folder, World(source, stream), past, eval_env, code, audience, new=False)
    return Run(folder.path, code.model)


def launch(
    config: Any,
    folder: RunFolder,
    world: World,
    past: Logs | None,
    eval_env: EnvLike | None,
    code: Code,
    audience: Audience,
    new: bool,
) -> None:
    is_same = eval_env is None or eval_env == world.source.env
    judge = world.source if is_same else EnvSource(eval_env, config.env)  # type: ignore[arg-type]
    if not LatentLaunch(config, folder, world.stream.codecs, world, past, judge, code, audience).run(new):
        warnings.warn("The budget ended before training began, so the policy is untrained. Raise steps.", stacklevel=4)
