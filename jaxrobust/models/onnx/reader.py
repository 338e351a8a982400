"""From an ONNX graph to a `Model` that takes batches of any size."""

import copy
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from jaxrobust.compiler import Routed
from jaxrobust.core.rows import fingerprint, padded
from jaxrobust.errors import InputError, refusing
from jaxrobust.models.deferred import deferred
from jaxrobust.models.model import Card, Model
from jaxrobust.models.onnx import check, ends
from jaxrobust.models.onnx.graph import Graph, Node
from jaxrobust.models.onnx.layout import Layout, is_channels_first
from jaxrobust.models.onnx.operators import OPERATORS, is_half
from jaxrobust.models.onnx.tensors import in_float32
from jaxrobust.models.outputs import Output

_INPUT_TYPES = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE
_WEIGHTS_IN_ATTRIBUTES = {
    "Scaler": ("offset", "scale"),
    "LinearClassifier": ("coefficients", "intercepts"),
}


def load_onnx(path: Path, channels_first: bool | None, output: Output) -> Model:
    try:
        # Weights that are kept beside the file stay there, since a message holds at most 2 GB.
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path} is truncated, or is not an ONNX file") from error
    if not proto.graph.node:
        raise InputError(f"{path} holds no ONNX graph")
    reading = Reading(str(path), proto, channels_first, output, path.absolute().parent)
    if None in reading.graph.layout.shape[1:]:
        return deferred(reading.model_for, reading.card)
    return reading.model_for(None)


class Reading:
    """A graph as read, which becomes a model once it has been checked at some size of input."""

    def __init__(
        self,
        name: str,
        proto: Any,
        channels_first: bool | None,
        output: Output = None,
        folder: Path = Path(),
    ) -> None:
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        self._name, self._proto, self._folder = name, proto, folder
        features = ends.join_columns(name, proto)
        (source,) = ends.inputs_of(proto.graph)
        kind, shape = source.type.tensor_type.elem_type, ends.shape_of(source)
        if kind not in _INPUT_TYPES or len(shape) < 2:
            kind = onnx.TensorProto.DataType.Name(kind).lower()
            raise InputError(f"{name} takes {kind} of shape {shape}; a batch of floats is needed")
        sizes = check.probe_shape(shape)
        inferred = check.checked_types(name, proto, sizes)
        classes = ends.keep_scores(proto.graph, inferred, sizes[0], output)
        _check_operators(name, proto.graph)
        self.card = Card(name=Path(name).name, class_names=classes, feature_names=features)
        with refusing(
            f"cannot read the weights that {name} keeps beside it:",
            onnx.checker.ValidationError,
            ValueError,
        ):
            tensors = {tensor.name: self._array(tensor) for tensor in proto.graph.initializer}
            nodes = [self._node(node, tensors, inferred) for node in proto.graph.node]
        self._is_half = any(is_half(value.dtype) for value in inferred.values())
        nodes, weights, constants = in_float32(proto.graph, nodes, tensors)
        kernels = sorted(weights.keys() & (n.inputs[1] for n in nodes if n.operator == "Conv"))
        weights |= {name: np.moveaxis(weights[name], (0, 1), (-1, -2)) for name in kernels}
        self._weights, is_stated = jax.device_put(weights), channels_first is not None
        if channels_first is None:
            channels_first = is_channels_first(name, nodes, source.name, shape)
        self.graph = Graph(
            nodes=tuple(nodes),
            constants=constants,
            kernels=tuple(kernels),
            input=source.name,
            output=proto.graph.output[0].name,
            dtype=onnx.helper.tensor_dtype_to_np_dtype(kind),
            layout=Layout(shape, channels_first, is_stated),
            digest=_digest(nodes, constants),
        )

    def model_for(
        self,
        sample: np.ndarray | None,
        expected: np.ndarray | None = None,
        *,
        with_onnxruntime: bool = True,
    ) -> Model:
        """Checked on `sample`, or else on noise. `expected` is what the graph's source gives."""
        graph, name, batch, found = self.graph, self._name, self.graph.layout.shape[0], None
        if sample is None:
            x = np.random.default_rng(0).random(check.probe_shape(graph.layout.shape), np.float32)
        else:
            x = padded(np.asarray(graph.layout.arranged(sample)), batch or len(sample))
            check.checked_types(name, self._proto, list(x.shape))
        comparison = check.Comparison(name, graph, self._weights, self._is_half)
        if with_onnxruntime:
            found = comparison.with_onnxruntime(self._proto, self._folder, x)
        if expected is not None:
            if found is None or batch is not None:
                with jax.default_matmul_precision("highest"):
                    found = jax.jit(graph)(self._weights, sample)
            comparison.with_source(found, expected)
        return Model(Routed(graph), self._weights, self.card)

    def _array(self, tensor: Any) -> np.ndarray:
        is_beside = onnx.external_data_helper.uses_external_data(tensor)
        tensor = copy.copy(tensor) if is_beside else tensor  # Reading would fill in the message.
        return onnx.numpy_helper.to_array(tensor, str(self._folder))

    def _node(self, node: Any, tensors: dict[str, np.ndarray], inferred: dict[str, Any]) -> Node:
        settings = ends.attributes_of(node)
        arrays = {n: self._array(v) for n, v in settings.items() if isinstance(v, onnx.TensorProto)}
        opsets = (o.version for o in self._proto.opset_import if o.domain in ("", "ai.onnx"))
        found = read_node(node, settings | arrays, max(opsets, default=0))
        if found.operator == "CastLike" and found.inputs[1] in inferred:
            # Half precision is held in float32, so only the graph's own types show it.
            kind = onnx.helper.np_dtype_to_tensor_dtype(inferred[found.inputs[1]].dtype)
            return Node("Cast", found.inputs[:1], found.outputs, {"to": kind})
        for setting in _WEIGHTS_IN_ATTRIBUTES.get(node.op_type, ()):
            values, name = found.attributes.pop(setting, None), f"{node.output[0]} {setting}"
            if values is not None:
                tensors[name] = np.array(values, np.float32)
            found = found._replace(inputs=(*found.inputs, name if values is not None else ""))
        return found


def name_of(node: Any) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def read_node(node: Any, attributes: dict[str, Any], opset: int) -> Node:
    """With what its opset and its outputs imply put among its attributes."""
    operator = name_of(node)
    if operator == "Split":
        attributes["num_outputs"] = len(node.output)
    if operator == "MaxPool":
        attributes["with_indices"] = any(node.output[1:])
    if operator in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        attributes = {"axis": attributes.get("axis", 1), "flat": True}
    if operator == "Resize" and opset < 11:
        operator = "Upsample"
    return Node(operator, tuple(node.input), tuple(node.output), attributes)


def _check_operators(name: str, graph: Any) -> None:
    if missing := sorted({name_of(node) for node in graph.node} - OPERATORS.keys()):
        raise InputError(
            f"{name} uses operators that are not supported: {', '.join(missing)}. model_mimic can "
            "attack it through its answers alone"
        )


def _digest(nodes: list[Node], constants: dict[str, np.ndarray]) -> str:
    """An array prints only in part, so its bytes count too."""
    held = [v for node in nodes for v in node.attributes.values() if isinstance(v, np.ndarray)]
    written = np.frombuffer(repr((nodes, constants)).encode(), np.uint8)
    return fingerprint([written, *(a for a in (*constants.values(), *held) if a.dtype != object)])
