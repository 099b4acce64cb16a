"""Scoring a policy, in an environment or from logs."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from reverie.api.env_records import source_to_evaluate
from reverie.api.matching import suited
from reverie.api.own_models import ModelFactory
from reverie.api.policies import load_policy
from reverie.core.options import Count, Natural, Seed, checked
from reverie.envs.source import EnvLike
from reverie.errors import ReverieError
from reverie.policies.evaluation import PARALLEL_EPISODES, play_episodes
from reverie.policies.policy import Policy
from reverie.policies.video import filming
from reverie.storage import Location

if TYPE_CHECKING:
    from reverie.data.files import DataLike

EPISODES = 20


def evaluate(
    policy: Policy | Location | Callable[[Any], Any],
    env: EnvLike | None = None,
    *,
    data: "DataLike | None" = None,
    episodes: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    agent: ModelFactory | str | None = None,
    video: Location | None = None,
    workers: int = 0,
    **options: Any,
) -> Any:
    """Play whole `episodes` (20) with a policy, or with a run's, in `env`: by default the one it was trained in.

    The environment is presented as in training (action repeat, image size, sticky actions). `env_kwargs` add to
    those of training. Episode i is reset with `seed` + i. `agent` is as for `load_policy`. `video` is a new .gif,
    .webp or .png file for the first episode. The result is an `Evaluation`.

    With `data` in place of an environment, the result is a `Verdict` from models of those logs. `options` are then
    those of `train_offline` that describe the logs, the task and the models, and the policy may be any function of
    one observation.
    """
    seed = checked("seed", seed, Seed)
    policy = policy if callable(policy) else load_policy(policy, agent)
    if data is not None:
        from reverie.api.judging import judge  # the readers of logs are slow to import

        real = {"env": env, "episodes": episodes, "env_kwargs": env_kwargs, "video": video, "workers": workers or None}
        for name in (name for name, value in real.items() if value is not None):
            raise ReverieError(f"{name} is for a real environment, and data is in place of one. Leave out either.")
        return judge(policy, data, seed, greedy, options)
    for name in options:
        raise ReverieError(f"{name} is no option for an environment. Leave it out, or judge from logs with --data.")
    if not isinstance(policy, Policy):
        raise ReverieError("Only logs can judge a plain function. Give data, or record it with reverie.collect.")
    episodes = checked("episodes", EPISODES if episodes is None else episodes, Count)
    source = source_to_evaluate(policy.trained_in, env, policy.env_config, env_kwargs)
    source = source.rendering() if video else source
    batch = source.batch(min(episodes, PARALLEL_EPISODES), checked("workers", workers, Natural))
    with batch as envs, filming(video, envs, policy) as watch:
        return play_episodes(policy, suited(envs, source.name, policy), episodes, seed, greedy, watch=watch)
