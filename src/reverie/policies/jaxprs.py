"""A traced function with its random numbers as an input, and as nothing but plain array operations."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

Draw = Callable[[Any, tuple[int, ...]], Any]
"""Gives numbers in [0, 1) of a shape. It is also told the key that would have drawn them."""

NESTED = ("jaxpr", "call_jaxpr", "fun_jaxpr")
CENTRE = [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 2.1858087e-04]
CENTRE += [-1.25372503e-03, -4.17768164e-03, 0.246640727, 1.50140941]
TAILS = [-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03, 5.73950773e-03]
TAILS += [-7.6224613e-03, 9.43887047e-03, 1.00167406, 2.83297682]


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
            return unrolled(equation, inputs, bind)
        if primitive.name == "optimization_barrier":
            return inputs
        if any(value is None for value in inputs):
            return [None] * len(equation.outvars)
        if primitive.name == "erf_inv":
            return evaluated(jax.make_jaxpr(erf_inv)(*inputs), inputs, bind)
        results = primitive.bind(*inputs, **parameters)
        return results if primitive.multiple_results else [results]

    return bind


def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))


def unrolled(equation: Any, inputs: list[Any], bind: Bind) -> list[Any]:
    """What a scan carries is told from the ranks, since versions of JAX record it in different ways."""
    parameters = equation.params
    carried = count_unstacked(equation.outvars, parameters["jaxpr"].out_avals)
    fixed = count_unstacked(equation.invars, parameters["jaxpr"].in_avals) - carried
    carry, rows, direction = inputs[fixed : fixed + carried], list[Any](), -1 if parameters["reverse"] else 1
    for index in range(parameters["length"])[::direction]:
        row = [x if x is None else jax.lax.index_in_dim(x, index, keepdims=False) for x in inputs[fixed + carried :]]
        results = evaluated(parameters["jaxpr"], [*inputs[:fixed], *carry, *row], bind)
        carry, rows = results[:carried], [*rows, results[carried:]]
    return [*carry, *map(jnp.stack, zip(*rows[::direction], strict=True))]


def erf_inv(x: Any) -> Any:
    """ONNX lacks this primitive. This is the single-precision form of Giles, "Approximating the erfinv function"."""
    w = -jnp.log((1 - x) * (1 + x))

    def polynomial(coefficients: Sequence[float], at: Any) -> Any:
        return reduce(lambda total, coefficient: total * at + coefficient, coefficients)

    return x * jnp.where(w < 5, polynomial(CENTRE, w - 2.5), polynomial(TAILS, jnp.sqrt(w) - 3))
