"""Time everything but training itself, on small and on large inputs, as a command and as a call from Python."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import reverie
from reverie.studies import published

FIRST_UPDATE = """
import os, sys, reverie
from reverie.online.trainer import Trainer
update = Trainer.update
Trainer.update = lambda *arguments: update(*arguments).read() and os._exit(0)
reverie.train("CartPole-v1", out=sys.argv[1], quiet=True)
"""
SILENT = {"quiet": True, "report": False}


def process(*arguments, **variables):
    """The seconds and the peak megabytes of a Python process."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, env=os.environ | variables
    )
    peak = 0
    while child.poll() is None:
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
        time.sleep(0.01)
    assert child.returncode == 0
    return time.perf_counter() - start, peak / 1e3


def row(name, command=(), call=None):
    seconds, megabytes = process("-m", "reverie", *command) if command else (None, None)
    cells = [f"{seconds:.2f}", f"{megabytes:.0f}"] if command else ["", ""]
    print(
        f"| {name} | {' | '.join(cells)} | {f'{min(repeat(call, number=1, repeat=1)):.2f}' if call else ''} |",
        flush=True,
    )


def starting(folder):
    row("--help", ["--help"])
    for cache in ("cold", "warm"):
        seconds, megabytes = process("-c", FIRST_UPDATE, folder / cache, XDG_CACHE_HOME=str(folder))
        print(f"| The first update, {cache} cache | {seconds:.1f} | {megabytes:.0f} | |", flush=True)


def logs(folder):
    reverie.inspect  # noqa: B018 (so that its imports are not timed)
    for rows in (5000, 500_000, 5_000_000):
        rng = np.random.default_rng(0)
        table = pd.DataFrame(
            rng.standard_normal((rows, 5), np.float32), columns=["obs_0", "obs_1", "obs_2", "action", "reward"]
        )
        table["done"] = np.arange(rows) % 200 == 199
        pa.csv.write_csv(pa.Table.from_pandas(table), folder / "log.csv")
        with h5py.File(folder / "log.h5", "w") as file:
            file.update({"obs": table.iloc[:, :3].to_numpy(), **{name: table[name] for name in table.columns[3:]}})
        for path in (folder / "log.h5", folder / "log.csv"):
            row(
                f"inspect, {rows:,} rows of {path.suffix}",
                ["inspect", path],
                lambda path=path: reverie.load_dataset(path),
            )


def policies(folder):
    for agent in ("dreamer", "storm"):
        reverie.train("Pendulum-v1", agent=agent, steps=4, eval_episodes=0, out=folder / agent, **SILENT)
    data = reverie.collect("Pendulum-v1", policy="random", steps=1000, quiet=True)
    reverie.train_offline(data, steps=1, model_updates=20, out=folder / "offline", **SILENT)
    for agent in ("dreamer", "storm", "offline"):
        policy, seen = reverie.load_policy(folder / agent), np.zeros(3, np.float32)
        times = repeat(lambda policy=policy, seen=seen: policy(seen), number=200, repeat=15)
        print(f"| One action, {agent} | | | {np.median(times) * 5:.3f} ms |", flush=True)
    for episodes in (1, 200):
        command = ["evaluate", folder / "dreamer", "--episodes", episodes]
        row(
            f"evaluate, {200 * episodes:,} steps",
            command,
            lambda n=episodes: reverie.evaluate(folder / "dreamer", episodes=n),
        )
    for steps in (1000, 100_000):
        command = [
            "collect",
            "Pendulum-v1",
            "--policy=random",
            f"--steps={steps}",
            "--quiet",
            f"--out={folder}/{steps}.h5",
        ]
        row(
            f"collect at random, {steps:,} steps",
            command,
            lambda n=steps: reverie.collect("Pendulum-v1", policy="random", steps=n, quiet=True),
        )
    row("export", ["export", folder / "dreamer", f"--out={folder}/policy.onnx"])


def reports(folder):
    run = reverie.train("CartPole-v1", steps=4, eval_episodes=0, out=folder / "model", **SILENT)
    config, rng = json.loads((run.path / "config.json").read_text()), np.random.default_rng(0)
    for index, (game, seed, optimism) in enumerate(
        (g, s, o) for g in published.table("atari100k").index for s in range(5) for o in ("none", "dynamics")
    ):
        (out := folder / "runs" / str(index)).mkdir(parents=True)
        options = config["options"] | {"seed": seed, "optimism": optimism}
        (out / "config.json").write_text(
            json.dumps(config | {"env": config["env"] | {"name": game}, "options": options})
        )
        names = ["episode/return", "eval/return", "seconds", *(f"loss/{number}" for number in range(25))]
        rows = [{"step": 500 * step, **dict(zip(names, rng.random(28) * step, strict=True))} for step in range(1, 201)]
        (out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in rows))
    for runs in ([folder / "runs/0", folder / "runs/1"], [folder / "runs"]):
        row(
            f"report, {2 if len(runs) == 2 else 260} runs",
            ["report", *runs, f"--out={folder}/page.html"],
            lambda r=runs: reverie.report(r, out=folder / "page.html"),
        )


class Frames(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), gym.spaces.Discrete(2)
    frame = observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.frame, {}

    def step(self, action):
        return self.frame, 0.0, self.np_random.random() < 0.01, False, {}


def checkpoints(folder):
    """With no updates. The checkpoint that is timed follows one that was written 1,000 steps before."""
    for frames in (1000, 100_000):
        options = {
            "envs": 50,
            "batch_size": 10**4,
            "sequence_length": 16,
            "imagination_starts": 2,
            "imagination_horizon": 1,
        }
        run = reverie.train(Frames, steps=frames, eval_episodes=0, out=folder / "run", **options, **SILENT)
        last = []
        start = time.perf_counter()
        reverie.resume(
            run,
            env=Frames,
            steps=frames + 1000,
            callbacks=[lambda _, last=last: last.append(time.perf_counter())],
            **SILENT,
        )
        print(f"| A checkpoint, {frames:,} frames | | | {time.perf_counter() - last[-1]:.2f} |")
        print(f"| resume, {frames:,} frames | | | {last[0] - start:.2f} |", flush=True)
        shutil.rmtree(run.path)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (starting, logs, policies, reports, checkpoints)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print("| What | Command, s | Its peak memory, MB | From Python, s |\n|---|---|---|---|")
    for name in parser.parse_args().parts:
        with TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
