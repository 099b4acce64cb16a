"""Saving and loading policies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.api.agents import build_agent, task_of
from reverie.api.own_models import ModelFactory, own_model
from reverie.core.codecs import Codecs
from reverie.core.options import from_options
from reverie.core.spaces import stored_spaces
from reverie.core.trees import filled, named_arrays
from reverie.envs.config import EnvConfig
from reverie.limits import require_contained
from reverie.offline.config import OfflineConfig
from reverie.online.presets import config_class
from reverie.policies.policy import Controller, Policy
from reverie.ppo.network import RecurrentController
from reverie.runs.folder import RunFolder
from reverie.storage import Location, open_arrays, save_arrays


def save_policy(path: Path, description: Mapping[str, Any], controller: Controller) -> None:
    """Write a file that stands alone. `description` is the run's."""
    save_arrays(path, "policy", {"run": description}, weights=named_arrays(controller))


def stored_codecs(description: Mapping[str, Any]) -> Codecs:
    image_size = description["options"].get("image_size", EnvConfig.image_size)
    return Codecs.of(*stored_spaces(description), image_size, from_logs=description["kind"] != "online")


def load_policy(run: Location, agent: ModelFactory | str | None = None, *, precision: str | None = None) -> Policy:
    """Load the policy from a run's folder, or from its `policy.npz` alone. No environment or data is needed.

    A world model of your own is code, which a run does not store. Give it again as `agent`. `precision`
    replaces the one that it was trained in.
    """
    path, agent = Path(run).expanduser(), agent or getattr(run, "agent", None)  # a `Run` may remember it
    if path.is_dir():
        require_contained(path)
    with open_arrays(RunFolder(path).policy if path.is_dir() else path, "policy") as (header, stored):
        description = header["run"]
        codecs, options = stored_codecs(description), description["options"]
        blank: Controller
        if description["kind"] == "offline":
            presented, ppo = EnvConfig(), from_options(OfflineConfig, options).ppo
            blank = RecurrentController(codecs.observations.layout, codecs.actions.layout, ppo, rng=None)
        else:
            config = from_options(
                config_class(options["agent"]), options | ({"precision": precision} if precision else {})
            )
            networks = build_agent(config, task_of(config, codecs), None, factory=own_model(agent))
            presented, blank = config.env, networks.controller()
        labels = (description["data"] or {}).get("action_labels", ())
        task = {"horizon": options.get("horizon"), "functions": description.get("functions", [])}
        return Policy(filled(blank, stored.group("weights")), codecs, presented, description["env"], labels, task)
