import json
import os
import pty
import subprocess
import sys

import jax
import pytest
from tiny import TINY

from reverie.cli import main

FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
FLAGS += ["--envs=2", "--train-ratio=4", "--eval-episodes=2", "--no-report"]


def test_train_resume_and_evaluate(tmp_path, capsys):
    def result(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    kwargs = ["--env-kwargs", '{"max_episode_steps": 6}']
    trained = result("train", "CartPole-v1", "--out", tmp_path, "--steps=100", "--action-repeat=2", *kwargs, *FLAGS)
    assert (trained["steps"], trained["frames"], trained["eval_return"]) == (100, 200, 6)
    assert result("resume", tmp_path, "--steps", 150, "--no-report")["steps"] == 150
    scores = result("evaluate", tmp_path, "--episodes", 3)
    assert (scores["returns"], scores["lengths"]) == ([6, 6, 6], [3, 3, 3])


def test_progress_is_plain_lines_on_standard_error(tmp_path, capsys):
    assert main(["train", "CartPole-v1", "--out", str(tmp_path), "--steps=100", "--preset=dmc-proprio", *FLAGS]) == 0
    out, err = capsys.readouterr()
    assert out.startswith(f"{tmp_path}: 100 steps")
    assert "train_ratio 4.0 (not 1024.0)" in err
    assert "\x1b" not in err
    assert all(part in err.splitlines()[-1] for part in ("100/100", "return", "eval", "steps/s", "left"))


def test_progress_is_a_live_bar_on_a_terminal():
    script = "from reverie.runs.progress import Display\nwith Display(10) as d: d.update(0); d.update(5, force=True)"
    reader, writer = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=writer, env={**os.environ, "TERM": "xterm"}, check=True)
    shown = os.read(reader, 65536).decode()
    os.close(reader), os.close(writer)
    assert "\x1b[2K" in shown
    assert "5/10" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train CartPol-v1", "Did you mean CartPole-v1?"),
        ("train CartPole-v1 --step 5", "Did you mean --steps?"),
        ("train CartPole-v1 --steps 0", "steps cannot be '0'. Expected int >= 1"),
        ("train CartPole-v1 --alpha inf", "finite"),
        ("train CartPole-v1 --optimism lots", "Choose from reward, dynamics, both, none"),
        ("train CartPole-v1 --size 3m", "Choose from 1m, 12m"),
        ("train CartPole-v1 --blocks 7", "not a multiple of blocks"),
        ("train CartPole-v1 --value-bins 64", "must be odd"),
        ("train CartPole-v1 --sticky-actions 0", "atari/ environments only"),
        ("train CartPole-v1 --env-kwargs [1]", "not a JSON object"),
        ("train CartPole-v1 --alpha-schedule tasks:nothing", "tasks:nothing"),
        ("train CartPole-v1 --eval-env Pendulum-v1", "like the one"),
        ("train CartPole-v1 --steps 100000000000 --replay-capacity 100000000000", "replay_capacity to at most"),
        ("train CartPole-v1 --out taken", "never overwritten"),
        ("train CartPole-v1 --out taken/notes.txt/run", "Cannot write"),
        ("train", "No ENV"),
        ("train CartPole-v1 --rows 5", "Give --data"),
        ("train --config taken/notes.txt", "not valid TOML"),
        ("train CartPole-v1 --updates-between-episodes --envs 2", "single environment"),
        ("sweep taken", "not a file"),
        ("report taken", "not a run"),
        ("inspect nothing.csv", "does not exist"),
        ("resume taken", "not a run"),
        ("evaluate taken", "does not exist"),
        ("evaluate taken/notes.txt", "damaged"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_compiled_or_written(
    arguments, message, tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").write_text("mine")
    jax.clear_caches()
    with jax.log_compiles():
        assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert "XLA compilation" not in caplog.text
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "notes.txt"]


def test_help_lists_the_options_without_importing_jax():
    command = [sys.executable, "-X", "importtime", "-m", "reverie", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--sticky-actions" in result.stdout
    assert "jax" not in result.stderr
