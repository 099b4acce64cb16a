"""Train on eight logs with the default settings, beside d3rlpy if its interpreter is given, and test the verdicts.

Each run has one core, and leaves its result in the folder. Running this again finishes what is missing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from offline_logs import LOGS, normalised, path_of

import reverie
from reverie.runs.verdicts import BETTER

PEERS = {"continuous": ("IQL", "TD3PlusBC", "BC"), "discrete": ("DiscreteCQL", "DiscreteBCQ", "DiscreteBC")}
EPISODES = 20
"""Each code plays the same ones."""
TRAIN = """
import json, sys, time, reverie
path, out, options = sys.argv[1:]
note = lambda row: "candidate/number" in row and print(time.time())
reverie.train_offline(path, out=out, quiet=True, report=False, callbacks=[note], **json.loads(options))
"""


def output_of(*command, **variables):
    run = subprocess.run(list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return run.stdout.decode()


def ours(name, path, seed, scratch):
    """The curve is that of the policy that would have been delivered at each moment."""
    log, began = LOGS[name], time.time()
    options = json.dumps(log.task | {"seed": seed})
    moments = output_of(sys.executable, "-c", TRAIN, path, scratch / "run", options, XDG_CACHE_HOME=str(scratch))
    run = reverie.load_run(scratch / "run")
    real = [reverie.evaluate(candidate["path"], log.env, episodes=EPISODES).mean for candidate in run.candidates]
    scores = [candidate["score"] for candidate in run.candidates]
    leaders = [max(range(end + 1), key=lambda number: (scores[number], number)) for end in range(len(scores))]
    return {
        "curve": [(float(moment) - began, real[n]) for moment, n in zip(moments.split(), leaders, strict=True)],
        "candidates": [(candidate["mean"], value) for candidate, value in zip(run.candidates, real, strict=True)],
        "verdict": run.verdict.summary(),
        "precise": reverie.evaluate(run, log.env, episodes=100, seed=1000).mean,
    }


def theirs(name, path, seed, scratch, algorithm, arguments):
    """It is given the steps as Reverie reads them."""
    steps = reverie.load_dataset(path).transitions()
    np.savez(
        scratch / "log.npz",
        observations=np.float32(steps.observations),
        actions=steps.actions.reshape(len(steps.rewards), -1),
        rewards=steps.rewards[:, None],
        terminals=steps.terminated,
        timeouts=steps.truncated,
    )
    details = scratch / "log.npz", algorithm, LOGS[name].env, seed, arguments.updates, EPISODES
    worker = Path(__file__).with_name("offline_worker.py")
    return {"curve": json.loads(output_of(arguments.peer_python, worker, *details, OMP_NUM_THREADS="1"))}


def measure(arguments):
    for seed, name in product(arguments.seeds, arguments.logs):
        path = path_of(name, arguments.public, arguments.folder)
        kind = "discrete" if hasattr(reverie.load_dataset(path).action_space, "n") else "continuous"
        for code in ["Reverie"] * (not arguments.only_peer) + [*PEERS[kind]] * bool(arguments.peer_python):
            if not (file := arguments.folder / f"{name}.{code}.{seed}.json").exists():
                with TemporaryDirectory() as scratch:
                    given = name, path, seed, Path(scratch)
                    file.write_text(json.dumps(ours(*given) if code == "Reverie" else theirs(*given, code, arguments)))


def seconds_to(curves, goal):
    """Until the mean of the curves is within a point of `goal`."""
    seconds, scores = np.mean(list(curves), 0).T
    return seconds[scores >= goal - 1].min(initial=np.inf)


def tabulate(folder):
    rows = []
    for file in sorted(folder.glob("*.json")):
        (name, code, _), result = file.stem.split("."), json.loads(file.read_text())
        curve = np.array([(seconds, normalised(name, value)) for seconds, value in result["curve"]])
        row = {"log": name, "code": code, "curve": curve, "score": curve[-1, 1]}
        if verdict := result.get("verdict"):
            row |= {key: normalised(name, verdict[key]) for key in ("estimated_return", "low", "high", "logged_return")}
            row |= {"real": normalised(name, result["precise"]), "conclusion": verdict["conclusion"]}
            row["rank"] = pd.DataFrame(result["candidates"]).corr("spearman")[0][1]
        rows.append(row)
    table = pd.DataFrame(rows)
    for name, runs in table.groupby("log"):
        means = runs.groupby("code").score.mean().drop("Reverie", errors="ignore")
        print(f"\n{name}{' (held out)' * LOGS[name].held_out}")
        for code, group in runs.groupby("code"):
            reached = f", {seconds_to(group.curve, means.max()):.0f} s to the best peer's score" if len(means) else ""
            print(f"  {code}: {group.score.round().tolist()} in {group.curve.iloc[0][-1, 0]:.0f} s{reached}")
    families = table.code.replace({"DiscreteBC": "BC", "DiscreteCQL": "IQL", "DiscreteBCQ": "TD3PlusBC"})
    by_log = table.groupby(["log", families]).score.mean().unstack()
    by_log["best peer"] = by_log.drop(columns="Reverie", errors="ignore").max(axis=1)
    print(f"\nMeans, with CQL as IQL and BCQ as TD3PlusBC:\n{by_log.mean().round(1).to_string()}")
    if len(own := table[table.code == "Reverie"]):
        print(own.drop(columns=["code", "curve"]).round(2).to_string(index=False))
        gain, said = own.real - own.logged_return, own.conclusion == BETTER
        print(f"Worst gain over the logs: {gain.min():.1f}.")
        print(f"Median rank correlation: {own['rank'].median():.2f}. All candidates tie in {own['rank'].isna().sum()}.")
        covered, width = own.real.between(own.low, own.high), (own.high - own.low).median()
        print(f"Intervals cover {covered.sum()} of {len(own)}, with a median width of {width:.1f}.")
        print(f"Better is said of {said[gain >= 20].sum()} of the {sum(gain >= 20)} that gain 20 points.")
        print(f"It is said of {said[gain < 0].sum()} of the {sum(gain < 0)} that lose.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the recorded logs and the results")
    parser.add_argument("--public", type=Path, required=True, help="the folder of d3rlpy's and imitation's logs")
    parser.add_argument("--peer-python", help="an interpreter with d3rlpy, Gymnasium and MuJoCo")
    parser.add_argument("--only-peer", action="store_true")
    parser.add_argument("--logs", nargs="*", choices=LOGS, default=list(LOGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[3, 4, 5])
    parser.add_argument("--updates", type=int, default=30_000, help="the peer's")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    measure(arguments)
    tabulate(arguments.folder)
