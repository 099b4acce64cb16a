"""Saving, loading and scoring policies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.api.agents import build_agent, build_algorithm
from reverie.api.env_records import source_to_evaluate
from reverie.api.evaluators import suited
from reverie.api.own_models import ModelFactory, own_model
from reverie.core.codecs import ActionCodec, ObservationCodec
from reverie.core.options import Count, Seed, checked, from_options
from reverie.core.spaces import described_spaces, stored_spaces
from reverie.core.trees import filled, named_arrays
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvLike
from reverie.offline.config import OfflineConfig
from reverie.online.presets import config_class
from reverie.policies.evaluation import PARALLEL_EPISODES, Evaluation, play_episodes
from reverie.policies.policy import Controller, Policy
from reverie.ppo.network import RecurrentController
from reverie.runs.folder import RunFolder, is_offline
from reverie.storage import Location, open_arrays, save_arrays


def save_policy(path: Path, description: Mapping[str, Any], policy: Policy, controller: Controller) -> None:
    """Write `policy`, with the weights of `controller`, as a file that stands alone. `description` is the run's."""
    save_arrays(path, "policy", {**description, **described_spaces(policy)}, weights=named_arrays(controller))


def load_policy(run: Location, agent: ModelFactory | str | None = None) -> Policy:
    """Load the policy from a run's folder, or from its `policy.npz` alone. No environment or data is needed.

    A world model of your own is code, which a run does not store. Give it again as `agent`.
    """
    path, agent = Path(run).expanduser(), agent or getattr(run, "agent", None)  # a `Run` may remember it
    with open_arrays(RunFolder(path).policy if path.is_dir() else path, "policy") as (header, stored):
        observation_space, action_space = stored_spaces(header)
        actions = ActionCodec(action_space)
        blank: Controller
        if is_offline(header):
            presented, observations = EnvConfig(), ObservationCodec(observation_space, from_logs=True)
            ppo = from_options(OfflineConfig, header["options"]).ppo
            blank = RecurrentController(observations.layout, actions.layout, ppo, rng=None)
        else:
            config = from_options(config_class(header["options"]["agent"]), header["options"])
            presented, observations = config.env, ObservationCodec(observation_space, config.env.image_size)
            networks = build_agent(config, observations.layout, actions.layout, None, factory=own_model(agent))
            algorithm = build_algorithm(config)
            blank = algorithm.controller(algorithm.initial_state(networks))
        return Policy(filled(blank, stored.group("weights")), observations, actions, presented, header.get("env"))


def evaluate(
    policy: Policy | Location,
    env: EnvLike | None = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    greedy: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    agent: ModelFactory | str | None = None,
) -> Evaluation:
    """Play whole episodes with a policy, or with a run's, in `env`: by default the one it was trained in.

    The environment is presented as in training (action repeat, image size, sticky actions). `env_kwargs` add to
    those of training. Episode i is reset with `seed` + i. `agent` is as for `load_policy`.
    """
    episodes, seed = checked("episodes", episodes, Count), checked("seed", seed, Seed)
    policy = policy if isinstance(policy, Policy) else load_policy(policy, agent)
    source = source_to_evaluate(policy.trained_in, env, policy.env_config, env_kwargs)
    with source.open(min(episodes, PARALLEL_EPISODES)) as envs:
        return play_episodes(policy, suited(envs, source.name, policy), episodes, seed, greedy)
