"""What any released version has stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import SILENT

import reverie
from reverie.storage import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = pytest.mark.parametrize(
    "folder", [FIXTURES / str(n + 1) for n in range(FORMAT_VERSION)], ids=lambda path: path.name
)


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


@VERSIONS
def test_a_dataset(folder):
    data = reverie.load_dataset(folder / "dataset.npz")
    assert [data.num_steps, data.mean_return] == expected(folder, "dataset")


@VERSIONS
@pytest.mark.parametrize("kind", ["dreamer", "storm", "offline"])
def test_a_run_acts_and_goes_on(folder, kind, tmp_path):
    run, known = reverie.load_run(shutil.copytree(folder / kind, tmp_path / kind)), expected(folder, kind)
    policy = reverie.load_policy(run.path / "policy.npz")
    assert policy.action_space.contains(policy(np.full(policy.observation_space.shape, 0.1)))
    np.testing.assert_allclose(np.ravel(policy._state.latent[0])[-8:], known["state"], atol=1e-5)
    before = run.metrics
    assert reverie.resume(run, steps=known["steps"] + 64, **SILENT).metrics[: len(before)] == before
    assert run.summary()["steps"] == known["steps"] + 64
    if run.env:
        assert reverie.load_dataset(run).num_steps == known["steps"] + 64
