"""Runs in processes of their own, killed at random or given more than their memory budget."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from logs import QUICK_OFFLINE, corridor
from stored import assert_same_run
from tiny import QUICK

import reverie

pytestmark = pytest.mark.slow

# It loads its libraries first, so that a kill falls in the run and not in the imports.
GO_ON = """
import json, pathlib, sys, reverie, reverie.api.offline, reverie.api.online
kind, subject, out, options = sys.argv[1:]
tell = {"callbacks": [lambda row: print(flush=True)], "quiet": True, "report": False}
print(flush=True)
if pathlib.Path(out, "config.json").exists():
    reverie.resume(out, **tell)
else:
    getattr(reverie, kind)(subject, out=out, **json.loads(options) | tell)
"""


@pytest.mark.parametrize("kind", ["train", "train_offline"])
def test_kills_at_random_moments_change_nothing(kind, tmp_path):
    """Checkpoints follow each other without a pause, so most kills fall inside one."""
    np.savez(tmp_path / "logs.npz", **corridor())
    subject, options = "CartPole-v1", QUICK | {"steps": 2000, "log_every": 2, "eval_every": 200, "replay_capacity": 300}
    if kind == "train_offline":
        subject, options = tmp_path / "logs.npz", QUICK_OFFLINE | {"steps": 64_000, "log_every": 64}
    rng = np.random.default_rng(0)

    def start(out, **more):
        command = [sys.executable, "-c", GO_ON, kind, subject, tmp_path / out, json.dumps(options | more)]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    with start("unbroken") as process:
        process.communicate()
    for attempt in range(25):
        with start("killed", checkpoint_seconds=0) as process:
            is_early = attempt < 6 or attempt % 5 == 0  # while it starts, fits or restores
            for _ in range(1 if is_early else rng.integers(2, 25)):
                process.stdout.readline()
            time.sleep(rng.uniform(0, 0.3 * (1 + attempt % 10) if is_early else 0.05))
            process.kill()
        assert process.returncode == -9
    killed = reverie.load_run(tmp_path / "killed")
    assert killed.summary()["steps"] > options["steps"] / 20
    with start("killed") as process:
        process.communicate()
    assert_same_run(killed, reverie.load_run(tmp_path / "unbroken"))


WATCHED = """
import json, sys, jax, psutil, reverie
from tasks import Catch
compilations, rows = [], []
listen = lambda name, *_, **__: "compile" in name and compilations.append(name)
jax.monitoring.register_event_duration_secs_listener(listen)
note = lambda row: "updates" in row and rows.append([psutil.Process().memory_info().rss, len(compilations)])
reverie.train(Catch, out=sys.argv[1], callbacks=[note], **json.loads(sys.argv[2]))
print(json.dumps(rows))
"""


def test_replay_ten_times_its_budget_keeps_memory_and_compilations_flat(tmp_path):
    """Replay holds 20,000 frames of 12 kB, and wraps around."""
    options = QUICK | {
        "steps": 24_000,
        "replay_capacity": 20_000,
        "replay_memory": 0.024,
        "train_ratio": 0.5,
        "envs": 8,
    }
    options |= {"eval_every": 1000, "log_every": 1000, "checkpoint_seconds": 1}
    output = subprocess.check_output(
        [sys.executable, "-c", WATCHED, tmp_path, json.dumps(options)], cwd=Path(__file__).parent
    )
    resident, compilations = np.array(json.loads(output))[2:].T
    print(f"\nResident size from {resident[0] / 1e6:.0f} MB to at most {resident.max() / 1e6:.0f} MB")
    assert sum(path.stat().st_size for path in (tmp_path / "replay").iterdir()) > 10 * 0.024e9
    assert resident.max() - resident[0] < 0.024e9
    assert compilations[0] == compilations[-1] > 0
