"""A graph's tensors in float32: as weights, or as constants that are known before it runs.

A float64 that float32 cannot hold becomes the sum of two weights. Bounds allow for the rounding of
that sum, and so enclose the number itself, whatever is then computed from it. Any other float64 is
one weight, since bounds would not see the rounding of arithmetic on constants.
"""

from typing import Any, TypeGuard

import numpy as np
from onnx import TensorProto

from jaxrobust.models.onnx import ends
from jaxrobust.models.onnx.graph import Node
from jaxrobust.models.onnx.operators import widened

# From this input on, an operator's inputs set its shape or form, so must be known before it runs.
SETTINGS_FROM = {"OneHot": 1, "Range": 0, "Resize": 1, "Upsample": 1}

Tensors = dict[str, np.ndarray]


def in_float32(
    graph: Any, nodes: list[Node], tensors: Tensors
) -> tuple[list[Node], Tensors, Tensors]:
    """The nodes, the weights and the constants."""
    named = (n for node in graph.node for n in node.input[SETTINGS_FROM.get(node.op_type, 99) :])
    fixed, kept = ends.ancestors(named, graph.node, by_value=True), list[Node]()
    plain = fixed | _sizes_and_exponents(graph, nodes)
    for node in nodes:
        value, output = node.attributes.get("value"), node.outputs[0]
        if node.operator == "Constant" and _is_double(value):
            tensors = tensors | {output: value}
        elif node.operator == "ConstantOfShape" and _is_double(value):
            tensors = tensors | {(fill := f"{output} value"): value.reshape(())}
            fixed |= {fill} if output in fixed else set()
            kept.append(Node("Expand", (fill, *node.inputs), node.outputs, {}))
        elif node.attributes.get("to") == TensorProto.DOUBLE and output not in plain:
            kept.append(node._replace(attributes=node.attributes | {"traced": True}))
        else:
            settings = {n: widened(v) for n, v in node.attributes.items() if hasattr(v, "dtype")}
            kept.append(node._replace(attributes=node.attributes | settings))
    sums, weights, constants = list[Node](), Tensors(), Tensors()
    for name, tensor in tensors.items():
        near = widened(tensor)
        is_weight = near.size > 1 or (_is_double(tensor) and name not in plain)
        if name not in fixed and _is_inexact(tensor):
            sums.append(Node("Add", parts := (f"{name} near", f"{name} rest"), (name,), {}))
            weights.update(zip(parts, (near, widened(np.asarray(tensor - near))), strict=True))
        elif name not in fixed and near.dtype == np.float32 and is_weight:
            weights[name] = near
        else:
            constants[name] = near
    return sums + kept, weights, constants


def _sizes_and_exponents(graph: Any, nodes: list[Node]) -> set[str]:
    """The scalars among these have to stay constants."""
    moving = {source.name for source in ends.inputs_of(graph)}
    for node in nodes:
        if moving.intersection(node.inputs) and node.operator not in ("Shape", "Size"):
            moving.update(filter(None, node.outputs))
    whole = {node.inputs[0] for node in nodes if node.attributes.get("to") == TensorProto.INT64}
    exponents = {node.inputs[1] for node in nodes if node.operator == "Pow"}
    return ends.ancestors(whole - moving, graph.node, by_value=True) | exponents


def _is_double(value: Any) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype == np.float64


def _is_inexact(value: np.ndarray) -> bool:
    return _is_double(value) and bool(np.any((widened(value) != value) & np.isfinite(value)))
