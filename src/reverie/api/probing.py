"""The hidden-state study of an offline run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import jax
import msgspec
import numpy as np

from reverie.api.env_records import recorded_judge
from reverie.api.matching import suited
from reverie.api.offline import Function, stored_rules
from reverie.api.policies import load_policy
from reverie.core.options import Count, Seed, checked, from_options
from reverie.envs.source import EnvLike
from reverie.errors import ReverieError
from reverie.offline import hidden_states
from reverie.offline.config import OfflineConfig
from reverie.offline.curricula import Fixed
from reverie.offline.hidden_states import HiddenStates
from reverie.offline.simulator import ModelSimulator
from reverie.offline.storage import load_fitted
from reverie.ppo.real import HostEnvs
from reverie.reports.hidden_states import draw_hidden_states
from reverie.runs.folder import RunFolder
from reverie.storage import Location


def probe(
    run: Location,
    env: EnvLike | None = None,
    *,
    rollouts: int = 10,
    steps: int = 200,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    reward_fn: Function = None,
    termination_fn: Function = None,
    start_fn: Function = None,
) -> HiddenStates:
    """Play an offline run's policy in each of its models, and in `env`, and tell them apart by its recurrent state.

    Each source gets `rollouts` episodes of up to `steps`. The picture goes into the run's folder.
    """
    rollouts = checked("rollouts", rollouts, Annotated[int, msgspec.Meta(ge=2)])
    steps, seed, folder = checked("steps", steps, Count), checked("seed", seed, Seed), RunFolder(run)
    if (stored := folder.read_config())["kind"] != "offline":
        raise ReverieError(f"{folder.path} has one model. Give a run that was trained in an ensemble.")
    config, policy, source = (
        from_options(OfflineConfig, stored["options"]),
        load_policy(run),
        recorded_judge(None, env, env_kwargs),
    )
    rules = stored_rules(stored, {"reward_fn": reward_fn, "termination_fn": termination_fn, "start_fn": start_fn})
    ensemble = load_fitted(folder, rules.codecs, config).training.ensemble
    play = jax.jit(hidden_states.first_episodes, static_argnums=(2, 3))
    real_key, model_key = jax.random.split(jax.random.key(seed))
    steps = min(steps, config.simulation.horizon or steps)

    played: dict[str, Any] = {}
    if source:
        with source.batch(rollouts) as envs:
            real, batches = HostEnvs(suited(envs, source.name, policy), rules.observations, rules.actions), []
            for key in jax.random.split(real_key, rollouts // len(envs)):  # an instance plays them in turn
                batches.append(jax.device_get(play(policy.controller, real, len(envs), steps, key)))
                real.raise_failure()
        played["real"] = [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]
    count, whole = ensemble.size, replace(config.simulation, logged_starts=0.0)
    simulator = ModelSimulator(ensemble, Fixed(count), whole, config.ppo.discount, rules, staggered=False)
    imagined = jax.device_get(play(policy.controller, simulator, count * rollouts, steps, model_key))
    played |= {f"model {index}": [array[index::count] for array in imagined] for index in range(count)}

    states, alive = map(np.stack, zip(*played.values(), strict=True))
    result = hidden_states.study(tuple(played), states, alive, seed)
    draw_hidden_states(folder, result)
    return result
