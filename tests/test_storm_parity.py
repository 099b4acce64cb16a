"""One update's losses and gradients, against numbers recorded from the authors' STORM."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from parity import FOLDER, assert_close
from tiny import NO_LEAN, task_for

from reverie.api.agents import build_agent, build_algorithm
from reverie.core import distributions
from reverie.core.layouts import ActionLayout, ObservationLayout
from reverie.core.returns import ReturnRange
from reverie.core.trees import filled, named_arrays
from reverie.envs.stream import Step
from reverie.online.presets import resolve
from reverie.online.replay import Sequences
from reverie.online.storm.learner import NORM_RATE
from reverie.online.storm.model import Storm

SIZES = {"conv_channels": 4, "latents": 5, "classes": 5, "width": 24, "heads": 4, "actor_critic_width": 20}
KEY = jax.random.key(0)


def convert(recorded, prefix):
    """The arrays under `prefix`, by our names and in our layout."""
    theirs = {name.removeprefix(f"{prefix}/"): recorded[name] for name in recorded if name.startswith(f"{prefix}/")}
    ours = {}

    def move(source, target, change=np.transpose):
        if source in theirs:
            ours[target] = change(theirs[source])

    def leaves(source, target, *names):
        for name in names:
            move(f"{source}/{name}", f"{target}/{name}")

    def hidden(source, target):
        leaves(source, target, "kernel")
        leaves(source, f"{target}/norm", "gain", "offset")

    def batch_norm(source, part, index):
        leaves(source, f"agent/model/image_{part}/norms/{index}", "gain", "offset")
        for name, stored in (("mean", "running_mean"), ("variance", "running_var")):
            move(f"{source}/{stored}", f"statistics/{part}/{index}/{name}")

    model = "agent/model"
    for index, (norm, up) in enumerate(zip(["from_z", "up0", "up1", "up2"], ["up0", "up1", "up2", "out"], strict=True)):
        move(f"encoder/down{index}/kernel", f"{model}/image_encoder/kernels/{index}", np.asarray)
        move(f"decoder/{up}/kernel", f"{model}/image_decoder/kernels/{index}", lambda k: k[::-1, ::-1].mT)
        batch_norm(f"encoder/down{index}", "encoder", index)
        batch_norm(f"decoder/{norm}", "decoder", index)
    move("decoder/out/bias", f"{model}/image_decoder/bias")
    move("decoder/from_z/kernel", f"{model}/image_decoder/from_z")
    leaves("posterior/out", f"{model}/posterior", "kernel", "bias")
    leaves("prior/out", f"{model}/prior", "kernel", "bias")

    transformer = f"{model}/transformer"
    hidden("stem/hidden0", f"{transformer}/stem")
    move("stem/out/kernel", f"{transformer}/stem_out")
    move("positions/table", f"{transformer}/table")
    leaves("stem/out", f"{transformer}/stem_norm", "gain", "offset")
    leaves("positions", f"{transformer}/table_norm", "gain", "offset")
    for index in range(2 if "block0/key/kernel" in theirs else 0):
        source, block = f"block{index}", f"{transformer}/blocks/{index}"
        ours[f"{block}/key_value"] = np.vstack([theirs[f"{source}/{name}/kernel"].T for name in ("key", "value")])
        for name in ("query", "attention_out"):
            move(f"{source}/{name}/kernel", f"{block}/{name}")
        leaves(f"{source}/attention_out", f"{block}/attention_norm", "gain", "offset")
        leaves(f"{source}/feedforward_in", f"{block}/feedforward/0", "kernel", "bias")
        leaves(f"{source}/feedforward_out", f"{block}/feedforward/1", "kernel", "bias")
        leaves(f"{source}/feedforward_out", f"{block}/feedforward_norm", "gain", "offset")

    heads = {name: f"{model}/{name}" for name in ("reward", "termination")} | {"slow_critic": "slow_critic"}
    for source, target in (heads | {"actor": "agent/behaviour/actor/head", "critic": "agent/behaviour/critic"}).items():
        for index in range(2):
            hidden(f"{source}/hidden{index}", f"{target}/layers/{index}")
        leaves(f"{source}/out", f"{target}/out", "kernel", "bias")
    return ours


def sequences(images, actions, rewards, terminal):
    """STORM's rows, which hold what an action led to, as ours, which hold what led to an observation."""

    def shifted(x):
        return np.concatenate([np.zeros_like(x[:, :1]), x], 1).swapaxes(0, 1)

    frames, never = np.concatenate([images, images[:, :1]], 1).swapaxes(0, 1), shifted(actions) < 0
    steps = Step({"image": frames}, shifted(rewards), never, never, never, lost_life=shifted(terminal) > 0)
    return Sequences(steps, shifted(np.eye(7, dtype=np.float32)[actions]), {})


