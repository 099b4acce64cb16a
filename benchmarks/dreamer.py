"""Time one DreamerV3 update, beside the authors' code if its path is given.

An update is batch 16 x 64 with imagination horizon 15 and 6 continuous actions, on a batch that is already on the
device.
"""

import time
from functools import partial

import jax
import numpy as np
from turns import DEVICE, HEADER, compare, parser_for, worker

from reverie.api.agents import build_agent
from reverie.core.cohorts import shared_update
from reverie.core.compilation import default_precision
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.trees import Packed
from reverie.envs.stream import Step
from reverie.online.learner import Learner
from reverie.online.presets import resolve
from reverie.online.replay import Sequences
from reverie.online.trainer import updated
from reverie.online.world_model import Task

CASES = {"vector": ObservationLayout(reals=(("vector", 24),)), "image": ObservationLayout(image=(64, 64, 3))}


def random_batch(case, config, rng):
    length, size = shape = config.learner.sequence_length, config.learner.batch_size

    def uniform(*shape):
        return rng.uniform(-1, 1, shape).astype(np.float32)

    if case == "image":
        observations = {"image": rng.integers(0, 256, (*shape, 64, 64, 3), np.uint8)}
    else:
        observations = {"reals": uniform(length, size, 24)}
    h = uniform(size, config.model.recurrent_size).astype(default_precision())
    memory = {"h": h, "z": np.zeros((size, config.model.latents), np.uint8)}
    return Sequences(Step(observations, uniform(*shape), *np.zeros((3, *shape), bool)), uniform(*shape, 6), memory)


def ours(size, case, options):
    """A function that runs a number of updates and returns their seconds."""
    config, rng = resolve({"preset": "dmc-proprio", "size": size, **options}), np.random.default_rng(0)
    task = Task(CASES[case], ActionLayout(reals=6), config.learner.discount, default_precision())
    learner = Learner(config.learner, config.optimism)
    state = jax.device_put(Packed.of(learner.initial_state(build_agent(config, task, rng))))
    batch, update = jax.device_put(random_batch(case, config, rng)), shared_update(updated, learner, None)
    numbers, draw = np.float32([config.optimism.alpha, config.optimism.eta, config.optimism.beta, 0]), np.uint32([0, 1])

    def timed(updates):
        nonlocal state
        start = time.perf_counter()
        for _ in range(updates):
            state, _, _ = update(state, batch, numbers, draw)
        jax.block_until_ready(state)
        return time.perf_counter() - start

    return timed


def theirs(arguments, case, python, precision):
    return worker(python, "dreamer_worker.py", arguments.peer, arguments.size, case, precision, DEVICE)


if __name__ == "__main__":
    parser = parser_for(__doc__, "danijar/dreamerv3", rounds=7, steps=4, untimed=1)
    parser.add_argument("--size", default="1m")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print(HEADER)
    for case in arguments.cases:
        compare(
            f"{arguments.size} {case}", arguments, partial(theirs, arguments, case), partial(ours, arguments.size, case)
        )
