"""Time whole DreamerV3 runs at size 1m, from the start of the process to a given update, beside the authors' code."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from turns import DEVICE, VARIANTS

from reverie.core.compilation import default_precision

CASES = {
    "walker": ("dmc/walker_walk", "dmc-proprio", 2000),
    "pong": ("atari/pong", "atari100k", 300),
}
OURS = """
import ast, os, sys, reverie
from reverie.online.trainer import Trainer
env, updates, options = sys.argv[1:]
update = Trainer.update
def counted(trainer, *arguments):
    measurements = update(trainer, *arguments)
    if trainer.counters.updates == int(updates):
        trainer.wait()
        os._exit(0)
    return measurements
Trainer.update = counted
reverie.train(env, quiet=True, **ast.literal_eval(options))
"""


def seconds_of(*command):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def compare(case, arguments, folder):
    env, preset, updates = CASES[case]
    updates, seconds = arguments.updates or updates, {}
    if arguments.peer:
        flags = ["--configs", preset.replace("-", "_"), "size1m", "--logdir", folder / "peer"]
        flags += ["--jax.platform", DEVICE, "--jax.compute_dtype", default_precision()]
        script = Path(__file__).with_name("whole_runs_worker.py")
        seconds["authors'"] = seconds_of(arguments.peer_python, script, arguments.peer, updates, *flags)
    for name in arguments.optimism:
        options = {"preset": preset, "size": "1m", "out": str(folder / name), **VARIANTS[name]}
        cold = f"JAX_COMPILATION_CACHE_DIR={folder / 'cache' / name}"
        seconds[f"Reverie, optimism {name}"] = seconds_of(
            "env", cold, sys.executable, "-c", OURS, env, updates, options
        )
    peer = seconds.get("authors'")
    for label, taken in seconds.items():
        ratio = f"{peer / taken:.2f}x" if peer else ""
        print(f"| {env}, {updates:,} updates | {label} | {taken:.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a checkout of danijar/dreamerv3")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that can run it")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--optimism", nargs="+", choices=VARIANTS, default=["none", "transition"])
    parser.add_argument("--updates", type=int, help="by default 2,000 for walker and 300 for pong")
    arguments = parser.parse_args()
    print("| Case | Code | Seconds | Against the peer |\n|---|---|---|---|")
    for case in arguments.cases:
        with TemporaryDirectory() as scratch:
            compare(case, arguments, Path(scratch))
