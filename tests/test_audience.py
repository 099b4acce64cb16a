"""Who hears of a run: callbacks, Weights & Biases and notebooks."""

import sys

import pytest
from logs import QUICK_OFFLINE, corridor
from stored import logged
from test_offline import Corridor

import reverie


def test_real_returns_cannot_stop_an_offline_run(tmp_path):
    options = QUICK_OFFLINE | {"eval_env": Corridor, "eval_episodes": 1, "eval_every": 64}
    run = reverie.train_offline(
        corridor(), out=tmp_path, callbacks=[lambda row: "eval/return" in row or row["step"] == 320], **options
    )
    assert run.summary()["steps"] == 320


def test_weights_and_biases_gets_every_row(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    for name, value in (settings | dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    run = reverie.train_offline(corridor(), out=tmp_path / "run", wandb="tests", **QUICK_OFFLINE)
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    values = [value for name in ("loss/critic", "verdict/low") for _, value in logged(run, name)]
    assert len(values) > 3 and all(repr(value).encode() in record.read_bytes() for value in values)
    assert b"model_width" in record.read_bytes()


@pytest.mark.parametrize(
    ("extra", "module", "call"),
    [
        ("wandb", "wandb", lambda out: reverie.train("CartPole-v1", out=out, wandb="tests")),
        ("onnx", "onnx", lambda out: reverie.export("run", out=out)),
        ("gymnax", "gymnax", lambda out: reverie.train("gymnax/CartPole-v1", out=out)),
        ("brax", "brax", lambda out: reverie.collect("brax/hopper", out=out)),
        ("slurm", "submitit", lambda out: reverie.sweep(out.with_suffix(".toml"), out=out, slurm=True)),
    ],
)
def test_a_missing_extra_is_named(extra, module, call, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "out.toml").write_text('tasks = ["CartPole-v1"]')
    with pytest.raises(reverie.ReverieError, match=rf"pip install '\.\[{extra}\]'"):
        call(tmp_path / "out")


def test_a_notebook_shows_one_bar_that_is_updated_in_place():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    code = "from reverie.runs.progress import Display\n"
    code += "with Display(10) as d:\n for n in range(11): d.update(n, force=True)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    (output,) = nbclient.execute(notebook).cells[0].outputs
    assert output.data["text/html"].startswith('<progress value="10" max="10">')