@pytest.fixture(scope="module")
def case():
    if not (FOLDER / "storm.npz").exists():
        pytest.skip("the recorded reference values are not in ../shared/parity")
    recorded = dict(np.load(FOLDER / "storm.npz"))
    config = resolve(
        {"agent": "storm", "preset": "atari100k", "optimism": "none", "precision": "float32", "dropout": 0, **SIZES}
    )
    learner = build_algorithm(config)
    state = learner.initial_state(
        build_agent(config, task_for(config, ObservationLayout(image=(64, 64, 3)), ActionLayout(classes=(7,))), None)
    )
    weights = filled(
        {name: getattr(state, name) for name in ("agent", "statistics", "slow_critic")}, convert(recorded, "weights")
    )
    state = state._replace(
        **weights, return_range=ReturnRange(*(recorded[f"weights/normaliser/{end}"] for end in ("lo", "hi")))
    )
    windows = sequences(*(recorded[f"batch/{name}"] for name in ("image", "action", "reward", "termination")))
    actions = recorded["batch/context_action"]
    contexts = sequences(recorded["batch/context_image"], actions, np.float32(0 * actions), 0 * actions)

    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision("highest"):
        patch.setattr(distributions, "draw_classes", lambda probs, key: probs.argmax(1))
        model_gradients, (measured, _, metrics) = jax.jit(jax.grad(Storm.fit, has_aux=True))(
            state.agent.model, windows, KEY
        )
        gradients, _, report = jax.jit(learner.imagined_gradients)(state, contexts, NO_LEAN, KEY)
    statistics = jax.tree.map(lambda old, new: old + NORM_RATE * (new - old), state.statistics, measured)
    gradients = {"agent": state.agent._make([model_gradients, gradients])}
    return SimpleNamespace(
        recorded=recorded, gradients=gradients, statistics=statistics, metrics=metrics, report=report
    )


def test_world_model_losses(case):
    for name in ("image", "reward", "termination", "dynamics", "representation", "world_model"):
        assert_close(case.metrics[f"loss/{name.replace('image', 'pixels')}"], case.recorded[f"loss/{name}"], name=name)


def test_running_statistics(case):
    ours, theirs = named_arrays({"statistics": case.statistics}), convert(case.recorded, "after")
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name], theirs[name], name=name)


def test_imagination(case):
    rollout, targets = case.report.dream.rollout, case.report.targets
    arrays = {"h": rollout.state.h, "z": rollout.state.z, "action": rollout.action.argmax(1), "reward": rollout.reward}
    arrays |= {"termination": 1 - rollout.goes_on, "value": rollout.appraisal.value, "return": targets.returns}
    arrays |= {
        "slow_value": rollout.appraisal.slow_value,
        "slow_return": targets.slow_returns,
        "advantage": targets.advantages,
    }
    for name, ours in arrays.items():
        assert_close(
            ours.reshape(16, -1, 6).transpose(2, 0, 1),
            case.recorded[f"imagined/{name}"][:, :16].reshape(6, 16, -1),
            name=name,
        )
    assert_close(case.report.return_range.low, case.recorded["after/normaliser/lo"])
    assert_close(case.report.return_range.high, case.recorded["after/normaliser/hi"])
    assert_close(
        case.report.metrics["loss/actor"] + case.report.metrics["loss/critic"], case.recorded["loss/actor_critic"]
    )


def test_gradients(case):
    ours, theirs = named_arrays(case.gradients), convert(case.recorded, "grads")
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name], theirs[name], 2e-4, name)
