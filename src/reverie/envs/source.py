"""Everything that can name an environment, turned into Gymnasium environments."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from reverie.core.options import signature, suggestion
from reverie.core.spaces import MASK
from reverie.envs.batch import Envs
from reverie.envs.config import SUITE_OPTIONS, EnvConfig
from reverie.envs.copies import Copies, InProcesses, InTurn, Vectorised, five_values, one_number
from reverie.errors import ReverieError
from reverie.extras import require_extra
from reverie.processes import available_cores

if TYPE_CHECKING:
    from reverie.envs.pure import PureEnv

type EnvLike = str | gym.Env | gym.vector.VectorEnv | Callable[..., Any]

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


class MaskInInfo(gym.Wrapper):
    """Stable-Baselines3's `action_masks` method, as Gymnasium's entry of the info."""

    def reset(self, **kwargs: Any) -> Any:
        return self._with_mask(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._with_mask(self.env.step(action))

    def _with_mask(self, result: Any) -> Any:
        return *result[:-1], {**(result[-1] or {}), MASK: self.env.get_wrapper_attr("action_masks")()}


class FiveValues(gym.Wrapper):
    """For other wrappers, which would take a step's result apart unchecked."""

    def step(self, action: Any) -> Any:
        return five_values(self.env.step(action))


def open_registered(source: EnvSource, specs: Mapping[str, Any], count: int) -> Any:
    """For another process, which lacks the ids that the user's script has registered."""
    gym.registry.update(specs)
    return source.open(count)


class EnvSource:
    """Makes copies of one environment. An instance is lent as it is: it has no copies and is never closed."""

    def __init__(self, env: EnvLike, config: EnvConfig, kwargs: Mapping[str, Any] | None = None) -> None:
        self.env, self.kwargs = env, dict(kwargs or {})
        self.config = with_default_repeat(config, env)
        self.name, self.is_instance = name_of(env), is_instance(env)
        self._made: list[Any] = []
        self.pure: PureEnv | None = None
        """The environment as JAX functions, once a copy of such a one has been made."""
        if self.is_instance and self.kwargs:
            raise ReverieError("env_kwargs cannot reach an environment that is already made. Pass its id or factory.")

    def presented(self, config: EnvConfig) -> EnvSource:
        return EnvSource(self.env, config, self.kwargs)

    def rendering(self) -> EnvSource:
        """The same environment, told to draw pictures if it is one that must be."""
        creator: Any = self.env
        if isinstance(creator, str):
            factory = import_attribute(creator) if ":" in creator else None
            creator = factory or getattr(gym.registry.get(creator.rpartition(":")[2]), "entry_point", None)
            creator = gym.envs.registration.load_env_creator(creator) if isinstance(creator, str) else creator
        if not (callable(creator) and "render_mode" in signature(creator).parameters):
            return self
        return EnvSource(self.env, self.config, {"render_mode": "rgb_array", **self.kwargs})

    @contextmanager
    def batch(self, count: int, workers: int | None = 0) -> Iterator[Envs]:
        """`count` copies, spread over `workers` processes, or the one instance or vector environment."""
        if workers is None:  # on spare cores, for the environments that are known to be slow
            is_slow = suite_of(self.env) == "atari" or self.config.pixels
            workers = max(0, len(available_cores()) - 2) if is_slow and count > 1 else 0
        if workers and self.is_instance:
            raise ReverieError("An environment that is already made stays in this process. Pass its id or factory.")
        with ExitStack() as stack:
            copies: Copies
            if workers:
                own = {name: x for name, x in gym.registry.items() if not str(x.entry_point).startswith("gymnasium.")}
                specs = {name: x for name, x in own.items() if name == self.env or callable(self.env)}
                opener = partial(open_registered, EnvSource(self.env, self.config, self.kwargs), specs)
                copies = InProcesses(opener, count, min(count, workers), stack)
            else:
                envs = stack.enter_context(self.open(count))
                copies = (
                    Vectorised(envs[0], self.config.action_masks)
                    if isinstance(envs[0], gym.vector.VectorEnv)
                    else InTurn(envs)
                )
            yield Envs(copies, self.config)

    @contextmanager
    def open(self, count: int) -> Iterator[list[Any]]:
        """`count` copies, or the one instance or vector environment."""
        with ExitStack() as stack:
            envs: list[Any] = []
            while len(envs) < (1 if self.is_instance else count):
                env = self._checked(self.env if self.is_instance else self._construct())
                if any(env.unwrapped is other.unwrapped for other in self._made):
                    raise ReverieError(
                        f"The factory {self.name} returns the same environment each time. "
                        "Make a new one on each call, or pass the environment itself."
                    )
                if not self.is_instance:
                    self._made.append(env)
                    stack.callback(self._made.remove, env)
                    stack.callback(env.close)
                if isinstance(env, gym.vector.VectorEnv):
                    envs = [env]
                    break
                envs.append(self._wrapped(env))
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
            if not isinstance(self.env, str):
                raise ReverieError(f"{self.name} asks Gymnasium for an id that it lacks: {error}") from error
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
            require_extra("dm_control", "dmc", "pip install --no-deps dm-control")
            from reverie.envs.dmc import DeepMindControl

            return lambda **kwargs: DeepMindControl(env.partition("/")[2], self.config, **kwargs)
        if (suite := env.partition("/")[0]) in PURE_SUITES:
            require_extra(suite, suite)
            make = importlib.import_module(f"reverie.envs.{suite}").make

            def copy(**kwargs: Any) -> gym.Env:
                from reverie.envs.pure import PureGym  # other environments need no JAX in their processes

                self.pure = self.pure or make(env.partition("/")[2], **kwargs)  # shared, so it is compiled once
                return PureGym(self.pure)

            return copy
        if ":" in env and callable(factory := import_attribute(env)):
            return factory
        if env.startswith("ALE/") or "NoFrameskip-" in env:
            require_extra("ale_py", "atari")
            importlib.import_module("ale_py")  # registers the ids
        return lambda **kwargs: gym.make(env, **kwargs)

    def _checked(self, env: Any) -> Any:
        if isinstance(env, gym.vector.VectorEnv):
            if self.config.frames_per_step > 1 or self.config.time_limit:
                raise ReverieError(
                    "action_repeat and time_limit cannot reach into a vector environment. Wrap its copies."
                )
            return env
        if not isinstance(env, gym.Env):
            raise ReverieError(
                f"Expected a gymnasium.Env but got {type(env).__name__}. "
                "Pass an id, a gymnasium.Env or a function that returns one."
            )
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise ReverieError(f"{self.name} has no {space}. Set it to a Gymnasium space in its constructor.")
        try:
            signature(env.reset).bind(seed=0)
        except TypeError:
            raise ReverieError(
                f"{self.name} cannot be seeded. Define reset(self, *, seed=None, options=None)."
            ) from None
        return env

    def _wrapped(self, env: gym.Env) -> gym.Env:
        repeat = self.config.frames_per_step
        if (
            self.config.action_masks
            and env.has_wrapper_attr("action_masks")
            and callable(env.get_wrapper_attr("action_masks"))
        ):
            env = MaskInInfo(env)
        env = FiveValues(env) if (repeat > 1 or self.config.time_limit) and not suite_of(self.env) else env
        if repeat > 1 and suite_of(self.env) is None:  # the suites repeat by themselves
            env = gym.wrappers.RepeatAction(gym.wrappers.TransformReward(env, partial(one_number, "reward")), repeat)
        return gym.wrappers.TimeLimit(env, self.config.time_limit) if self.config.time_limit else env
