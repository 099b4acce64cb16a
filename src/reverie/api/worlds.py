"""Loading the world model of a run."""

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import gymnasium as gym
import jax

from reverie.api.logs import replay_of
from reverie.api.offline import Function, stored_rules
from reverie.api.policies import load_policy
from reverie.core.codecs import Codecs
from reverie.core.options import from_options
from reverie.data.formats.native import read_native
from reverie.data.inference import inferred_horizon
from reverie.errors import ReverieError
from reverie.offline.baseline import Baseline
from reverie.offline.config import OfflineConfig
from reverie.offline.curricula import Fixed
from reverie.offline.judging import Judges
from reverie.offline.predictor import EnsemblePredictor
from reverie.offline.rules import Rules
from reverie.offline.simulator import ModelSimulator
from reverie.offline.storage import load_fitted
from reverie.online.storm.predictor import StormPredictor
from reverie.runs.folder import RunFolder
from reverie.runs.metrics import read_metrics
from reverie.runs.words import leaning_of
from reverie.storage import Location
from reverie.worlds.model import LearnedWorld, Provenance

CONTEXT = 4
LATEST_STEPS = 20_000


def load_world_model(
    run: Location, *, reward_fn: Function = None, termination_fn: Function = None, start_fn: Function = None
) -> LearnedWorld:
    """The world model in a run's folder. An offline run's functions, if it had any, must be given again."""
    folder = RunFolder(run)
    stored = folder.read_config()
    rules = stored_rules(stored, {"reward_fn": reward_fn, "termination_fn": termination_fn, "start_fn": start_fn})
    return ensemble_world(folder, stored, rules) if stored["kind"] == "offline" else latent_world(folder, stored)


def ensemble_world(folder: RunFolder, stored: Mapping[str, Any], rules: Rules) -> LearnedWorld:
    config, layout = from_options(OfflineConfig, stored["options"]), rules.observations.layout
    (ensemble, _), panel, clone = load_fitted(folder, rules.codecs, config)
    judges = Judges(panel, clone, rules, config.simulation, Baseline(**stored["data"]["baseline"]))
    simulator = ModelSimulator(
        ensemble, Fixed(ensemble.size), config.simulation, config.ppo.discount, rules, noise_share=judges.noise_share
    )

    def starts() -> Any:
        drawn = rules.starts(4096, jax.random.key(0)).T if rules.start_fn else ensemble.survey.starts
        return layout.from_vectors(jax.device_get(drawn))

    context = (config.ensemble.history or 1) - 1
    provenance = Provenance("none", simulator.horizon, context, starts, cache(partial(read_native, folder.held_out)))
    return LearnedWorld(EnsemblePredictor(simulator), rules.codecs, provenance)


def time_limit(stored: Mapping[str, Any]) -> int | None:
    """In decisions, if the run's options or Gymnasium's registry state it."""
    env, options = stored["env"] or {}, stored["options"]
    registered = getattr(gym.registry.get(env.get("name", "")), "max_episode_steps", None)
    frames = (env.get("kwargs") or {}).get("max_episode_steps", registered)
    limits = [options["time_limit"], frames and math.ceil(frames / (options["action_repeat"] or 1))]
    return min((limit for limit in limits if limit and limit > 0), default=None)


def latent_world(folder: RunFolder, stored: Mapping[str, Any]) -> LearnedWorld:
    options = stored["options"]
    if options["agent"] == "custom":
        raise ReverieError(
            "This run's world model is your own, and has no decoder that Reverie knows. Use it directly."
        )
    policy, data = load_policy(folder.path), replay_of(folder, LATEST_STEPS)
    controller = policy.controller
    predictor = (
        StormPredictor(controller.model, controller.statistics) if options["agent"] == "storm" else controller.model
    )

    def starts() -> Any:
        codec = Codecs.of(data.observation_space, data.action_space, options["image_size"]).observations
        return codec.encode_batch(jax.tree.map(lambda x: x[-1000:], data.episodes.starts))

    horizon, leaning = time_limit(stored) or inferred_horizon(data)[0], leaning_of(options, read_metrics(folder))
    provenance = Provenance(options["optimism"], horizon, CONTEXT, starts, lambda: data, leaning)
    return LearnedWorld(predictor, policy.codecs, provenance)
