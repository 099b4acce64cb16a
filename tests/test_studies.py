import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import psutil
import pytest
from logs import TINY_OFFLINE
from tiny import TINY

import reverie
from reverie import ReverieError
from reverie.cli import main
from reverie.studies.plan import cells_of, read_plan

STUDIES = sorted((Path(__file__).parents[1] / "studies").glob("*.toml"))
EXTRAS = {"atari/": "ale_py", "dmc/": "dm_control", "gymnax/": "gymnax", "brax/": "brax", "door_key": "minigrid"}


def toml(options):
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items())


ONLINE = f"""
tasks = ["CartPole-v1", {{ env = "tasks:Fragile", name = "fragile" }}]
seeds = [3, 4]
scoring.episodes = 2
[options]
{toml(TINY | {"steps": 150, "envs": 2, "train_ratio": 4, "eval_episodes": 0, "checkpoint_seconds": 0.1})}
"""
OFFLINE = f"""
kind = "offline"
tasks = ["Pendulum-v1"]
seeds = 1
scoring.episodes = 1
collect = {{ policy = "random", steps = 600 }}
grid.transitions = [200]
variants = {{ single = {{ method = "single" }}, plr = {{ method = "plr" }} }}
[options]
{toml(TINY_OFFLINE | {"steps": 128})}
"""


def written(folder, text):
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_a_sweep_outlives_a_failure_a_kill_and_a_signal(tmp_path, capsys):
    study, variables = written(tmp_path, ONLINE), {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    assert main(["sweep", str(study), f"--out={tmp_path / 'whole'}", "--workers=1", "--cores=1", "--json"]) == 1
    whole = json.loads(capsys.readouterr().out)
    assert [(run["task"], run["seed"]) for run in whole["runs"]] == [("CartPole-v1", 3), ("CartPole-v1", 4)]
    assert ["worn out" in reason for reason in whole["failures"].values()] == [True, True]

    command = [
        sys.executable,
        "-m",
        "reverie",
        "sweep",
        study,
        f"--out={tmp_path / 'broken'}",
        "--workers=1",
        "--cores=1",
    ]
    for number, seed in ((signal.SIGKILL, 3), (signal.SIGINT, 4)):
        with subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL) as sweep:
            log = tmp_path / f"broken/runs/CartPole-v1/default/seed={seed}/metrics.jsonl"
            wait_until(lambda log=log: log.exists() and log.stat().st_size > 100)
            workers = psutil.Process(sweep.pid).children()
            sweep.send_signal(number)
        assert sweep.returncode == (130 if number == signal.SIGINT else -number)
        wait_until(lambda workers=workers: all(not w.is_running() or w.status() == "zombie" for w in workers), 5)
    again = reverie.sweep(study, out=tmp_path / "broken", workers=1, cores=1, quiet=True)
    assert again.table.to_dict("records") == whole["runs"]
    assert [result["returns"] for _, result in again.results] == [
        r["returns"] for _, r in reverie.Study(tmp_path / "whole").results
    ]

    with pytest.raises(ReverieError, match=r"begun with options\.steps = 150, and the study now says 151"):
        reverie.sweep(written(tmp_path, ONLINE.replace("150", "151")), out=again)


