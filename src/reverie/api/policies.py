"""Saving, loading and scoring policies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.api.agents import build_agent, task_of
from reverie.api.env_records import source_to_evaluate
from reverie.api.matching import suited
from reverie.api.own_models import ModelFactory, own_model
from reverie.core.codecs import Codecs
from reverie.core.options import Count, Natural, Seed, checked, from_options
from reverie.core.spaces import stored_spaces
from reverie.core.trees import filled, named_arrays
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvLike
from reverie.limits import require_contained
from reverie.offline.config import OfflineConfig
from reverie.online.presets import config_class
from reverie.policies.evaluation import PARALLEL_EPISODES, Evaluation, play_episodes
from reverie.policies.policy import Controller, Policy
from reverie.policies.video import filming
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
        return Policy(filled(blank, stored.group("weights")), codecs, presented, description["env"], labels)


def evaluate(
    policy: Policy | Location,
    env: EnvLike | None = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    greedy: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    agent: ModelFactory | str | None = None,
    video: Location | None = None,
    workers: int = 0,
) -> Evaluation:
    """Play whole episodes with a policy, or with a run's, in `env`: by default the one it was trained in.

    The environment is presented as in training (action repeat, image size, sticky actions). `env_kwargs` add to
    those of training. Episode i is reset with `seed` + i. `agent` is as for `load_policy`. `video` is a new .gif,
    .webp or .png file for the first episode.
    """
    episodes, seed = checked("episodes", episodes, Count), checked("seed", seed, Seed)
    policy = policy if isinstance(policy, Policy) else load_policy(policy, agent)
    source = source_to_evaluate(policy.trained_in, env, policy.env_config, env_kwargs)
    source = source.rendering() if video else source
    batch = source.batch(min(episodes, PARALLEL_EPISODES), checked("workers", workers, Natural))
    with batch as envs, filming(video, envs, policy) as watch:
        return play_episodes(policy, suited(envs, source.name, policy), episodes, seed, greedy, watch=watch)
