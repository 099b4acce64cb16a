"""Time recurrent PPO on a gymnax task and in learned models of it, beside PureJaxRL's if its path is given.

Both have 128 units in every layer, 4 epochs and 4 minibatches. A step of the table is 32,768 decisions.
"""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from turns import HEADER, compare, parser_for, worker

import reverie
from reverie.core.codecs import Codecs
from reverie.core.compilation import compiled_in_place
from reverie.core.trees import Packed
from reverie.envs import gymnax
from reverie.ppo.config import PPOConfig
from reverie.ppo.learner import PPO
from reverie.ppo.network import RecurrentController
from reverie.ppo.real import CompiledEnvs

TASK, DECISIONS = "CartPole-v1", 32_768
SHAPES = {"ours": (128, 32), "theirs": (4, 128)}
"""Each library's default number of environments and length of a rollout."""


def simulator_of(run):
    """The task itself, or the ensemble of `run`."""
    if run == "-":
        env = gymnax.make(TASK)
        return CompiledEnvs(env, *Codecs.of(env.observation_space, env.action_space), None)
    return reverie.load_world_model(run).predictor.unpack().simulator


def ours(run, envs, length, _):
    ppo, simulator = PPO(PPOConfig(envs=envs, rollout_length=length, width=128, recurrent_size=128)), simulator_of(run)
    codecs, key = getattr(simulator, "rules", simulator), jax.random.key(0)
    controller = RecurrentController(
        codecs.observations.layout, codecs.actions.layout, ppo.config, np.random.default_rng(0)
    )
    state = Packed.of(jax.jit(ppo.initial_state)(controller, simulator, key))

    @compiled_in_place
    def update(state, count):
        state, report = ppo.update(state.unpack(), simulator, 0.0, jax.random.fold_in(key, count))
        return Packed.of(state), report.metrics

    def timed(steps):
        nonlocal state
        start = time.perf_counter()
        for count in range(steps * DECISIONS // (envs * length)):
            state, _ = jax.block_until_ready(update(state, count))
        return time.perf_counter() - start

    return timed


def theirs(peer, run, envs, length, python, _):
    return worker(python, "ppo_worker.py", peer, run, str(envs), str(length))


if __name__ == "__main__":
    arguments = parser_for(__doc__, "luchris429/purejaxrl", rounds=3, steps=1, untimed=0).parse_args()
    arguments.optimism, arguments.peer_precision = [""], ["float32"]
    with TemporaryDirectory() as folder:
        logs = reverie.collect(TASK, policy="random", steps=2000, quiet=True)
        reverie.train_offline(logs, out=Path(folder), steps=1, models=10, model_updates=300, quiet=True, report=False)
        print(HEADER)
        for name, run in (("gymnax", "-"), ("10 models", folder)):
            for envs, length in SHAPES.values():
                peer = partial(theirs, arguments.peer, run, envs, length)
                compare(f"{name}, {envs} x {length}", arguments, peer, partial(ours, run, envs, length))
