"""Runs the authors' DreamerV3 for `whole_runs.py`, until a given update. It draws no frames that are only logged."""

import functools
import itertools
import os
import sys

import jax
import numpy as np

checkout, updates, *flags = sys.argv[1:]
sys.path.insert(0, checkout)

from dreamerv3.main import main  # noqa: E402
from embodied.jax import Agent  # noqa: E402

train, counter = Agent.train, itertools.count(1)


def counted(agent, *arguments):
    agent.jaxcfg.profiler = False
    result = train(agent, *arguments)
    if next(counter) == int(updates):
        jax.block_until_ready(agent.params)
        os._exit(0)
    return result


Agent.train = counted
if "dmc_proprio" in flags:
    os.environ["MUJOCO_GL"] = "disable"
    from dm_control.mujoco import Physics
    from embodied.envs.dmc import DMC

    Physics.render = lambda *_, **__: np.zeros((64, 64, 3), np.uint8)
    step, spaces = DMC.step, DMC.obs_space.func

    def unlogged(entries):
        return {name: entry for name, entry in entries.items() if name != "log/image"}

    DMC.step = lambda *arguments: unlogged(step(*arguments))
    DMC.obs_space = property(functools.cache(lambda env: unlogged(spaces(env))))
main(flags)
