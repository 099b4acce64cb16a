"""Timing several programs side by side.

The programs take turns, so that whatever else the machine does falls on all. A turn is some untimed steps, during
which the previous program frees its memory, and then several timed ones in a row, as in training.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import median

import jax

from reverie.core.compilation import default_precision

VARIANTS = {name: {"optimism": name} for name in ("none", "reward")}
VARIANTS |= {name: {"optimism": "dynamics", "reach": name} for name in ("head", "transition")}
HEADER = "| Case | Code | First step, s | Median step (range), s | Against the fastest peer |\n" + "|---" * 5 + "|"
DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"


def parser_for(description, peer, rounds, steps, untimed):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peer", help=f"a checkout of {peer}")
    parser.add_argument("--peer-python", nargs="+", default=[sys.executable], help="interpreters that can run it")
    parser.add_argument("--peer-precision", nargs="+", default=[default_precision()])
    parser.add_argument("--optimism", nargs="+", choices=VARIANTS, default=["none"])
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--steps", type=int, default=steps, help="timed steps in each turn")
    parser.add_argument("--untimed", type=int, default=untimed, help="steps before those")
    return parser


@contextmanager
def worker(python, script, *arguments):
    """A peer's library version, and a function that runs a number of its steps and returns their seconds."""
    command = [python, Path(__file__).with_name(script), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer():
            return process.stdout.readline().strip() or sys.exit("The peer stopped. Its error is above.")

        def timed(steps):
            print(steps, file=process.stdin, flush=True)
            return float(answer())

        yield answer(), timed


def compare(case, arguments, theirs, ours):
    """Print a row for each program. `theirs(python, precision)` is a `worker`, and `ours(options)` a timed function."""
    with ExitStack() as stack:
        peers = {}
        for python, precision in product(arguments.peer_python if arguments.peer else (), arguments.peer_precision):
            version, timed = stack.enter_context(theirs(python, precision))
            peers[f"authors', {precision}, {version}"] = timed
        labels = {
            name: f"Reverie{f', optimism {name}' * bool(name)}, JAX {jax.__version__}" for name in arguments.optimism
        }
        own = {label: ours(VARIANTS.get(name, {})) for name, label in labels.items()}
        first = {label: timed(1) for label, timed in (peers | own).items()}
        seconds = {label: [] for label in first}
        for _ in range(arguments.rounds):
            for label, timed in (peers | own).items():
                timed(arguments.untimed)
                seconds[label].append(timed(arguments.steps) / arguments.steps)
    fastest_peer = min((median(seconds[label]) for label in peers), default=None)
    for label, times in seconds.items():
        ratio = f"{fastest_peer / median(times):.2f}x" if fastest_peer else ""
        spread = f"{median(times):#.3g} ({min(times):#.3g} to {max(times):#.3g})"
        print(f"| {case} | {label} | {first[label]:.0f} | {spread} | {ratio} |", flush=True)
