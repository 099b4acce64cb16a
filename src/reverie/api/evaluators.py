"""Evaluating in an environment while a run trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from reverie.api.matching import suited
from reverie.envs.source import EnvSource
from reverie.policies.evaluation import PARALLEL_EPISODES, Evaluation, play_episodes
from reverie.policies.policy import Controller, Policy
from reverie.runs.loop import Evaluator

LEAST_EPISODE_LIMIT = 5000
"""An evaluation cuts no episode that is shorter."""


@contextmanager
def periodic_evaluator(
    source: EnvSource | None, policy: Policy, episodes: int, seed: int, limit: int, workers: int | None = 0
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

    with source.batch(min(episodes, PARALLEL_EPISODES), workers) as envs:
        suited(envs, source.name, policy)
        yield evaluate
