"""What a run will cost, from its config alone."""

import math
from typing import Any

import jax

from reverie.api.agents import build_agent, build_algorithm, task_of
from reverie.core.codecs import Codecs
from reverie.core.trees import count_parameters
from reverie.offline.config import OfflineConfig
from reverie.online.budget import ReplayBudget
from reverie.online.config import OnlineConfig
from reverie.online.logs import blank_row

OPERATIONS_PER_SECOND = 25e9
"""What these small networks reach on one core of a laptop's CPU."""
STARTING_SECONDS = 8.0


def offline_seconds(config: OfflineConfig, codecs: Codecs) -> tuple[float, float]:
    """Roughly how long fitting and training take on one core. A weight costs 2 operations forward, and 4 backward."""
    fit, ppo, seen = config.ensemble, config.ppo, codecs.observations.layout.vector_width
    inputs = seen + codecs.actions.layout.width
    model = fit.model_width * (2 * inputs + 2 * seen + (fit.model_depth - 0.75) * fit.model_width)
    policy = ppo.width * (inputs + 5 * ppo.recurrent_size) + 3 * ppo.recurrent_size**2
    fitting = 6 * (model * (fit.models + fit.judges) + policy) * fit.model_batch_size * fit.model_updates
    training = config.run.steps * (2 * model * fit.models + (2 + 6 * ppo.epochs) * policy)
    return fitting / OPERATIONS_PER_SECOND, STARTING_SECONDS + training / OPERATIONS_PER_SECOND


def online_counts(config: OnlineConfig, codecs: Codecs, frames_per_step: int) -> dict[str, Any]:
    run, plan, memory, parameters = config.run, build_algorithm(config).plan, {}, math.inf
    if run.agent != "custom":
        agent = build_agent(config, task_of(config, codecs), None)
        controller, parameters = agent.controller(), count_parameters(agent)
        memory = jax.eval_shape(lambda: controller.memory(controller.initial_state(run.envs).latent))
    trained = max(0, run.steps - plan.prefill - plan.length * run.envs)
    return {
        "parameters": parameters,
        "steps": run.steps,
        "frames": run.steps * frames_per_step,
        "updates": int(trained * run.train_ratio / config.learner.batch_steps) + (run.pretrain_updates or 0),
        "replay_bytes": ReplayBudget(blank_row(codecs, run.envs), memory, run, plan.length).saved,
    }
