"""From an ONNX file to a `Model` that takes channels-last batches of any size."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from jaxrobust.compiler import Routed
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.models.onnx.check import check_sizes, compare_with_onnxruntime
from jaxrobust.models.onnx.graph import Graph, Node
from jaxrobust.models.onnx.operators import OPERATORS

_SPATIAL = {"Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_KEEP_LAYOUT = {"Add", "Sub", "Mul", "Div", "Cast", "Clip", "Identity", "Pad", "BatchNormalization"}
_MOST_CHANNELS = 4


def load_onnx(path: Path, channels_first: bool | None) -> Model:
    proto = _parse(path)
    graph = proto.graph
    if missing := sorted({_name_of(node) for node in graph.node} - OPERATORS.keys()):
        raise InputError(f"{path} uses operators that are not supported: {', '.join(missing)}")
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in tensors]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise InputError(
            f"{path} has {len(inputs)} inputs and {len(graph.output)} outputs; "
            "a classifier has one of each"
        )
    kind = inputs[0].type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
    if kind.elem_type != onnx.TensorProto.FLOAT or len(shape) < 2:
        name = onnx.TensorProto.DataType.Name(kind.elem_type).lower()
        raise InputError(f"{path} takes {name} of shape {shape}; a batch of float32 is needed")
    check_sizes(path, proto, shape)
    opset = max((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), default=0)
    nodes = tuple(_read_node(node, opset) for node in graph.node)
    # A one-hot head is recognised by its values, so those must be known before the model runs.
    settings = {name for node in nodes if node.operator == "OneHot" for name in node.inputs}
    weights = {n: t for n, t in tensors.items() if t.dtype == np.float32 and t.size > 1}
    weights = {name: tensor for name, tensor in weights.items() if name not in settings}
    constants = {name: tensor for name, tensor in tensors.items() if name not in weights}
    if channels_first is None:
        channels_first = _is_channels_first(path, nodes, inputs[0].name, shape)
    kernels = tuple(sorted(weights.keys() & (n.inputs[1] for n in nodes if n.operator == "Conv")))
    weights |= {name: np.moveaxis(weights[name], (0, 1), (-1, -2)) for name in kernels}
    ends = inputs[0].name, graph.output[0].name
    whole = Graph(nodes, constants, kernels, *ends, shape, channels_first)
    model = Model(Routed(whole), jax.device_put(weights))
    compare_with_onnxruntime(path, whole, model.params)
    return model


def _parse(path: Path) -> Any:
    try:
        proto = onnx.load(path, format="protobuf")
    except DecodeError as error:
        raise InputError(f"{path} is truncated, or is not an ONNX file") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InputError(f"cannot read the weights that {path} keeps beside it: {error}") from error
    if not proto.graph.node:
        raise InputError(f"{path} holds no ONNX graph")
    return onnx.inliner.inline_local_functions(proto) if proto.functions else proto


def _name_of(node: Any) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _read_node(node: Any, opset: int) -> Node:
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    for name, value in attributes.items():
        if isinstance(value, onnx.TensorProto):
            attributes[name] = onnx.numpy_helper.to_array(value)
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        attributes = {"axis": attributes.get("axis", 1), "flat": True}
    return Node(node.op_type, tuple(node.input), tuple(node.output), attributes)


def _is_channels_first(
    path: Path, nodes: tuple[Node, ...], source: str, shape: tuple[int | None, ...]
) -> bool:
    """By what the graph does with its input; failing that, by which end looks like channels."""
    same_layout, guess, is_shown = {source}, False, len(shape) <= 3
    for node in nodes:
        if same_layout.intersection(node.inputs):
            if node.operator in _SPATIAL:
                # Along one axis, the rows of a grey image may be serving as the channels.
                guess, is_shown = True, len(shape) > 3
                break
            if node.attributes.get("perm") == [0, len(shape) - 1, *range(1, len(shape) - 1)]:
                return False
            if node.operator in _KEEP_LAYOUT:
                same_layout.update(node.outputs)
    first, last = (size is not None and size <= _MOST_CHANNELS for size in (shape[1], shape[-1]))
    if not guess and len(shape) > 3:
        guess = first or not last
    # A wrong guess otherwise shows, as data of the wrong shape.
    sizes, turned = shape[1:], (*shape[2:], shape[1])
    fits_both = all(a == b or None in (a, b) for a, b in zip(sizes, turned, strict=True))
    if fits_both and not is_shown and first == last and set(sizes) != {1}:
        raise InputError(
            f"{path} takes shape {shape}, and it is ambiguous whether its channels come first: "
            "pass channels_first=True or False, or --model-channels first or last. With False or "
            "last, the data goes in as it is"
        )
    return guess
