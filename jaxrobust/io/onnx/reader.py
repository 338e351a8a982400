"""From an ONNX file to a `Model` that takes channels-last batches of any size."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from google.protobuf.message import DecodeError
from jax import Array

from jaxrobust.attacks.base import exact_logits
from jaxrobust.errors import InputError
from jaxrobust.io.onnx.operators import OPERATORS
from jaxrobust.model import Model
from jaxrobust.routing import Routed

_SPATIAL = {"Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_KEEP_LAYOUT = {"Add", "Sub", "Mul", "Div", "Cast", "Clip", "Identity", "Pad", "BatchNormalization"}
# Stands in for a height or width that the graph leaves open, in the check on loading.
_PROBE_SIZE = 64


@dataclass(frozen=True)
class _Node:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Graph:
    nodes: tuple[_Node, ...]
    constants: dict[str, np.ndarray]
    """Integers and scalars, which shapes may depend on. The other tensors are the weights."""
    kernels: tuple[str, ...]
    """Weights that are kept as (*window, in, out), which spares a CPU a copy at every step."""
    input: str
    output: str
    shape: tuple[int | None, ...]
    channels_first: bool

    def __call__(self, weights: dict[str, Array], x: Array) -> Array:
        x, batch = self._arranged(jnp.asarray(x, jnp.float32)), self.shape[0]
        if batch is None:
            logits = self.run(weights, x)
        else:
            # The graph's reshapes have its batch size built in, so run it on groups of that size.
            groups = jnp.concatenate([x, *[x[-1:]] * (-len(x) % batch)]).reshape(
                -1, batch, *x.shape[1:]
            )
            logits = jax.vmap(self.run, (None, 0))(weights, groups).reshape(len(groups) * batch, -1)
        return logits[: len(x)].reshape(len(x), -1)

    def run(self, weights: dict[str, Array], x: Array) -> Array:
        values: dict[str, Any] = {"": None, **self.constants, self.input: x}
        values |= {name: jnp.asarray(weight) for name, weight in weights.items()}
        values |= {name: jnp.moveaxis(values[name], (-1, -2), (0, 1)) for name in self.kernels}
        for node in self.nodes:
            result = OPERATORS[node.operator](
                *(values[name] for name in node.inputs), **node.attributes
            )
            values.update(
                zip(node.outputs, result if isinstance(result, list) else [result], strict=False)
            )
        return values[self.output]

    def _arranged(self, x: Array) -> Array:
        given, wanted = x.shape[1:], self.shape[1:]
        wanted = (*wanted[1:], wanted[0]) if self.channels_first else wanted
        if len(given) > 1 and len(wanted) == 1 and (len(given) == 2 or given[-1] == 1):
            x = x.reshape(len(x), -1)
        elif len(given) == len(wanted) - 1 and wanted[-1] == 1:
            x = x[..., None]
        elif len(given) == len(wanted) + 1 and given[-1] == 1:
            x = x[..., 0]
        fits = all(want in (None, size) for size, want in zip(x.shape[1:], wanted, strict=False))
        if x.ndim != len(self.shape) or not fits:
            raise InputError(
                f"the model takes examples of shape {wanted}, channels last, got {given}"
            )
        return jnp.moveaxis(x, -1, 1) if self.channels_first else x


def load_onnx(path: Path, channels_first: bool | None) -> Model:
    graph = _parse(path).graph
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
    weights = {name: t for name, t in tensors.items() if t.dtype == np.float32 and t.size > 1}
    constants = {name: t for name, t in tensors.items() if name not in weights}
    nodes = tuple(map(_read_node, graph.node))
    if channels_first is None:
        channels_first = _is_channels_first(nodes, inputs[0].name, shape)
    kernels = tuple(sorted(weights.keys() & (n.inputs[1] for n in nodes if n.operator == "Conv")))
    weights |= {name: np.moveaxis(weights[name], (0, 1), (-1, -2)) for name in kernels}
    whole = _Graph(
        nodes, constants, kernels, inputs[0].name, graph.output[0].name, shape, channels_first
    )
    model = Model(Routed(whole), jax.device_put(weights))
    _compare_with_onnxruntime(path, whole, model)
    output = _before_probabilities(nodes, whole.output)
    return (
        model
        if output == whole.output
        else Model(Routed(replace(whole, output=output)), model.params)
    )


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


def _read_node(node: Any) -> _Node:
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    for name, value in attributes.items():
        if isinstance(value, onnx.TensorProto):
            attributes[name] = onnx.numpy_helper.to_array(value)
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    return _Node(node.op_type, tuple(node.input), tuple(node.output), attributes)


def _is_channels_first(
    nodes: tuple[_Node, ...], source: str, shape: tuple[int | None, ...]
) -> bool:
    """By what the graph does with its input; failing that, by which end looks like channels."""
    same_layout = {source}
    for node in nodes:
        if same_layout.intersection(node.inputs):
            if node.operator in _SPATIAL:
                return True
            if node.attributes.get("perm") == [0, len(shape) - 1, *range(1, len(shape) - 1)]:
                return False
            if node.operator in _KEEP_LAYOUT:
                same_layout.update(node.outputs)
    first, last = (size or math.inf for size in (shape[1], shape[-1]))
    return len(shape) > 3 and not last <= 4 < first


def _before_probabilities(nodes: tuple[_Node, ...], output: str) -> str:
    """A final softmax or sigmoid changes no prediction, and would hide the gradients."""
    for node in reversed(nodes):
        if output in node.outputs:
            if node.operator not in ("Identity", "Softmax", "LogSoftmax", "Sigmoid"):
                break
            output = node.inputs[0]
    return output


def _compare_with_onnxruntime(path: Path, graph: _Graph, model: Model) -> None:
    shape = [graph.shape[0] or 2, *(size or _PROBE_SIZE for size in graph.shape[1:])]
    x = np.random.default_rng(0).random(shape, np.float32)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        (expected,) = session.run(None, {graph.input: x})
    except Exception as error:  # Its errors share no narrower base.
        raise InputError(f"onnxruntime cannot run {path}: {error}") from error
    try:
        found = jax.jit(exact_logits)(model, np.moveaxis(x, 1, -1) if graph.channels_first else x)
    except (TypeError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path} uses an operator in a way that is not supported: {cause}"
        ) from error
    expected = expected.reshape(len(x), -1)
    difference = np.abs(found[:, -expected.shape[1] :] - expected).max()
    if not difference <= 1e-3 * np.abs(expected).max() + 1e-6:
        raise InputError(
            f"{path} differs from onnxruntime by {difference:.3g} when read into JAX, so it is "
            "refused; check that its weights are finite and that it was exported in evaluation mode"
        )
