"""Time what optimism about reward adds to an update under the default settings, sampling from replay included."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from reverie.api.agents import build_agent, build_algorithm
from reverie.core.compilation import default_precision
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.envs.stream import Step
from reverie.online.optimism import Lean
from reverie.online.presets import resolve
from reverie.online.trainer import Trainer
from reverie.online.world_model import Task

CASES = {
    "4": (ObservationLayout(reals=(("x", 4),)), ActionLayout(classes=(2,))),
    "24": (ObservationLayout(reals=(("x", 24),)), ActionLayout(reals=6)),
    "256": (ObservationLayout(reals=(("x", 256),)), ActionLayout(classes=(2,))),
    "image": (ObservationLayout(image=(64, 64, 3)), ActionLayout(classes=(4,))),
}


def random_step(layout, envs, rng):
    if layout.image:
        observations = {"image": rng.integers(0, 256, (envs, *layout.image), np.uint8)}
    else:
        observations = {"reals": rng.standard_normal((envs, layout.real_width), np.float32)}
    return Step(observations, rng.random(envs, np.float32), *np.zeros((3, envs), bool))


def filled_trainer(agent, case, optimism, folder):
    config, rng = resolve({"agent": agent, "optimism": optimism}, None, *CASES[case]), np.random.default_rng(0)
    task = Task(*CASES[case], config.learner.discount, default_precision())
    steps = [random_step(task.observations, config.run.envs, rng) for _ in range(200)]
    trainer = Trainer(build_algorithm(config), build_agent(config, task, rng), task, steps[0], config, folder)
    for count, step in enumerate(steps):
        trainer.act(step, np.ones(config.run.envs, bool), count)
    return trainer


def seconds_of(trainer, updates):
    start = time.perf_counter()
    for _ in range(updates):
        trainer.update(*trainer.sample(), Lean(beta=1.0), 0.0)
        trainer.wait()
    return (time.perf_counter() - start) / updates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", default=["dreamer", "storm"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    print("| Agent | Observation | none, ms | reward, ms | Median of paired ratios |\n" + "|---" * 5 + "|")
    for agent in arguments.agents:
        for case in arguments.cases:
            with TemporaryDirectory() as folder:
                trainers = [filled_trainer(agent, case, kind, Path(folder, kind)) for kind in ("none", "reward")]
                rounds = [[seconds_of(trainer, 10) for trainer in trainers] for _ in range(1 + arguments.rounds)]
            plain, curious = 1000 * np.transpose(rounds[1:])
            times = f"{np.median(plain):.1f} | {np.median(curious):.1f}"
            print(f"| {agent} | {case} | {times} | {np.median(curious / plain) - 1:+.0%} |", flush=True)
