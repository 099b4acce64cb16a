"""Times updates of the authors' DreamerV3 for `dreamer.py`. Runs in the peer's own interpreter.

Each line on standard input is a number of updates to run, and is answered with the seconds that they took.
"""

import sys
import tempfile
import time
from pathlib import Path

import elements
import jax
import numpy as np
from ruamel.yaml import YAML

checkout, size, case, precision, platform = sys.argv[1:]
answers, sys.stdout = sys.stdout, sys.stderr
sys.path.insert(0, checkout)

from dreamerv3.agent import Agent  # noqa: E402

presets = YAML(typ="safe").load(Path(checkout, "dreamerv3/configs.yaml"))
config = elements.Config(presets["defaults"]).update(presets[f"size{size}"])
device = {"platform": platform, "compute_dtype": precision, "prealloc": False}
# Everything that is not the update is off: the acting copy of the weights, reports and profiling.
device |= {"enable_policy": False, "precompile": False, "profiler": False}
device |= {"deterministic": False, "autotune": 4}  # XLA's own defaults; the authors' trade speed for repeatability
shared = ("seed", "batch_size", "batch_length", "replay_context", "report_length", "replica", "replicas")

observations = {name: elements.Space(bool) for name in ("is_first", "is_last", "is_terminal")}
observations["reward"] = elements.Space(np.float32)
observations[case] = elements.Space(np.uint8, (64, 64, 3)) if case == "image" else elements.Space(np.float32, (24,))
actions = {"action": elements.Space(np.float32, (6,), -1, 1)}


def random_batch(spaces):
    rng = np.random.default_rng(0)
    batch = {}
    for name, space in spaces.items():
        shape = (config.batch_size, config.batch_length + config.replay_context, *space.shape)
        if name == "image":
            batch[name] = rng.integers(0, 256, shape, np.uint8)
        elif np.issubdtype(space.dtype, np.floating):
            batch[name] = rng.uniform(-1, 1, shape).astype(space.dtype)
        else:
            batch[name] = np.zeros(shape, space.dtype)
    return batch


with tempfile.TemporaryDirectory() as logdir:
    settings = {**config.agent, **{name: config[name] for name in shared}, "jax": {**config.jax, **device}}
    agent = Agent(observations, actions, elements.Config(**settings, logdir=logdir))
    batch = next(iter(agent.stream([random_batch(agent.spaces)] * 8)))
    carry = agent.init_train(config.batch_size)
    print(f"JAX {jax.__version__}", file=answers, flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            carry, _, _ = agent.train(carry, dict(batch))
        jax.block_until_ready(agent.params)
        print(time.perf_counter() - start, file=answers, flush=True)
