"""Checking that an environment suits a policy, and evaluating in it while a run trains."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from reverie.core import spaces
from reverie.envs.source import EnvSource
from reverie.errors import ReverieError
from reverie.policies.evaluation import PARALLEL_EPISODES, Evaluation, play_episodes
from reverie.policies.policy import Controller, Policy
from reverie.runs.loop import Evaluator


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
        raise mismatch(env, name, observation_space, action_space, "Use an environment like the one it was trained in.")


def mismatch(env: Any, name: str, observation_space: Any, action_space: Any, remedy: str) -> ReverieError:
    return ReverieError(
        f"{name} has observations {env.observation_space} and actions {env.action_space}, but the agent is for "
        f"{observation_space} and {action_space}. {remedy}"
    )


def adapted_to_logs(env: gym.Env, name: str, observation_space: Any, action_space: Any) -> gym.Env:
    """`env` for a policy whose spaces came from logs, which may show part of a range, or actions before clipping."""

    def outline(space: Any, root: str) -> list[Any]:
        return [(leaf.path, leaf.size, root == "action" and bool(leaf.classes)) for leaf in spaces.leaves(space, root)]

    def offers(theirs: spaces.Leaf, ours: spaces.Leaf) -> bool:
        return all((theirs.start <= ours.start) & (ours.start + ours.classes <= theirs.start + theirs.classes))

    parts = list(spaces.leaves(env.action_space, "action"))
    if not (
        outline(env.observation_space, "observation") == outline(observation_space, "observation")
        and outline(env.action_space, "action") == outline(action_space, "action")
        and all(
            offers(*pair) for pair in zip(parts, spaces.leaves(action_space, "action"), strict=True) if pair[0].classes
        )
    ):
        remedy = "Use the environment that the logs came from, or train with other --columns or --action-kind."
        raise mismatch(env, name, observation_space, action_space, remedy)

    def member(leaf: spaces.Leaf, action: Any) -> Any:
        value = np.reshape(leaf.of(action), leaf.space.shape)
        value = (value if leaf.classes else value.clip(leaf.space.low, leaf.space.high)).astype(leaf.space.dtype)
        return value.item() if isinstance(leaf.space, gym.spaces.Discrete) else value

    def converted(action: Any) -> Any:
        return spaces.assemble(env.action_space, {leaf.path: member(leaf, action) for leaf in parts})

    return gym.wrappers.TransformAction(env, converted, action_space)


def suited(envs: Sequence[gym.Env], name: str, policy: Policy) -> Sequence[gym.Env]:
    """`envs`, ready for `policy`, or a refusal."""
    if policy.trained_in is None:
        return [adapted_to_logs(env, name, policy.observation_space, policy.action_space) for env in envs]
    require_matching_spaces(envs[0], name, policy.observation_space, policy.action_space)
    return envs


@contextmanager
def periodic_evaluator(
    source: EnvSource | None, policy: Policy, episodes: int, seed: int, limit: int
) -> Iterator[Evaluator | None]:
    """Plays the same episodes each time, with `policy` given each controller's weights."""
    if source is None or not episodes:
        yield None
        return
    first_seed = int(np.random.default_rng(seed).integers(2**30))

    def evaluate(controller: Controller, abandon: Callable[[], bool]) -> Evaluation:
        return play_episodes(
            policy.with_controller(controller), envs, episodes, first_seed, limit=limit, abandon=abandon
        )

    with source.open(min(episodes, PARALLEL_EPISODES)) as copies:
        envs = suited(copies, source.name, policy)
        yield evaluate
