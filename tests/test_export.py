import json
import subprocess
import sys

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from logs import TINY_OFFLINE
from tasks import Gate, Nested
from tiny import QUICK, TINY_STORM

import reverie
from reverie.core.images import resized
from reverie.core.spaces import leaves
from reverie.policies.jaxprs import erf_inv
from reverie.policies.portable import pillow_weights, port_name, port_type

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
UNTRAINED = QUICK | {"steps": 2, "eval_episodes": 0, "image_size": 16}


class Distant(Nested):
    """Observations near 1000, and actions in [0, 10]^2."""

    observation_space = spaces.Dict(x=spaces.Box(990, 1010, (3,)), mode=spaces.Discrete(3, start=4))


def shaken(run):
    """An untrained actor hardly depends on what it sees, so that any export would agree with it."""
    rng, path = np.random.default_rng(0), run.path / "policy.npz"
    with np.load(path) as file:
        arrays = dict(file)
    for name, array in arrays.items():
        if "kernel" in name and "actor" in name:
            arrays[name] = array + rng.normal(0, 0.3, array.shape).astype(array.dtype)
    np.savez(path, **arrays)
    return run


def run_of(kind, out):
    if kind == "offline":
        data = reverie.collect(Distant, policy="random", steps=200, quiet=True)
        return reverie.train_offline(data, out=out, steps=64, quiet=True, report=False, **TINY_OFFLINE), Distant()
    env = Gate if kind == "masked" else Nested
    options = {name: UNTRAINED[name] for name in ("steps", "envs", "eval_episodes", "image_size", "quiet", "report")}
    with pytest.warns(UserWarning, match="untrained"):
        return reverie.train(env, out=out, **options | TINY_STORM if kind == "storm" else UNTRAINED), env()


@pytest.mark.parametrize("kind", ["dreamer", "storm", "offline", "masked"])
def test_the_file_acts_as_the_policy_does(kind, tmp_path):
    run, env = run_of(kind, tmp_path / "run")
    policy, exported = shaken(run).policy, reverie.export(run, out=tmp_path / "policy.onnx", batch_size=2)
    runtime, state = onnxruntime.InferenceSession(exported.path), policy.initial_state(2)
    flat, played = np.zeros(runtime.get_outputs()[-1].shape, np.float32), set()
    space = gym.vector.utils.batch_space(policy.observation_space, 2)
    space.seed(0)
    for step in range(200):
        seen, key = space.sample(), jax.random.key(step)
        is_first, greedy = np.array([step in (0, 100), step == 0]), step % 10 == 9
        actions, state = policy.step(state, seen, key=key, is_first=is_first, greedy=greedy)
        inputs = {
            "state": flat,
            "is_first": is_first,
            "greedy": np.full(2, greedy),
            "noise": np.asarray(exported.noise(key)),
        }
        for leaf in leaves(policy.observation_space, "observation"):
            inputs[port_name("observation", leaf)] = leaf.of(seen).astype(port_type(leaf))
        *outputs, flat = runtime.run(None, inputs)
        for leaf, output in zip(leaves(env.action_space, "action"), outputs, strict=True):
            np.testing.assert_allclose(output, leaf.of(actions), atol=1e-4, rtol=0)
        played.add(np.concatenate([output[0].ravel() for output in outputs]).round(2).tobytes())
    assert len(played) >= 5
    assert json.loads(runtime.get_modelmeta().custom_metadata_map["action_repeat"]) == 1
    if kind == "offline":
        script = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1]); assert 'jax' not in sys.modules"
        subprocess.run([sys.executable, "-c", script, exported], check=True)
        with pytest.raises(reverie.ReverieError, match="never overwritten"):
            reverie.export(run, out=exported)


@given(st.integers(16, 220), st.sampled_from([16, 64, 96]))
def test_resizing_by_matrix_gives_pillows_pixels(old, new):
    row = np.random.default_rng(old).integers(0, 256, (4, old, 1), np.uint8)
    np.testing.assert_array_equal(
        (row[..., 0] @ pillow_weights(old, new).T + 2**21) >> 22, resized(row, 4, new)[..., 0]
    )


def test_the_inverse_error_function():
    x = np.concatenate([np.linspace(-0.9999, 0.9999, 2001), 1 - np.logspace(-7, -4, 50)]).astype(np.float32)
    np.testing.assert_allclose(erf_inv(x), jax.lax.erf_inv(x), atol=5e-6, rtol=2e-6)
