"""Time one DreamerV3 update, beside the authors' code if its path is given.

An update is batch 16 x 64 with imagination horizon 15 and 6 continuous actions, on a batch that is already on the
device. The programs take turns, so that whatever else the machine does falls on all. A turn is one untimed update,
during which the previous program frees its memory, and then several timed ones in a row, as in training.
"""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import jax
import numpy as np

from reverie.api.agents import build_agent
from reverie.core.codecs import ActionLayout, ObservationLayout
from reverie.core.compilation import compiled_in_place, default_precision
from reverie.envs.stream import Step
from reverie.online.learner import Learner
from reverie.online.presets import resolve
from reverie.online.replay import Sequences

CASES = {"vector": ObservationLayout(reals=(("vector", 24),)), "image": ObservationLayout(image=(64, 64, 3))}
VARIANTS = {"none": {"optimism": "none"}, "head": {"reach": "head"}, "transition": {"reach": "transition"}}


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


def ours(size, case, variant):
    """A function that runs a number of updates and returns their seconds."""
    config, rng = resolve({"preset": "dmc-proprio", "size": size, **VARIANTS[variant]}), np.random.default_rng(0)
    learner = Learner(config.learner, config.optimism)
    state = jax.device_put(learner.initial_state(build_agent(config, CASES[case], ActionLayout(reals=6), rng)))
    batch, key = jax.device_put(random_batch(case, config, rng)), jax.random.key(0)
    update = compiled_in_place(learner.update)

    def timed(updates):
        nonlocal state
        start = time.perf_counter()
        for _ in range(updates):
            state, _, _ = jax.block_until_ready(update(state, batch, config.optimism.alpha, 0.0, key))
        return time.perf_counter() - start

    return timed


@contextmanager
def theirs(python, checkout, size, case, precision):
    """The peer's JAX version, and a function like the one that `ours` returns."""
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    command = [python, Path(__file__).with_name("peer_worker.py"), checkout, size, case, precision, platform]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def answer():
            return worker.stdout.readline().strip() or sys.exit("The peer stopped. Its error is above.")

        def timed(updates):
            print(updates, file=worker.stdin, flush=True)
            return float(answer())

        yield answer(), timed


def compare(arguments, case):
    with ExitStack() as stack:
        peers = {}
        for python in arguments.peer_python if arguments.peer else ():
            for precision in arguments.peer_precision:
                version, timed = stack.enter_context(theirs(python, arguments.peer, arguments.size, case, precision))
                peers[f"authors', {precision}, JAX {version}"] = timed
        own = {f"Reverie, optimism {name}, JAX {jax.__version__}": name for name in arguments.optimism}
        contenders = peers | {label: ours(arguments.size, case, name) for label, name in own.items()}
        first = {label: timed(1) for label, timed in contenders.items()}
        seconds = {label: [] for label in contenders}
        for _ in range(arguments.rounds):
            for label, timed in contenders.items():
                timed(1)
                seconds[label].append(timed(arguments.updates) / arguments.updates)
    fastest_peer = min((median(seconds[label]) for label in peers), default=None)
    for label, times in seconds.items():
        ratio = f"{fastest_peer / median(times):.2f}x" if fastest_peer else ""
        spread = f"{median(times):.3f} ({min(times):.3f} to {max(times):.3f})"
        print(f"| {arguments.size} {case} | {label} | {first[label]:.0f} | {spread} | {ratio} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a checkout of danijar/dreamerv3")
    parser.add_argument("--peer-python", nargs="+", default=[sys.executable], help="interpreters that can run it")
    parser.add_argument("--peer-precision", nargs="+", default=[default_precision()])
    parser.add_argument("--size", default="1m")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--optimism", nargs="+", choices=VARIANTS, default=["none"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--updates", type=int, default=4, help="timed updates in each turn")
    arguments = parser.parse_args()
    print(
        "| Case | Code | First update, s | Median update (range), s | Against the fastest peer |\n" + "|---" * 5 + "|"
    )
    for case in arguments.cases:
        compare(arguments, case)
