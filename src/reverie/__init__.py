"""Reverie trains control policies inside learned world models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reverie.errors import ReverieError

if TYPE_CHECKING:
    from reverie.api.collecting import collect as collect
    from reverie.api.datasets import load_dataset as load_dataset
    from reverie.api.datasets import save_dataset as save_dataset
    from reverie.api.evaluating import evaluate as evaluate
    from reverie.api.exporting import export as export
    from reverie.api.inspecting import inspect as inspect
    from reverie.api.offline import train_offline as train_offline
    from reverie.api.online import train as train
    from reverie.api.policies import load_policy as load_policy
    from reverie.api.probing import probe as probe
    from reverie.api.reporting import report as report
    from reverie.api.resuming import resume as resume
    from reverie.api.runs import Run as Run
    from reverie.api.runs import load_run as load_run
    from reverie.api.sweeping import sweep as sweep
    from reverie.api.worlds import load_world_model as load_world_model
    from reverie.data.dataset import Dataset as Dataset
    from reverie.policies.evaluation import Evaluation as Evaluation
    from reverie.policies.policy import Policy as Policy
    from reverie.runs.verdicts import Verdict as Verdict
    from reverie.studies.folder import Study as Study
    from reverie.worlds.model import LearnedWorld as LearnedWorld

# Imported on first use, so that `import reverie` and `reverie --help` do not import JAX.
_HOMES = {
    "Dataset": "data.dataset",
    "Evaluation": "policies.evaluation",
    "LearnedWorld": "worlds.model",
    "Policy": "policies.policy",
    "Run": "api.runs",
    "Study": "studies.folder",
    "Verdict": "runs.verdicts",
    "collect": "api.collecting",
    "evaluate": "api.evaluating",
    "export": "api.exporting",
    "inspect": "api.inspecting",
    "load_dataset": "api.datasets",
    "load_policy": "api.policies",
    "load_run": "api.runs",
    "load_world_model": "api.worlds",
    "probe": "api.probing",
    "report": "api.reporting",
    "resume": "api.resuming",
    "save_dataset": "api.datasets",
    "sweep": "api.sweeping",
    "train": "api.online",
    "train_offline": "api.offline",
}
__all__ = ["ReverieError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reverie' has no attribute '{name}'")
    return getattr(import_module(f"reverie.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
