"""Checking that an environment suits a policy or a log."""

import warnings
from typing import Any

import numpy as np

from reverie.core import spaces
from reverie.core.codecs import members_of
from reverie.core.images import image_shape
from reverie.envs.batch import Envs, is_with_mask
from reverie.errors import ReverieError
from reverie.policies.policy import Policy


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


def adapt_to_logs(env: Envs, name: str, observation_space: Any, action_space: Any) -> None:
    """For a policy whose spaces came from logs, which may show part of a range, or actions before clipping."""

    def outline(space: Any, root: str) -> list[Any]:
        parts = spaces.leaves(space, root)
        return [(leaf.path, size(leaf), root == "action" and bool(leaf.classes)) for leaf in parts]

    def size(leaf: spaces.Leaf) -> Any:
        return (shape[2], leaf.space.dtype.kind == "f") if (shape := image_shape(leaf)) else leaf.size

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

    own = env.action_space
    env.converted = lambda action: members_of(own, {leaf.path: np.asarray(leaf.of(action)) for leaf in parts})[0]
    env.action_space = action_space


def suited(envs: Envs, name: str, policy: Policy) -> Envs:
    """`envs`, made ready for `policy`, or a refusal."""
    envs.masked = is_with_mask(policy.observation_space) and not envs.has_own_mask
    if policy.trained_in is None:
        adapt_to_logs(envs, name, policy.observation_space, policy.action_space)
    else:
        require_matching_spaces(envs, name, policy.observation_space, policy.action_space)
    if policy.action_labels:
        numbers = ", ".join(f"{index} for {label}" for index, label in enumerate(policy.action_labels))
        warnings.warn(
            f"{name} is given {numbers}. If it numbers them otherwise, train with --action-labels.", stacklevel=3
        )
    return envs
