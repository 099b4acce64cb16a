"""The manual's example trains in `test_docs.py`. These are the mistakes that can be made with it."""

import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import reverie
from reverie import ReverieError
from reverie.core.trees import filled, named_arrays

PAGE = (Path(__file__).parents[1] / "docs" / "own-model.md").read_text()
exec(re.search(r"```python\n(.*?)\nrun = ", PAGE, re.DOTALL)[1], example := {})
GaussianModel = example["GaussianModel"]


class WithStockLayer(GaussianModel):
    def __init__(self, task, rng):
        super().__init__(task, rng)
        self.ending = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))


class WithColumns(GaussianModel):
    def transition(self, *arguments):
        return tuple(x[:, None] for x in super().transition(*arguments))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda task, rng: object(), "object lacks initial_state"),
        (lambda: None, r"takes \(task, rng\)"),
        ("test_own_models:Missing", "cannot be test_own_models:Missing"),
        (WithStockLayer, "ending.activation is not an array"),
        (WithColumns, r"transition returns the shapes \[\(7, 1\)"),
        ("custom", "--agent module:name"),
    ],
)
def test_mistakes_are_refused_before_the_folder_is_made(agent, message, tmp_path):
    with pytest.raises(ReverieError, match=message):
        reverie.train("Pendulum-v1", agent=agent, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore:The budget ended")
def test_the_model_must_be_given_again_unless_the_run_remembers_it(tmp_path):
    run = reverie.train(
        "Pendulum-v1", agent=GaussianModel, steps=8, eval_episodes=0, out=tmp_path, quiet=True, report=False
    )
    assert reverie.resume(run, steps=12, quiet=True).options["agent"] is GaussianModel
    with pytest.raises(ReverieError, match="never imports code"):
        reverie.load_policy(tmp_path)
    recorded = reverie.collect("Pendulum-v1", policy=tmp_path, agent="test_own_models:GaussianModel", steps=1)
    assert recorded.num_steps == 200


def test_stored_weights_are_never_dropped():
    with pytest.raises(ReverieError, match="layers/1 has no place"):
        filled({"layers": [np.zeros(2)]}, named_arrays({"layers": [np.zeros(2)] * 2}))
