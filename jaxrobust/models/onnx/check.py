"""Checks on loading an ONNX file: that it is of a sane size, and that it was read rightly."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from jax import Array

from jaxrobust.errors import InputError, first_line, refusing
from jaxrobust.models.onnx.ends import Type, inputs_of, shape_of
from jaxrobust.models.onnx.graph import Graph

# Stands in for a height or width that the graph leaves open, until there is data.
_PROBE_SIZE = 64
# A tensor of no more values than this may hold a shape.
_SMALL = 64
_MOST_FEATURES, _MOST_INPUTS, _MOST_VALUES = 2**24, 2**26, 2**29
# What these return may hide any error in what they are given.
_SOFTMAXES = {"Softmax", "LogSoftmax", "Hardmax", "ArgMax"}
_SATURATING = _SOFTMAXES | {"Sigmoid", "HardSigmoid", "Tanh", "Clip"}
_WEIGHT_LAYERS = {"Gemm", "MatMul", "Conv"}
# As a share of the largest value. Runtimes differ in where they round to half precision.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2

_dtype = onnx.helper.tensor_dtype_to_np_dtype


def probe_shape(shape: tuple[int | None, ...]) -> list[int]:
    return [shape[0] or 2, *(size or _PROBE_SIZE for size in shape[1:])]


def checked_types(name: str, proto: Any, sizes: list[int]) -> dict[str, Any]:
    """The shape and type of each value. A file of a few bytes can declare tensors of any size."""
    if math.prod(sizes[1:]) > _MOST_FEATURES or math.prod(sizes) > _MOST_INPUTS:
        raise InputError(
            f"{name} takes inputs of shape {tuple(sizes)}, over the limits of {_MOST_FEATURES:,} "
            f"values an example and {_MOST_INPUTS:,} a batch"
        )
    graph = onnx.shape_inference.infer_shapes(_without_weights(proto, sizes), data_prop=True).graph
    types = {t.name: Type(tuple(t.dims), _dtype(t.data_type)) for t in graph.initializer}
    given = {value.name for value in graph.input}
    for value in (*graph.input, *graph.value_info, *graph.output):
        kind, shape = value.type.tensor_type, shape_of(value)
        if value.name not in given and math.prod(size or 1 for size in shape) > _MOST_VALUES:
            raise InputError(
                f"{name} computes a tensor of shape {shape}, over the limit of "
                f"{_MOST_VALUES:,} values"
            )
        if kind.elem_type:
            shape = shape if kind.HasField("shape") else (None, None)
            with_batch = (shape[0] or sizes[0], *shape[1:]) if shape else ()
            types[value.name] = Type(with_batch, _dtype(kind.elem_type))
    return types


def _without_weights(proto: Any, sizes: list[int]) -> Any:
    """The graph with an input of these sizes, and with its large tensors as further inputs."""
    graph, describe = proto.graph, onnx.helper.make_tensor_value_info
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= _SMALL]
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > _SMALL]
    (source,) = inputs_of(graph)
    inputs = [describe(source.name, source.type.tensor_type.elem_type, sizes)]
    inputs += [describe(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
    outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.output]
    outline = onnx.helper.make_graph(graph.node, "outline", inputs, outputs, small)
    return onnx.helper.make_model(outline, opset_imports=proto.opset_import)


@dataclass(frozen=True)
class Comparison:
    """Of the graph as read into JAX with what it ought to compute."""

    name: str
    graph: Graph
    weights: dict[str, Array]
    is_half: bool

    def with_onnxruntime(self, proto: Any, folder: Path, x: np.ndarray) -> Array:
        """Returns the output at `x`."""
        names = _telling_values(self.graph)
        feed = {self.graph.input: x.astype(self.graph.dtype)}
        # Its errors share no narrower base.
        with refusing(f"onnxruntime cannot run {self.name} on shape {x.shape}:", Exception):
            expected = _by_onnxruntime(proto, folder, names, feed)
        try:
            found = jax.block_until_ready(_values(self.graph, names, self.weights, x))
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(
                f"{self.name} uses an operator in a way that is not supported: {first_line(error)}"
            ) from error
        for name, ours, theirs in zip(names, found, expected, strict=True):
            if ours.shape != theirs.shape or not self._agrees(ours, theirs):
                raise InputError(
                    f"{self.name} differs from onnxruntime at '{name}' when read into JAX, so it "
                    "is refused; check that its weights are finite and it was exported in "
                    "evaluation mode"
                )
        return found[-1]

    def with_source(self, found: Array, expected: np.ndarray) -> None:
        if found.size != expected.size or not self._agrees(found.ravel(), expected.ravel()):
            raise InputError(
                f"{self.name} differs from its export, so it is refused; check that its output "
                "for an example depends on nothing but that example"
            )

    def _agrees(self, ours: Array, theirs: np.ndarray) -> bool:
        theirs, share = theirs.astype(np.float64), _HALF_TOLERANCE if self.is_half else _TOLERANCE
        largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
        return np.allclose(ours, theirs, 0, share * largest + 1e-6)


@partial(jax.jit, static_argnums=(0, 1))
def _values(graph: Graph, names: tuple[str, ...], weights: Any, x: Array) -> list[Array]:
    with jax.default_matmul_precision("highest"):
        values = graph.run(weights, x)
    graph.check_output(values[graph.output].shape, len(x))
    return [values[name] for name in names]


def _telling_values(graph: Graph) -> tuple[str, ...]:
    """The output, the logits beneath whatever head it has, and resized images."""
    layers = [index for index, node in enumerate(graph.nodes) if node.operator in _WEIGHT_LAYERS]
    tail = graph.nodes[max(layers, default=0) :]
    names = [tail[0].outputs[0]] if layers else []
    names += [node.inputs[0] for node in tail if node.operator in _SATURATING]
    # A mean over pixels would hide that other pixels were picked.
    names += [node.outputs[0] for node in graph.nodes if node.operator in ("Resize", "Upsample")]
    computed = {name for node in graph.nodes for name in node.outputs}
    inner = computed - {graph.output}
    return *(name for name in dict.fromkeys(names) if name in inner), graph.output


def _by_onnxruntime(
    proto: Any, folder: Path, names: tuple[str, ...], feed: dict[str, np.ndarray]
) -> list[np.ndarray]:
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    content = proto.SerializeToString()
    del proto.graph.output[1:]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    beside = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(beside, str(folder))
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return session.run(list(names), feed)
