"""A traced function with its random numbers as an input, and as nothing but plain array operations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

Draw = Callable[[Any, tuple[int, ...]], Any]
"""Gives numbers in [0, 1) of a shape. It is also told the key that would have drawn them."""

NESTED = ("jaxpr", "call_jaxpr", "fun_jaxpr")


Bind = Callable[[Any, list[Any]], Sequence[Any]]
"""Gives the results of an equation for its inputs."""


def evaluated(closed: Any, arguments: Sequence[Any], bind: Bind) -> list[Any]:
    """Calls are inlined, but for that of `_uniform`, which every sampler of `jax.random` comes down to."""
    jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        inputs, nested = (
            list(map(read, equation.invars)),
            [equation.params[name] for name in NESTED if name in equation.params],
        )
        is_call = nested and equation.primitive.name != "scan" and equation.params.get("name") != "_uniform"
        results = evaluated(nested[0], inputs, bind) if is_call else bind(equation, inputs)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def drawing_from(draw: Draw) -> Bind:
    """It also unrolls scans. A key may be None, and so is then whatever is derived from it."""

    def bind(equation: Any, inputs: list[Any]) -> Sequence[Any]:
        primitive, parameters = equation.primitive, equation.params
        if parameters.get("name") == "_uniform":
            key, *ends = inputs  # in either order
            low, high = jnp.minimum(*ends), jnp.maximum(*ends)
            return [jnp.maximum(low, draw(key, equation.outvars[0].aval.shape) * (high - low) + low)]
        if primitive.name == "scan":
            return unrolled(parameters, inputs, bind)
        if primitive.name == "optimization_barrier":
            return inputs
        if any(value is None for value in inputs):
            return [None] * len(equation.outvars)
        if primitive.name == "erf_inv":
            return evaluated(jax.make_jaxpr(erf_inv)(*inputs), inputs, bind)
        results = primitive.bind(*inputs, **parameters)
        return results if primitive.multiple_results else [results]

    return bind


def unrolled(parameters: Any, inputs: list[Any], bind: Bind) -> list[Any]:
    fixed, carried = parameters["num_consts"], parameters["num_carry"]
    carry, rows, direction = inputs[fixed : fixed + carried], list[Any](), -1 if parameters["reverse"] else 1
    for index in range(parameters["length"])[::direction]:
        row = [x if x is None else jax.lax.index_in_dim(x, index, keepdims=False) for x in inputs[fixed + carried :]]
        results = evaluated(parameters["jaxpr"], [*inputs[:fixed], *carry, *row], bind)
        carry, rows = results[:carried], [*rows, results[carried:]]
    return [*carry, *map(jnp.stack, zip(*rows[::direction], strict=True))]


def erf_inv(x: Any) -> Any:
    """ONNX lacks this primitive, whereas JAX writes the normal quantile with ordinary ones."""
    return -jnp.sign(x) * jax.scipy.special.ndtri((1 - jnp.abs(x)) / 2) / math.sqrt(2)
