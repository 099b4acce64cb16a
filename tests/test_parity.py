"""One update, and three optimiser steps, against numbers recorded from the authors' DreamerV3."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
from parity import assert_close
from tiny import NO_LEAN

from reverie.core import distributions
from reverie.core.compilation import compiled_in_place
from reverie.core.trees import named_arrays

B, T = 3, 7
KEY = jax.random.key(0)


@pytest.fixture(scope="module", params=["vector", "image"])
def case(request):
    recorded, learner, state, batch = parity.load(request.param)
    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision("highest"):
        # The recording replaced its noise in the same way.
        patch.setattr(distributions, "draw_classes", lambda probs, key: probs.argmax(1))
        patch.setattr(jax.random, "normal", lambda key, shape: jnp.full(shape, 0.5))
        gradients, report = jax.jit(learner.gradients)(state, batch, NO_LEAN, KEY)
        update, after, losses = compiled_in_place(learner.update), state, []
        for _ in range(3):
            after, _, metrics = update(after, batch, 0.0, 0.0, KEY)
            losses.append(metrics["loss/total"])
    return SimpleNamespace(recorded=recorded, gradients=gradients, report=report, after=after, losses=losses)


def test_losses(case):
    renamed = {"position": "decoder/position", "velocity": "decoder/velocity", "image": "pixels"}
    names = [name.removeprefix("loss/") for name in case.recorded if name.startswith("loss/")]
    assert len(names) >= 9
    for name in names:
        assert_close(case.report.metrics[f"loss/{renamed.get(name, name)}"], case.recorded[f"loss/{name}"], name=name)


def test_posterior(case):
    for name, ours in case.report.states._asdict().items():
        theirs = case.recorded[f"posterior/{name}"].reshape(B, T, -1)
        assert_close(ours.reshape(-1, T, B).T, theirs, name=name)
    assert_close(case.report.metrics["model/prior_kl"], case.recorded["prior/kl"].mean())


def test_imagination(case):
    rollout, seen = case.report.rollout, case.report.rollout.appraisal
    arrays = {"h": rollout.state.h, "z": rollout.state.z, "weight": rollout.weight, "return": rollout.target}
    arrays |= {"reward": seen.reward, "continue": seen.discount, "value": seen.value, "slow_value": seen.slow_value}
    for name, ours in arrays.items():
        theirs = case.recorded[f"imagined/{name}"][:, :15].reshape(B, T, 15, -1)
        assert_close(ours.reshape(15, -1, T, B).transpose(3, 2, 0, 1), theirs, name=name)
    assert_close(case.report.return_range.scale, case.recorded["imagined/return_scale"])


def test_gradients(case):
    ours, theirs = named_arrays({"agent": case.gradients}), parity.convert(case.recorded, "grads")
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name], theirs[name], 2e-4, name)


def test_three_optimiser_steps(case):
    assert_close(np.array(case.losses), case.recorded["steps/total_loss"])
    ours, before = named_arrays(case.after), parity.convert(case.recorded, "weights")
    for name, theirs in parity.convert(case.recorded, "after").items():
        if name.startswith("slow_critic"):
            assert_close(ours[name], theirs, name=name)
        else:
            assert np.linalg.norm(ours[name] - theirs) <= 1e-2 * np.linalg.norm(theirs - before[name]), name
    assert_close(ours["return_range/low"], case.recorded["after/normaliser/lo"])
    assert_close(ours["return_range/high"], case.recorded["after/normaliser/hi"])
