"""Check and time the accelerator in one go. Without one, it does the same on the CPU at small sizes.

The peers are timed by dreamer.py and storm.py, which this calls if their paths are given.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

import reverie
from reverie.core.cohorts import run_together

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes that this starts need the GPU too
HERE = Path(__file__).parent
ON_CPU = jax.default_backend() == "cpu"
SILENT = {"quiet": True, "report": False, "eval_episodes": 0, "replay_place": "device"}


def steady_rate(run):
    """Steps per second, over the later half of the rows that follow the first update."""
    rates = [row["steps_per_second"] for row in run.metrics if row.get("updates")][1:]
    return float(np.median(rates[len(rates) // 2 :]))


def precisions(folder):
    """Both must learn the same model from one seed, and a policy must act."""
    losses = {}
    for precision in ("float32", "bfloat16"):
        run = reverie.train(
            "Pendulum-v1", steps=1200, log_every=200, precision=precision, out=folder / precision, **SILENT
        )
        first, *_, losses[precision] = (row["loss/decoder/observation"] for row in run.metrics if row.get("updates"))
        assert losses[precision] < first / 3 and "skipped_updates" not in run.metrics[-1]
        assert np.isfinite(reverie.evaluate(run, episodes=1).mean)
    assert 1 / 3 < losses["bfloat16"] / losses["float32"] < 3
    print(f"The decoder's loss fell to {losses['float32']:.3g} in float32 and {losses['bfloat16']:.3g} in bfloat16.")


def seeds(folder):
    for count in (1, 2 if ON_CPU else 10):
        options = {"steps": 900 if ON_CPU else 2000, "log_every": 100, **SILENT}
        run_together(
            [
                partial(reverie.train, "CartPole-v1", seed=n, out=folder / f"{count}-{n}", **options)
                for n in range(count)
            ]
        )
        rate = steady_rate(reverie.load_run(folder / f"{count}-0"))
        print(f"{count} default CartPole runs at once: {count * rate:,.0f} steps per second in all.")


def atari(folder):
    small = {"size": "1m", "batch_size": 2, "sequence_length": 8, "train_ratio": 4, "steps": 200, "log_every": 20}
    options = small if ON_CPU else {"steps": 2100, "log_every": 100}
    rate = steady_rate(reverie.train("atari/pong", preset="atari100k", out=folder, **options, **SILENT))
    print(
        f"Atari100k{', shrunk' * ON_CPU}: {rate:.1f} steps per second, or {100_000 / rate / 60:.0f} minutes for a run."
    )


def updates(arguments):
    quick = ["--rounds=1", "--steps=1"] if ON_CPU else ["--rounds=3", "--steps=10"]
    peer = ["--peer", arguments.dreamer, "--peer-python", arguments.peer_python] if arguments.dreamer else []
    for size, case in [("1m", "vector")] if ON_CPU else [("1m", "vector"), ("12m", "image"), ("200m", "image")]:
        optimism = ["none", "transition"] if size == "200m" else ["none"]
        command = [HERE / "dreamer.py", f"--size={size}", f"--cases={case}", *quick, *peer, "--optimism", *optimism]
        subprocess.run([sys.executable, *command], check=True)
    if not ON_CPU:
        peer = ["--peer", arguments.storm, "--peer-python", arguments.peer_python] if arguments.storm else []
        subprocess.run([sys.executable, HERE / "storm.py", *quick, *peer], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dreamer", help="a checkout of danijar/dreamerv3")
    parser.add_argument("--storm", help="a checkout of weipu-zhang/STORM")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that can run them")
    arguments, start = parser.parse_args(), time.perf_counter()
    print(f"On {jax.devices()[0].device_kind}, with JAX {jax.__version__}.", flush=True)
    for part in (precisions, seeds, atari):
        with TemporaryDirectory() as scratch:
            part(Path(scratch))
    updates(arguments)
    print(f"All of that took {time.perf_counter() - start:.0f} s.")
