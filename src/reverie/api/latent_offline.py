"""Starting and resuming runs that learn a latent world model from logs alone."""

from collections.abc import Mapping
from typing import Any

from reverie.api import logs
from reverie.api.agents import resolved_config, split_code
from reverie.api.env_records import recorded_judge
from reverie.api.latent import LatentLaunch, Logs, resumed_config
from reverie.api.launching import Audience
from reverie.api.policies import stored_codecs
from reverie.api.runs import Run
from reverie.core.codecs import Codecs
from reverie.core.options import option_names
from reverie.data.dataset import Dataset
from reverie.data.files import DataLike
from reverie.envs.source import EnvLike, EnvSource
from reverie.errors import ReverieError
from reverie.offline.config import OfflineConfig
from reverie.online import presets
from reverie.online.config import RunConfig
from reverie.runs.folder import RunFolder

DEFAULTS = {"steps": 5000, "envs": 1, "optimism": "none", "log_every": 100, "replay_memory": 0.25}
"""Steps count updates here. Optimism could never be checked against the world."""


def train_latent(
    record: Mapping[str, Any],
    dataset: Dataset,
    folder: RunFolder,
    judge: EnvSource | None,
    audience: Audience,
    options: Mapping[str, Any],
) -> Run:
    options, code = split_code(options)
    agent = options.get("agent", RunConfig.agent)
    for name in (options.keys() & option_names(OfflineConfig)) - option_names(presets.config_class(agent)):
        raise ReverieError(f"{name} is for an ensemble, and these logs train a latent world model. Leave it out.")
    given = DEFAULTS | presets.checked_for(agent, options)
    if (given["envs"], given["optimism"]) != (1, "none"):
        raise ReverieError("With no environment there are no envs to step, and no optimism to check. Leave them out.")
    logs.require_settled(dataset)
    codecs = Codecs.of(
        dataset.observation_space, dataset.action_space, presets.resolve(given).env.image_size, from_logs=True
    )
    config = resolved_config(given, None, codecs, dataset)
    LatentLaunch(
        config, folder, codecs, None, Logs(record, dataset), judge and judge.presented(config.env), code, audience
    ).run(new=True)
    return Run(folder.path, code.model)


def resume_latent(
    folder: RunFolder,
    *,
    data: DataLike | None = None,
    eval_env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    stored, audience = folder.read_config(), Audience.taken_from(options)
    config, code = resumed_config(folder, options)
    dataset = None if folder.checkpoint.exists() else logs.loaded_again(stored["data"], data)
    judge = recorded_judge(stored["eval_env"], eval_env, env_kwargs)
    LatentLaunch(
        config,
        folder,
        stored_codecs(stored),
        None,
        Logs(stored["data"], dataset),
        judge and judge.presented(config.env),
        code,
        audience,
    ).run(new=False)
    return Run(folder.path, code.model)