@pytest.mark.slow
def test_offline_runs_share_their_logs_and_their_models(tmp_path):
    study = reverie.sweep(written(tmp_path, OFFLINE), out=tmp_path / "out", workers=1, quiet=True)
    assert study.table[["variant", "transitions"]].to_numpy().tolist() == [["single", 200], ["plr", 200]]
    (models,) = study.path.glob("models/*/models.npz")
    assert [path.read_bytes() for path in study.path.glob("runs/**/models.npz")] == [models.read_bytes()] * 2
    assert len(list(study.path.glob("data/**/*.npz"))) == 1
    assert len(pd.read_csv(study.path / "report-tables/model-losses.csv")) == 1
    assert reverie.sweep(tmp_path / "study.toml", out=study, dry_run=True)["to_do"] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('tasks = ["CartPole-v1"', "not valid TOML"),
        ('task = ["CartPole-v1"]', "Did you mean tasks"),
        ('tasks = ["CartPole-v1"]\nseeds = "3"', "at 'seeds'"),
        ('tasks = ["CartPol-v1"]', "Did you mean CartPole-v1"),
        ('tasks = ["CartPole-v1", "CartPole-v1"]', "share the folder"),
        ('tasks = ["CartPole-v1"]\noptions.step = 3', r"options\.step: .*Did you mean steps"),
        ('tasks = ["CartPole-v1"]\ngrid.alpha = [1, -1]', r"grid\.alpha: .*-1"),
        ('tasks = ["CartPole-v1"]\ngrid.seed = [1]', r"grid\.seed: .*seeds"),
        ('tasks = ["CartPole-v1"]\nvariants.a.heads = 2', r"variants\.a\.heads: .*storm"),
        ('tasks = ["CartPole-v1"]\nvariants.a.blocks = 7', "variant a: .*multiple of blocks"),
        ('tasks = ["CartPole-v1"]\nbaseline = "plain"', "baseline: there is no variant 'plain'"),
        ('tasks = [{ env = "CartPole-v1", options.alpha_schedule = "tasks:nothing" }]', "names no function"),
        (
            'kind = "offline"\ntasks = [{ env = "CartPole-v1", data = "gone.csv" }]',
            r"tasks\[0\]\.data: .*does not exist",
        ),
        ('kind = "offline"\ntasks = ["CartPole-v1"]\ncollect.stops = 3', r"collect\.stops"),
        ('kind = "offline"\ntasks = ["CartPole-v1"]\noptions.transitions = 200_000', "too many"),
        ('tasks = ["CartPole-v1"]\noptions = { steps = 9, agent = "strom" }', r"options\.agent"),
        ('tasks = ["CartPole-v1"]\nslurm.partiton = "a"', "Did you mean partition"),
    ],
)
def test_a_mistake_is_named_with_its_key_before_anything_starts(text, message, tmp_path):
    with pytest.raises(ReverieError, match=message):
        reverie.sweep(written(tmp_path, text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_the_work(tmp_path, capsys):
    text = 'tasks = ["CartPole-v1"]\nseeds = 3\ngrid.action_repeat = [1, 3]\noptions.steps = 8320'
    assert main(["sweep", str(written(tmp_path, text)), "--dry-run", f"--out={tmp_path / 'out'}"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("6 to do", "49,920 steps", "99,840 frames", "6,000 updates"))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES, ids=lambda path: path.stem)
def test_every_study_is_valid_and_its_tasks_step(study, tmp_path):
    if missing := [
        module for prefix, module in EXTRAS.items() if prefix in study.read_text() and not find_spec(module)
    ]:
        pytest.skip(f"needs {missing[0]}")
    cost = reverie.sweep(study, out=tmp_path, dry_run=True)
    assert cost["runs"] == cost["to_do"] > 0 < cost["steps"]


def test_a_task_may_have_its_own_seeds_and_be_drawn_by_them(tmp_path):
    text = 'seeds = 2\ntasks = ["CartPole-v1", { env = "Pendulum-v1", seeds = [7, 9, 11], seed_kwarg = "g" }]'
    cells = cells_of(read_plan(written(tmp_path, text)))
    assert [(cell.seed, cell.env_kwargs) for cell in cells] == [(0, {}), (1, {}), *((n, {"g": n}) for n in (7, 9, 11))]


@pytest.mark.parametrize("study", STUDIES, ids=lambda path: path.stem)
def test_every_study_has_valid_options(study):
    runs = len(cells_of(read_plan(study)))
    assert (runs == 12) if study.stem == "optimistic-loss-storm" else (runs >= 20)
