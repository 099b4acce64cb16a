"""Loads the recorded update of the authors' DreamerV3 into our layout."""

from pathlib import Path

import jax
import numpy as np
import pytest
from tiny import task_for

from reverie.api.agents import build_agent
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.returns import ReturnRange
from reverie.core.trees import filled
from reverie.envs.stream import Step
from reverie.online.learner import Learner
from reverie.online.presets import resolve
from reverie.online.replay import Sequences

FOLDER = Path(__file__).parents[2] / "shared" / "parity"
SIZES = {"recurrent_size": 48, "width": 12, "actor_critic_width": 12, "latents": 4, "classes": 5, "conv_channels": 4}
LAYOUTS = {
    "vector": (ObservationLayout(reals=(("position", 5), ("velocity", 2))), ActionLayout(reals=3)),
    "image": (ObservationLayout(image=(64, 64, 3)), ActionLayout(classes=(6,))),
}
D = SIZES["recurrent_size"]


def assert_close(actual, expected, tolerance=1e-4, name=""):
    assert np.shape(actual) == np.shape(expected), name
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max(), name


def convert(recorded, prefix):
    """The arrays under `prefix`, by our names and in our layout."""
    theirs = {name.removeprefix(f"{prefix}/"): recorded[name] for name in recorded if name.startswith(f"{prefix}/")}
    ours = {}

    def linear(source, target):
        if f"{source}/kernel" in theirs:
            kernel = theirs[f"{source}/kernel"]
            ours[f"{target}/kernel"] = kernel.T if kernel.ndim == 2 else kernel
            ours[f"{target}/bias"] = theirs[f"{source}/bias"]

    def dense(source, target, inner="linear", norm="norm"):
        linear(source, f"{target}/{inner}")
        if f"{source}/gain" in theirs:
            ours[f"{target}/{norm}/gain"] = theirs[f"{source}/gain"]

    def mlp(source, target):
        for index in range(3):
            dense(f"{source}/dense{index}", f"{target}/layers/{index}")

    heads = {"prior": "agent/model/rssm/prior", "reward": "agent/model/reward", "continue": "agent/model/continuation"}
    for source, target in {**heads, "critic": "agent/critic", "slow_critic": "slow_critic"}.items():
        mlp(source, f"{target}/trunk")
        linear(f"{source}/out", f"{target}/out")
    mlp("actor", "agent/actor/trunk")
    for source, target in {"out": "logits", "out_mean": "normal/0", "out_std": "normal/1"}.items():
        linear(f"actor/{source}", f"agent/actor/{target}")

    core, posterior = "agent/model/rssm/core", "agent/model/rssm/posterior"
    for name in ("from_h", "from_z", "from_action"):
        dense(f"core/{name}", f"{core}/{name}")
    own, shared = np.split(theirs["core/hidden/kernel"].swapaxes(1, 2), [D // 8], 2)
    ours[f"{core}/hidden/parts/0"], ours[f"{core}/hidden/parts/1"] = own, shared.reshape(D, -1)
    ours[f"{core}/hidden_bias"], ours[f"{core}/hidden_norm/gain"] = (
        theirs["core/hidden/bias"],
        theirs["core/hidden/gain"],
    )
    ours[f"{core}/gates"] = theirs["core/gates/kernel"].swapaxes(1, 2)
    ours[f"{core}/gate_bias"] = theirs["core/gates/bias"].reshape(8, -1)
    for index, part in enumerate(np.split(theirs["posterior/dense0/kernel"].T, [D], 1)):
        ours[f"{posterior}/kernel/parts/{index}"] = part
    ours[f"{posterior}/bias"] = theirs["posterior/dense0/bias"]
    ours[f"{posterior}/norm/gain"] = theirs["posterior/dense0/gain"]
    linear("posterior/out", f"{posterior}/out")

    mlp("encoder", "agent/model/encoder/vector")
    mlp("decoder", "agent/model/vector_decoder/trunk")
    for index, key in enumerate(("position", "velocity")):
        linear(f"decoder/out_{key}", f"agent/model/vector_decoder/reals/{index}")
    if "decoder/merge/gain" in theirs:
        decoder = "agent/model/image_decoder"
        for index in range(4):
            dense(f"encoder/conv{index}", f"agent/model/encoder/image/stages/{index}", 0, 1)
            dense(f"decoder/conv{index}", f"{decoder}/stages/{index}", 0, 1)
        ours[f"{decoder}/from_h"] = theirs["decoder/from_h/kernel"].swapaxes(1, 2)
        ours[f"{decoder}/from_h_bias"] = theirs["decoder/from_h/bias"]
        ours[f"{decoder}/merge/gain"] = theirs["decoder/merge/gain"]
        dense("decoder/from_z_dense", f"{decoder}/from_z/0")
        linear("decoder/from_z_out", f"{decoder}/from_z/1")
        linear("decoder/out", f"{decoder}/out")
    return ours


def load(case):
    """The recording, and the learner, state and batch that should reproduce it."""
    path = FOLDER / f"dreamerv3-{case}.npz"
    if not path.exists():
        pytest.skip("the recorded reference values are not in ../shared/parity")
    recorded = dict(np.load(path))
    rate = float(recorded["steps/learning_rate"])
    options = {"preset": "dmc-proprio", "optimism": "none", "precision": "float32", "warmup_updates": 0}
    config = resolve({**options, **SIZES, "learning_rate": rate, "batch_size": 3, "sequence_length": 7})
    learner = Learner(config.learner, config.optimism)
    state = learner.initial_state(build_agent(config, task_for(config, *LAYOUTS[case]), rng=None))
    networks = filled({"agent": state.agent, "slow_critic": state.slow_critic}, convert(recorded, "weights"))
    return_range = ReturnRange(recorded["weights/normaliser/lo"], recorded["weights/normaliser/hi"])

    rows = {
        name.removeprefix("batch/"): recorded[name].swapaxes(0, 1) for name in recorded if name.startswith("batch/")
    }
    if case == "vector":
        observation, actions = {"reals": np.concatenate([rows["position"], rows["velocity"]], -1)}, rows["action"]
    else:
        observation, actions = {"image": rows["image"]}, np.eye(6, dtype=np.float32)[rows["action"]]
    terminated = rows["is_terminal"]
    steps = Step(observation, rows["reward"], rows["is_first"], terminated, rows["is_last"] & ~terminated)
    memory = {"h": rows["h"][0], "z": rows["z"][0].argmax(-1)}
    batch = Sequences(jax.tree.map(lambda x: x[1:], steps), actions[:-1], memory)
    return recorded, learner, state._replace(**networks, return_range=return_range), batch
