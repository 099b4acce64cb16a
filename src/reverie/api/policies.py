"""Saving, loading and scoring policies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.api.agents import build_agent
from reverie.api.env_records import source_to_evaluate
from reverie.core import spaces
from reverie.core.codecs import ActionCodec, ObservationCodec
from reverie.core.options import Count, Seed, checked, from_options
from reverie.core.trees import filled, named_arrays
from reverie.envs.source import EnvLike
from reverie.errors import ReverieError
from reverie.online.config import TrainConfig
from reverie.online.evaluation import PARALLEL_EPISODES, Evaluation, play_episodes
from reverie.online.policy import Controller, Policy
from reverie.runs.arrays import open_arrays, save_arrays
from reverie.runs.folder import Location, RunFolder


def save_policy(
    path: Path, description: Mapping[str, Any], observation_space: Any, action_space: Any, controller: Controller
) -> None:
    """Write a file that stands alone. `description` is the run's stored config."""
    described = {"observation_space": spaces.describe(observation_space), "action_space": spaces.describe(action_space)}
    save_arrays(path, "policy", {**description, **described}, weights=named_arrays(controller))


def load_policy(run: Location) -> Policy:
    """Load the policy from a run's folder, or from its `policy.npz` alone. No environment or replay is needed."""
    path = Path(run).expanduser()
    with open_arrays(RunFolder(path).policy if path.is_dir() else path, "policy") as (header, stored):
        config = from_options(TrainConfig, header["options"])
        observations = ObservationCodec(spaces.rebuild(header["observation_space"]), config.env.image_size)
        actions = ActionCodec(spaces.rebuild(header["action_space"]))
        agent = build_agent(config, observations.layout, actions.layout, rng=None)
        controller = filled(Controller(agent.model, agent.actor), stored.group("weights"))
        return Policy(controller, observations, actions, config.env, header["env"])


def require_matching_spaces(env: Any, name: str, observation_space: Any, action_space: Any) -> None:
    """Observations may have other bounds, which play no part. Actions are scaled by theirs."""

    def outline(space: Any) -> list[Any]:
        parts = spaces.leaves(space, "observation")
        return [
            (leaf.path, leaf.space.shape, leaf.classes, leaf.start.tolist(), leaf.space.dtype == "uint8")
            for leaf in parts
        ]

    def scales(space: Any) -> list[Any]:
        return [(leaf.path, spaces.describe(leaf.space)) for leaf in spaces.leaves(space, "action")]

    if outline(env.observation_space) != outline(observation_space) or scales(env.action_space) != scales(action_space):
        raise ReverieError(
            f"{name} has observations {env.observation_space} and actions {env.action_space}, but the agent is for "
            f"{observation_space} and {action_space}. Use an environment like the one it was trained in."
        )


def evaluate(
    policy: Policy | Location,
    env: EnvLike | None = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    greedy: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Play whole episodes with a policy, or with a run's, in `env`: by default the one it was trained in.

    The environment is presented as in training (action repeat, image size, sticky actions). `env_kwargs` add to
    those of training. Episode i is reset with `seed` + i.
    """
    episodes, seed = checked("episodes", episodes, Count), checked("seed", seed, Seed)
    policy = policy if isinstance(policy, Policy) else load_policy(policy)
    source = source_to_evaluate(policy.trained_in, env, policy.env_config, env_kwargs)
    with source.open(min(episodes, PARALLEL_EPISODES)) as envs:
        require_matching_spaces(envs[0], source.name, policy.observation_space, policy.action_space)
        return play_episodes(policy, envs, episodes, seed, greedy)
