"""Reverie trains control policies inside learned world models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reverie.errors import ReverieError

if TYPE_CHECKING:
    from reverie.api.policies import evaluate, load_policy
    from reverie.api.runs import Run, load_run
    from reverie.api.training import resume, train
    from reverie.online.evaluation import Evaluation
    from reverie.online.policy import Policy

__all__ = ["Evaluation", "Policy", "ReverieError", "Run", "evaluate", "load_policy", "load_run", "resume", "train"]

# Imported on first use, so that `import reverie` and `reverie --help` do not import JAX.
_HOMES = {
    "Evaluation": "online.evaluation",
    "Policy": "online.policy",
    "Run": "api.runs",
    "evaluate": "api.policies",
    "load_policy": "api.policies",
    "load_run": "api.runs",
    "resume": "api.training",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reverie' has no attribute '{name}'")
    return getattr(import_module(f"reverie.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
