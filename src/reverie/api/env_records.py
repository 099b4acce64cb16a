"""What a run records of an environment, and getting the environment back without importing anything."""

import json
from collections.abc import Mapping
from typing import Any

from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvLike, EnvSource, is_instance, name_of
from reverie.errors import ReverieError

Record = Mapping[str, Any]


def is_plain_id(env: Any) -> bool:
    """Whether `env` names an environment without naming a module to import."""
    return isinstance(env, str) and ":" not in env


def record_of(source: EnvSource) -> Record:
    """Code, and keywords that JSON would alter, are not recorded and must be given again."""
    try:
        storable = json.loads(json.dumps(source.kwargs, allow_nan=False)) == source.kwargs
    except TypeError, ValueError:
        storable = False
    return {"name": source.name, "is_id": is_plain_id(source.env), "kwargs": source.kwargs if storable else None}


def recorded_id(record: Record, option: str = "env") -> str:
    if not (record["is_id"] and is_plain_id(record["name"])):
        raise ReverieError(
            f"The environment {record['name']} was given as code, and a run never imports code by itself. "
            f"Give it again with --{option.replace('_', '-')}, or {option}= in Python."
        )
    return record["name"]


def recorded_kwargs(record: Record, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The recorded keywords, with those given on top."""
    if record["kwargs"] is None and given is None:
        raise ReverieError("This run's env_kwargs could not be stored as JSON. Give env_kwargs again.")
    return {**(record["kwargs"] or {}), **(given or {})}


def recorded_judge(record: Record | None, env: EnvLike | None, kwargs: Mapping[str, Any] | None) -> EnvSource | None:
    """The environment that a run on logs is evaluated in: `env`, or the recorded one, or none."""
    if env is None and record:
        env, kwargs = recorded_id(record, "eval_env"), recorded_kwargs(record, kwargs)
    if env is None and kwargs:
        raise ReverieError("env_kwargs are for the eval_env, and there is none. Give one, or leave them out.")
    return None if env is None else EnvSource(env, EnvConfig(), kwargs)


def source_to_evaluate(
    record: Record | None, env: EnvLike | None, config: EnvConfig, kwargs: Mapping[str, Any] | None
) -> EnvSource:
    """`env`, or the recorded one. It takes the recorded keywords if it is the id or factory that they were for."""
    if record is None:
        if env is None:
            raise ReverieError("This policy was trained from logs, in no environment. Name one with --env, or env=.")
        return EnvSource(env, config, kwargs)
    env = recorded_id(record) if env is None else env
    same = not is_instance(env) and name_of(env).rpartition(":")[2] == record["name"].rpartition(":")[2]
    return EnvSource(env, config, recorded_kwargs(record, kwargs) if same else kwargs)


def source_to_resume(
    record: Record, env: EnvLike | None, config: EnvConfig, kwargs: Mapping[str, Any] | None
) -> EnvSource:
    """The recorded environment. Replay holds its steps, so whatever is known to differ is refused."""
    env = recorded_id(record) if env is None else env
    kwargs = recorded_kwargs(record, kwargs)
    if (record["is_id"] and env != record["name"]) or record["kwargs"] not in (None, kwargs):
        raise ReverieError(
            f"This run is in {record['name']} with env_kwargs {record['kwargs']}, and that cannot change. "
            "Leave out env and env_kwargs, or start a new run."
        )
    return EnvSource(env, config, kwargs)
