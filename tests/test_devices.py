"""Several devices for one run, and several runs on one device."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from logs import QUICK_OFFLINE, corridor
from stored import arrays, logged
from tiny import QUICK, batch_for, learner_and_state

import reverie
from reverie.core import loops
from reverie.core.cohorts import PATIENCE, SharedUpdate, run_together
from reverie.online.optimism import Lean

ON_TWO = """
import json, sys, jax, numpy as np
from tiny import *
from reverie.core.compilation import compiled_in_place
from reverie.core.sharding import mesh_of, replicated
from reverie.core.trees import Packed
from reverie.online.trainer import updated

learner, state = learner_and_state(agent=sys.argv[1], optimism="both", batch_size=8, learning_rate=1e-2)
batch = batch_for(sys.argv[1], 8, contexts=8)
found = []
for mesh in map(mesh_of, (1, 2)):
    arguments = replicated(Packed.of(state), mesh), batch, np.float32([1e-2, 1e-3, 4, 0]), np.uint32([0, 1])
    update = compiled_in_place(lambda *arguments: updated(learner, mesh, *arguments)).lower(*arguments).compile()
    after, _, metrics = update(*arguments)
    weights = np.concatenate([np.ravel(x) for x in jax.tree.leaves(after.unpack().agent)])
    found.append([metrics.read(), weights.tolist(), update.cost_analysis()["flops"]])
print(json.dumps(found))
"""


@pytest.mark.parametrize("agent", ["dreamer", "storm"])
@pytest.mark.slow
def test_two_devices_share_the_work_and_give_the_result_of_one(agent):
    variables = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", ON_TWO, agent], env=variables, cwd=Path(__file__).parent)
    (metrics, weights, operations), (shared_metrics, shared_weights, operations_each) = json.loads(output)
    assert shared_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-5)
    assert np.mean(np.abs(np.subtract(weights, shared_weights)) > 1e-4) < 0.01  # a gradient near zero may change sign
    assert operations_each < 0.7 * operations


@pytest.mark.parametrize("agent", ["dreamer", "storm"])
@pytest.mark.slow
def test_the_loops_of_an_accelerator_give_the_update_of_a_cpu(agent, monkeypatch):
    learner, state = learner_and_state(agent=agent, optimism="both", reach="transition", learning_rate=1e-2)
    batch, lean = batch_for(agent), Lean(1e-2, 1e-3, 4.0)

    def metrics_of_second_update(stepwise):
        monkeypatch.setattr(loops, "stepwise", lambda: stepwise)
        update = partial(jax.jit(partial(learner.update, progress=0.0)), batch=batch, lean=lean, key=jax.random.key(0))
        return jax.tree.map(float, update(update(state)[0])[2])

    assert metrics_of_second_update(False) == pytest.approx(metrics_of_second_update(True), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("stepwise", [True, False])
def test_gradients_are_summed_and_metrics_averaged(stepwise, monkeypatch):
    monkeypatch.setattr(loops, "stepwise", lambda: stepwise)
    assert loops.summed_gradients(lambda w, x: (w**2 * x, {"x": x}), 3.0, np.float32([1, 4])) == (30, {"x": 2.5})


def test_a_batch_that_the_devices_cannot_share_is_refused(tmp_path):
    with pytest.raises(reverie.ReverieError, match=r"batch_size \(7\) is not a multiple of devices"):
        reverie.train("CartPole-v1", out=tmp_path, devices=2, batch_size=7)


@pytest.mark.parametrize("kind", ["online", "offline"])
@pytest.mark.slow
def test_seeds_that_train_together_learn_what_they_would_alone(kind, tmp_path, monkeypatch):
    def train(name, seed):
        if kind == "offline":
            return reverie.train_offline(corridor(), out=tmp_path / name, seed=seed, **QUICK_OFFLINE | {"steps": 192})
        options = QUICK | {"steps": 70, "eval_episodes": 0, "replay_place": "device"}
        return reverie.train("CartPole-v1", out=tmp_path / name, seed=seed, **options)

    updates, call = set(), SharedUpdate.__call__
    monkeypatch.setattr(SharedUpdate, "__call__", lambda self, *rest: updates.add(self) or call(self, *rest))
    run_together([partial(train, f"together-{seed}", seed) for seed in (0, 1)])
    assert [update.together._cache_size() for update in updates] == [1]
    alone, together, other = train("alone", 1), *(reverie.load_run(tmp_path / f"together-{seed}") for seed in (1, 0))
    for name, weights in arrays(alone.path / "policy.npz").items():
        np.testing.assert_allclose(arrays(together.path / "policy.npz")[name], weights, atol=2e-4)
    assert logged(together, "loss/critic") != logged(other, "loss/critic")


@pytest.mark.parametrize(("longest", "left_alone"), [(5, False), (PATIENCE + 5, True)])
def test_runs_that_end_apart_keep_their_own_states_and_compile_again_only_if_it_pays(longest, left_alone):
    update, totals = SharedUpdate(lambda total, more: total + more), {}

    def count(turns):
        totals[turns] = jnp.zeros(())
        for _ in range(turns):
            totals[turns] = update(totals[turns], np.float32(turns))

    run_together([partial(count, turns) for turns in (2, longest, 3)])
    assert totals == {2: 4, longest: longest**2, 3: 9}
    assert (update.together._cache_size(), update.alone._cache_size()) == (1, left_alone)
