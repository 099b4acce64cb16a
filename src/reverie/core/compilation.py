"""Compiling with the settings that suit the device."""

from collections.abc import Callable
from typing import Any, Literal

import jax

# By default XLA hands convolutions and reductions to YNNPACK too, where their gradients are several times slower.
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, for use at the outermost level only."""
    return jax.jit(function, compiler_options=CPU_OPTIONS if jax.default_backend() == "cpu" else None, **options)


def default_precision() -> Literal["float32", "bfloat16"]:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"
