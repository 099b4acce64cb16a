"""What starting any kind of run has in common: its config file, its audience and the loop around its work."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import Any

from reverie.api.env_records import recorded_id, recorded_kwargs
from reverie.api.policies import save_policy
from reverie.core.spaces import stored_spaces
from reverie.errors import ReverieError
from reverie.extras import require_extra
from reverie.runs.folder import RunFolder
from reverie.runs.loop import Cadence, Evaluator, Loop, Work
from reverie.runs.metrics import Callback
from reverie.runs.mirrors import weights_and_biases
from reverie.storage import Location, parse_versioned, read_document, read_toml


@dataclass(frozen=True)
class Audience:
    """Who hears of a run. None of this is stored with it."""

    quiet: bool = False
    callbacks: Sequence[Callback] = ()
    wandb: str | None = None
    report: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise ReverieError("callbacks must be a list of functions, each of which takes a row of metrics.")
        if self.wandb:
            require_extra("wandb", "wandb")

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Audience:
        return cls(**{name: options.pop(name) for name in cls.__annotations__ if name in options})


@dataclass(frozen=True)
class Stage:
    """A run's folder, which the caller holds, and all that surrounds the work done in it."""

    folder: RunFolder
    description: Mapping[str, Any]
    evaluate: Evaluator | None
    audience: Audience

    def perform(self, work: Work, cadence: Cadence, introduction: str) -> None:
        folder, audience, callbacks = self.folder, self.audience, list(self.audience.callbacks)
        if self.description["kind"] != "online":
            callbacks = list(map(blind_to_the_world, callbacks))
        with ExitStack() as stack:
            if audience.wandb:
                callbacks.append(stack.enter_context(weights_and_biases(audience.wandb, folder.path, self.description)))
            save = partial(save_policy, folder.policy, self.description)
            Loop(work, cadence, folder, self.description, save, self.evaluate, callbacks).run(
                introduction, audience.quiet
            )
        if audience.report:
            from reverie.api.reporting import finish_run  # Matplotlib is slow to import

            finish_run(folder)


def blind_to_the_world(callback: Callback) -> Callback:
    """It hears of real returns, but they cannot choose where a run on logs stops."""

    @wraps(callback, ("__name__",), ())
    def call(row: dict[str, Any]) -> Any:
        answer = callback(dict(row))
        return None if "eval/return" in row else answer

    return call


def configurable[Call: Callable[..., Any]](function: Call) -> Call:
    """Lets the file that `config` names stand in for any argument that is not given."""

    @wraps(function)
    def call(*positional: Any, config: Location | None = None, **keywords: Any) -> Any:
        first = next(iter(signature(function).parameters))
        signature(function).bind_partial(*positional)
        given = dict(zip([first], positional, strict=False)) | keywords
        arguments = (read_config_file(Path(config).expanduser(), first, given) if config else {}) | given
        if arguments.get(first) is None:
            raise ReverieError(f"No {first.upper()} is given. Name it, or give a --config that does.")
        return function(**arguments)

    return call  # type: ignore[return-value]


def read_config_file(path: Path, subject: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A TOML file of keywords, or a run's config. `subject` is "env" or "data"."""
    if not path.exists():
        raise ReverieError(f"{path} does not exist. Give a TOML file of options, or a run's config.json.")
    if path.is_dir() or path.suffix.lower() == ".json":
        path = RunFolder(path).config if path.is_dir() else path
        return repeated(parse_versioned(read_document(path), path), subject, given)
    return {name.replace("-", "_"): value for name, value in read_toml(path).items()}


def repeated(stored: Mapping[str, Any], subject: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that began a run. What was code must be `given`."""
    if (subject == "env") != (stored.get("kind") == "online"):
        command = "train" if stored.get("kind") == "online" else "offline"
        raise ReverieError(f"This config is that of another kind of run. Give it to: reverie {command}")
    arguments = dict(stored["options"])
    for name in ("env", "eval_env"):
        if stored.get(name) and (name not in given or name == "env"):
            arguments[name] = given.get(name) or recorded_id(stored[name], name)
            if name == "env" or subject == "data":
                arguments["env_kwargs"] = recorded_kwargs(stored[name], given.get("env_kwargs"))
    if (logs := stored.get("data")) and "data" not in given:
        if not logs["paths"]:
            raise ReverieError("This run's data was not in a file. Give it again.")
        arguments |= {"data": logs["paths"], **logs["options"]}
        if subject == "data":
            arguments |= dict(zip(("observation_space", "action_space"), stored_spaces(logs), strict=True))
    for name in set(stored.get("functions", ())) - given.keys():
        raise ReverieError(f"This run's {name} was code, which a run never imports. Give --{name.replace('_', '-')}.")
    return arguments
