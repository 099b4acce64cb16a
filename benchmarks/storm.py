"""Time one whole training step of STORM at its published sizes, beside the authors' code if its path is given.

A step acts, samples replay, updates the world model on 16 x 64 frames, imagines 1,024 rollouts and updates the
actor-critic. There are 18 actions, and the environment's own time is left out.
"""

import time
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from turns import DEVICE, HEADER, compare, parser_for, worker

from reverie.api.agents import build_agent, build_algorithm
from reverie.core.compilation import default_precision
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.envs.stream import Step
from reverie.online.optimism import Lean
from reverie.online.presets import resolve
from reverie.online.replay import Row
from reverie.online.trainer import Trainer
from reverie.online.world_model import Task

ACTIONS = 18


def ours(options):
    config, rng = resolve({"agent": "storm", "preset": "atari100k", "steps": 2000, **options}), np.random.default_rng(0)
    actions = ActionLayout(classes=(ACTIONS,))

    def random_step():
        return Step(
            {"image": rng.integers(0, 256, (1, 64, 64, 3), np.uint8)}, np.zeros(1, np.float32), *np.zeros((3, 1), bool)
        )

    task = Task(ObservationLayout(image=(64, 64, 3)), actions, config.learner.discount, default_precision())
    folder, moved = TemporaryDirectory(), np.ones(1, bool)
    trainer = Trainer(
        build_algorithm(config), build_agent(config, task, rng), task, random_step(), config, Path(folder.name)
    )
    for _ in range(1100):
        trainer.replay.add(
            Row(random_step(), np.eye(ACTIONS, dtype=np.float32)[rng.integers(ACTIONS, size=1)]), {}, moved
        )

    def timed(steps, folder=folder):  # the folder lasts as long as this function
        start = time.perf_counter()
        for count in range(steps):
            trainer.act(random_step(), moved, count)
            trainer.update(*trainer.sample(), Lean(*attrgetter("alpha", "eta", "beta")(config.optimism)), 0.0)
        trainer.wait()
        return time.perf_counter() - start

    return timed


if __name__ == "__main__":
    arguments = parser_for(__doc__, "weipu-zhang/STORM", rounds=3, steps=1, untimed=0).parse_args()

    def theirs(python, precision):
        return worker(python, "storm_worker.py", arguments.peer, precision, DEVICE, str(ACTIONS))

    print(HEADER)
    compare("STORM", arguments, theirs, ours)
