"""The smallest agents that still have every part."""

import jax
import numpy as np

from reverie.api.agents import build_agent, build_algorithm
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.envs.stream import Step
from reverie.online.optimism import Lean
from reverie.online.presets import resolve
from reverie.online.replay import Sequences
from reverie.online.storm.learner import Batch
from reverie.online.world_model import Task

TINY = {
    **{"recurrent_size": 16, "blocks": 2, "latents": 4, "classes": 3, "width": 8, "depth": 1, "conv_channels": 2},
    **{"actor_critic_width": 8, "actor_critic_depth": 1, "reward_bins": 41, "value_bins": 41, "warmup_updates": 0},
    **{"batch_size": 4, "sequence_length": 8, "imagination_starts": 8, "imagination_horizon": 4},
}
TINY_STORM = {
    **{
        "agent": "storm",
        "latents": 4,
        "classes": 3,
        "width": 8,
        "depth": 1,
        "layers": 2,
        "heads": 2,
        "conv_channels": 2,
    },
    **{"actor_critic_width": 8, "actor_critic_depth": 1, "reward_bins": 41, "value_bins": 41, "history": 4},
    **{
        "batch_size": 4,
        "sequence_length": 7,
        "imagination_batch": 8,
        "imagination_context": 3,
        "imagination_horizon": 4,
    },
}
SILENT = {"quiet": True, "report": False}
QUICK = TINY | {"envs": 2, "train_ratio": 4, "eval_episodes": 2, "log_every": 50} | SILENT
NO_LEAN = Lean()


def task_for(config, observations, actions):
    return Task(observations, actions, config.learner.discount, config.learner.precision or "float32")


def learner_and_state(**options):
    config = resolve((TINY_STORM if options.get("agent") == "storm" else TINY) | options)
    agent = build_agent(
        config, task_for(config, ObservationLayout(reals=(("x", 3),)), ActionLayout(reals=2)), np.random.default_rng(0)
    )
    learner = build_algorithm(config)
    return learner, learner.initial_state(agent)


def random_batch(size=TINY["batch_size"]):
    rng, shape = np.random.default_rng(1), (TINY["sequence_length"], size)
    never = np.zeros(shape, bool)
    steps = Step({"reals": rng.standard_normal((*shape, 3), np.float32)}, rng.random(shape, np.float32), *[never] * 3)
    memory = {
        "h": np.zeros((size, TINY["recurrent_size"]), np.float32),
        "z": np.zeros((size, TINY["latents"]), np.uint8),
    }
    return Sequences(steps, rng.standard_normal((*shape, 2), np.float32), memory)


def batch_for(agent, size=TINY["batch_size"], contexts=TINY_STORM["imagination_batch"]):
    """STORM also takes the contexts that it imagines from."""
    if agent != "storm":
        return random_batch(size)
    return Batch(random_batch(size), jax.tree.map(lambda x: x[:4], random_batch(contexts)._replace(memory={})))
