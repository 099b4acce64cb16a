"""What any released version has stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored import behaviour
from tasks import Nested
from tiny import SILENT

import reverie
from reverie.storage import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = pytest.mark.parametrize(
    "folder", [FIXTURES / str(n + 1) for n in range(FORMAT_VERSION)], ids=lambda path: path.name
)
VECTORS, IMAGES = ["dreamer", "storm", "offline"], ["dreamer-nested", "storm-nested", "image-logs"]


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


@VERSIONS
def test_a_dataset(folder):
    data = reverie.load_dataset(folder / "dataset.npz")
    assert [data.num_steps, data.mean_return] == expected(folder, "dataset")


@VERSIONS
@pytest.mark.parametrize("kind", VECTORS + IMAGES)
def test_a_run_acts_and_predicts_as_it_did(folder, kind):
    known = expected(folder, kind)
    np.testing.assert_allclose(behaviour(folder / kind, **known["inputs"]), known["outputs"], rtol=1e-3, atol=1e-5)


@VERSIONS
@pytest.mark.parametrize("kind", VECTORS + [pytest.param(kind, marks=pytest.mark.slow) for kind in IMAGES])
def test_a_run_goes_on(folder, kind, tmp_path):
    run, steps = reverie.load_run(shutil.copytree(folder / kind, tmp_path / kind)), expected(folder, kind)["steps"] + 64
    before, code = run.metrics, {"env": Nested} if "nested" in kind else {}
    assert reverie.resume(run, steps=steps, **code, **SILENT).metrics[: len(before)] == before
    assert run.summary()["steps"] == steps
    if run.env:
        assert reverie.load_dataset(run).num_steps == steps
