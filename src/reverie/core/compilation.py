"""Compiling with the settings that suit the device."""

from collections.abc import Callable
from typing import Any, Literal

import jax

CPU_OPTIONS = {
    # By default XLA hands convolutions and reductions to YNNPACK too, where their gradients are several times slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # This pass removes optimization barriers before fusion, which then recomputes what they were to keep.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def compiled_in_place(update: Callable[..., Any]) -> Any:
    """`jax.jit` for an update whose result takes over all the memory of its first argument. It cannot be nested."""
    options = CPU_OPTIONS if jax.default_backend() == "cpu" else None
    return jax.jit(update, donate_argnums=0, keep_unused=True, compiler_options=options)


def default_precision() -> Literal["float32", "bfloat16"]:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"
