"""A policy as one ONNX file."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from reverie.api.own_models import ModelFactory
from reverie.api.policies import load_policy
from reverie.core.options import Count, checked
from reverie.core.spaces import described_spaces
from reverie.extras import require_extra
from reverie.policies.portable import Portable
from reverie.storage import Location, new_file, replacing


@dataclass(frozen=True)
class Exported:
    path: Path
    inputs: dict[str, str]
    """The type and shape of each, by name."""
    outputs: dict[str, str]
    noise: Callable[[Any], Any]
    """The noise with which the file acts as `Policy.step` does with a given key."""

    def __fspath__(self) -> str:
        return str(self.path)


def export(run: Location, *, out: Location, batch_size: int = 1, agent: ModelFactory | str | None = None) -> Exported:
    """Write a run's policy, in float32, as a new ONNX file for `batch_size` episodes.

    `agent` is as for `load_policy`.
    """
    require_extra("onnx", "onnx")
    path, batch_size = new_file(out), checked("batch_size", batch_size, Count)
    policy = load_policy(run, agent, precision="float32")
    portable = Portable(policy, batch_size)
    from reverie.policies.onnx import to_onnx

    model = to_onnx(portable, portable.inputs, portable.outputs)
    facts = described_spaces(policy) | {
        "action_repeat": policy.env_config.frames_per_step,
        "action_labels": policy.action_labels,
    }
    for name, value in facts.items():
        model.metadata_props.add(key=name, value=json.dumps(value))
    with replacing(path) as file:
        file.write(model.SerializeToString())
    inputs, outputs = (
        {name: f"{x.dtype}{list(x.shape)}" for name, x in ports.items()}
        for ports in (portable.inputs, portable.outputs)
    )
    return Exported(path, inputs, outputs, jax.jit(portable.noise))
