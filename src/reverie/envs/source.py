"""Everything that can name an environment, turned into Gymnasium environments."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym

from reverie.core.options import suggestion
from reverie.envs.config import SUITE_OPTIONS, EnvConfig
from reverie.envs.pure import PureEnv, PureGym
from reverie.errors import ReverieError

EnvLike: TypeAlias = str | gym.Env | Callable[..., gym.Env]

PURE_SUITES = ("gymnax", "brax")


def suite_of(env: EnvLike) -> str | None:
    prefix = env.partition("/")[0] if isinstance(env, str) and "/" in env else None
    return prefix if prefix in SUITE_OPTIONS else None


def is_instance(env: EnvLike) -> bool:
    return not isinstance(env, str) and not callable(env)


def name_of(env: EnvLike) -> str:
    if isinstance(env, str):
        return env
    if is_instance(env):
        spec = getattr(env, "spec", None)
        return spec.id if spec else type(getattr(env, "unwrapped", env)).__name__
    return getattr(env, "__name__", type(env).__name__)


def with_default_repeat(config: EnvConfig, env: EnvLike) -> EnvConfig:
    return replace(config, action_repeat=config.action_repeat or (4 if suite_of(env) == "atari" else 1))


def import_attribute(reference: str) -> Any:
    """The object that `module:name` refers to, or None if the module has no such attribute."""
    module, _, name = reference.partition(":")
    if (here := str(Path.cwd())) not in sys.path:  # as for `python -m`; an installed command does not search there
        sys.path.append(here)
    try:
        return getattr(importlib.import_module(module), name, None)
    except (ImportError, ValueError, TypeError) as error:
        raise ReverieError(
            f"Cannot import '{module}' for '{reference}': {error}. Install it, or run from the folder that holds it."
        ) from error


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ReverieError(
            f"This environment needs {module}, which is not installed. "
            f"In Reverie's folder, run: pip install '.[{extra}]' (or, if make set it up: make extras)"
        )


class ActionRepeat(gym.Wrapper):
    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self._repeat = repeat

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        total = 0.0
        for _ in range(self._repeat):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward  # type: ignore[operator]
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class EnvSource:
    """Makes copies of one environment. An instance is lent as it is: it has no copies and is never closed."""

    def __init__(self, env: EnvLike, config: EnvConfig, kwargs: Mapping[str, Any] | None = None) -> None:
        self.env, self.kwargs = env, dict(kwargs or {})
        self.config = with_default_repeat(config, env)
        self.name, self.is_instance = name_of(env), is_instance(env)
        self._pure: PureEnv | None = None
        if self.is_instance and self.kwargs:
            raise ReverieError("env_kwargs cannot reach an environment that is already made. Pass its id or factory.")

    @contextmanager
    def open(self, count: int, already_open: Sequence[gym.Env] = ()) -> Iterator[list[gym.Env]]:
        """`count` copies in all, or the one instance."""
        with ExitStack() as stack:
            envs = list(already_open)
            while len(envs) < (min(1, count) if self.is_instance else count):
                env = self._checked(self.env if self.is_instance else self._construct())
                if any(env.unwrapped is other.unwrapped for other in envs):
                    raise ReverieError(
                        f"The factory {self.name} returns the same environment each time. "
                        "Make a new one on each call, or pass the environment itself."
                    )
                envs.append(self._wrapped(env if self.is_instance else stack.enter_context(env)))
            yield envs

    def _construct(self) -> Any:
        constructor = self._constructor()
        try:
            return constructor(**self.kwargs)
        except ReverieError:
            raise
        except ModuleNotFoundError as error:
            raise ReverieError(f"{self.name} needs the module {error.name}. Install it.") from error
        except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
            hint = suggestion(
                self.name, gym.registry, "Give a Gymnasium id, module:callable, atari/…, dmc/…, gymnax/… or brax/…."
            )
            raise ReverieError(f"There is no environment '{self.name}'. {hint}") from error
        except (gym.error.Error, ImportError) as error:
            raise ReverieError(f"Gymnasium cannot make '{self.name}': {error}") from error
        except Exception as error:
            # A fault inside the user's own constructor keeps its traceback.
            called_wrongly = isinstance(error, TypeError) and len(traceback.extract_tb(error.__traceback__)) == 1
            if not (self.kwargs or called_wrongly):
                raise
            cause = f"{type(error).__name__}: {error}"
            raise ReverieError(f"{self.name} rejects its env_kwargs ({cause}). Correct them.") from error

    def _constructor(self) -> Callable[..., Any]:
        env = self.env
        if not isinstance(env, str):
            return env  # type: ignore[return-value]
        if suite_of(env) == "atari":
            require_extra("ale_py", "atari")
            from reverie.envs.atari import Atari

            return lambda **kwargs: Atari(env.partition("/")[2], self.config, **kwargs)
        if suite_of(env) == "dmc":
            require_extra("dm_control", "dmc")
            from reverie.envs.dmc import DeepMindControl

            return lambda **kwargs: DeepMindControl(env.partition("/")[2], self.config, **kwargs)
        if (suite := env.partition("/")[0]) in PURE_SUITES:
            require_extra(suite, suite)
            make = importlib.import_module(f"reverie.envs.{suite}").make

            def copy(**kwargs: Any) -> PureGym:
                self._pure = self._pure or make(env.partition("/")[2], **kwargs)  # shared, so it is compiled once
                return PureGym(self._pure)

            return copy
        if ":" in env and callable(factory := import_attribute(env)):
            return factory
        if env.startswith("ALE/") or "NoFrameskip-" in env:
            require_extra("ale_py", "atari")
            importlib.import_module("ale_py")  # registers the ids
        return lambda **kwargs: gym.make(env, **kwargs)

    def _checked(self, env: Any) -> gym.Env:
        if isinstance(env, gym.vector.VectorEnv):
            raise ReverieError("A vector environment was given. Pass the id or factory of one copy, and set envs.")
        if not isinstance(env, gym.Env):
            raise ReverieError(
                f"Expected a gymnasium.Env but got {type(env).__name__}. "
                "Pass an id, a gymnasium.Env or a function that returns one."
            )
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise ReverieError(f"{self.name} has no {space}. Set it to a Gymnasium space in its constructor.")
        try:
            inspect.signature(env.reset).bind(seed=0)
        except TypeError:
            raise ReverieError(
                f"{self.name} cannot be seeded. Define reset(self, *, seed=None, options=None)."
            ) from None
        return env

    def _wrapped(self, env: gym.Env) -> gym.Env:
        repeat = self.config.frames_per_step
        if repeat > 1 and suite_of(self.env) is None:  # the suites repeat by themselves
            env = ActionRepeat(env, repeat)
        return gym.wrappers.TimeLimit(env, self.config.time_limit) if self.config.time_limit else env
