"""Plain array operations as an ONNX graph.

Only what policies use is here. The general converter, jax2onnx, brings Flax and Orbax along and ties them to versions
that Brax and current JAX exclude.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from string import ascii_lowercase
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from reverie.errors import ReverieError
from reverie.policies.jaxprs import evaluated

OPSET = 18
ALIKE = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "neg", "max", "min", "pow", "abs", "sign")},
    **{
        name: name.capitalize()
        for name in ("exp", "log", "sqrt", "tanh", "sinh", "sin", "cos", "erf", "round", "floor")
    },
    **{"and": "And", "or": "Or", "not": "Not", "logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity"},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}
MOVES = ("gather", "rev", "dynamic_slice", "tile")
"""They only move entries about, so applying one to the entries' numbers says where each goes."""


class Value(NamedTuple):
    """One that depends on the inputs. All others are arrays."""

    name: str


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> Value:
        result = Value(name or f"value {len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, list(map(self._named, inputs)), [result.name], **attributes))
        return result

    def bind(self, equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """What depends on no input is computed now."""
        primitive = equation.primitive
        if not any(isinstance(x, Value) for x in inputs):
            results = primitive.bind(*inputs, **equation.params)
        else:
            pairs = zip(inputs, equation.invars, strict=True)
            results = self._lowered(
                equation, *(x if isinstance(x, Value) else np.asarray(x, v.aval.dtype) for x, v in pairs)
            )
        return results if primitive.multiple_results else [results]

    def _named(self, value: Any) -> str:
        if isinstance(value, Value):
            return value.name
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant {len(self.constants)}"))
        return self.constants[-1].name

    def _reshaped(self, x: Any, shape: Sequence[int]) -> Value:
        return self.add("Reshape", x, integers(shape), allowzero=1)

    def _sliced(self, x: Any, starts: Any, ends: Any, axes: Any, steps: Any = None) -> Value:
        return self.add("Slice", x, *map(integers, (starts, ends, axes, steps or [1] * len(starts))))

    def _lowered(self, equation: Any, x: Any, *rest: Any) -> Any:
        add, given, name = self.add, equation.params, equation.primitive.name
        first, out = equation.invars[0].aval, equation.outvars[0].aval
        one = np.ones((), out.dtype)
        match name:
            case _ if name in ALIKE:
                return add(ALIKE[name], x, *rest)
            case _ if name in MOVES and not any(isinstance(other, Value) for other in rest):
                places = np.arange(first.size, dtype=np.int32).reshape(first.shape)
                return add(
                    "Gather", self._reshaped(x, [-1]), np.asarray(equation.primitive.bind(places, *rest, **given))
                )
            case "ne":
                return add("Not", add("Equal", x, *rest))
            case "rsqrt":
                return add("Reciprocal", add("Sqrt", x))
            case "log1p":
                return add("Log", add("Add", x, one))
            case "square" | "integer_pow":
                return add("Pow", x, one * given.get("y", 2))
            case "select_n" if first.dtype == bool and out.dtype != bool:
                return add("Where", x, *rest[::-1])
            case "convert_element_type":
                return add("Cast", x, to=element_type(out.dtype))
            case "reshape" | "squeeze" if name == "squeeze" or given["dimensions"] is None:
                return self._reshaped(x, out.shape)
            case "broadcast_in_dim":
                sizes = dict(zip(given["broadcast_dimensions"], first.shape, strict=True))
                return add(
                    "Expand", self._reshaped(x, [sizes.get(axis, 1) for axis in range(out.ndim)]), integers(out.shape)
                )
            case "transpose":
                return add("Transpose", x, perm=given["permutation"])
            case "concatenate":
                return add("Concat", x, *rest, axis=given["dimension"])
            case "stack":
                return add(
                    "Concat",
                    *(add("Unsqueeze", part, integers([given["axis"]])) for part in (x, *rest)),
                    axis=given["axis"],
                )
            case "unstack":
                return [add("Gather", x, integers(index), axis=given["axis"]) for index in range(len(equation.outvars))]
            case "slice":
                return self._sliced(
                    x, given["start_indices"], given["limit_indices"], range(first.ndim), given["strides"]
                )
            case "split":
                ends = np.cumsum(given["sizes"])
                return [
                    self._sliced(x, [end - size], [end], [given["axis"]])
                    for size, end in zip(given["sizes"], ends, strict=True)
                ]
            case "pad" if not any(between for *_, between in given["padding_config"]):
                return add("Pad", x, integers(given["padding_config"]).T[:2].ravel(), *rest)
            case "reduce_sum" | "reduce_max" | "reduce_min":
                return add(
                    name.title().replace("_", ""), x, integers(given["axes"]), keepdims=0, noop_with_empty_axes=1
                )
            case "argmax":
                return add("Cast", add("ArgMax", x, axis=given["axes"][0], keepdims=0), to=element_type(out.dtype))
            case "cumsum":
                return add("CumSum", x, integers(given["axis"]), reverse=int(given["reverse"]))
            case "dot_general":
                return add(
                    "Einsum",
                    x,
                    *rest,
                    equation=einsum_of(first.ndim, equation.invars[1].aval.ndim, given["dimension_numbers"]),
                )
            case "conv_general_dilated" if math.prod(given["lhs_dilation"]) == 1:
                images, kernel, result = given["dimension_numbers"]
                operands = add("Transpose", x, perm=images), add("Transpose", *rest, perm=kernel)
                form = {
                    "strides": given["window_strides"],
                    "dilations": given["rhs_dilation"],
                    "group": given["feature_group_count"],
                }
                maps = add("Conv", *operands, pads=np.transpose(given["padding"]).ravel().tolist(), **form)
                return add("Transpose", maps, perm=np.argsort(result).tolist())
        raise ReverieError(
            f"This policy uses JAX's {name} in a way that cannot be exported. Write its model without it."
        )


def einsum_of(left_rank: int, right_rank: int, dimensions: Any) -> str:
    (left_summed, right_summed), (left_batch, right_batch) = dimensions
    left, right = list(ascii_lowercase[:left_rank]), list(ascii_lowercase[left_rank : left_rank + right_rank])
    for ours, theirs in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right[theirs] = left[ours]
    result = [left[axis] for axis in left_batch] + [axis for axis in left + right if (axis in left) != (axis in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join(result)}"


def to_onnx(function: Callable[..., Any], inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> onnx.ModelProto:
    """`inputs` and `outputs` give the name, shape and dtype of each."""
    graph = Graph()
    results = evaluated(jax.make_jaxpr(function)(*inputs.values()), list(map(Value, inputs)), graph.bind)
    for name, result in zip(outputs, results, strict=True):
        graph.add("Identity", result, name=name)
    needed, nodes = set(outputs), list[onnx.NodeProto]()
    for node in reversed(graph.nodes):
        if node.output[0] in needed:
            needed.update(node.input)
            nodes.append(node)
    given, returned = (
        [helper.make_tensor_value_info(name, element_type(x.dtype), x.shape) for name, x in side.items()]
        for side in (inputs, outputs)
    )
    body = helper.make_graph(
        nodes[::-1], "policy", given, returned, [tensor for tensor in graph.constants if tensor.name in needed]
    )
    return helper.make_model_gen_version(body, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="Reverie")
