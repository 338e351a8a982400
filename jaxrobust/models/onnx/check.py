"""Checks on loading an ONNX file: that it is of a sane size, and that it was read rightly."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from jax import Array

from jaxrobust.errors import InputError, first_line, refusing
from jaxrobust.models.onnx.graph import Graph

# Stands in for a height or width that the graph leaves open.
_PROBE_SIZE = 64
# A tensor of no more values than this may hold a shape.
_SMALL = 64
_MOST_FEATURES, _MOST_INPUTS, _MOST_VALUES = 2**24, 2**26, 2**29
# What these return may hide any error in what they are given.
_SOFTMAXES = {"Softmax", "LogSoftmax", "Hardmax", "ArgMax"}
_SATURATING = _SOFTMAXES | {"Sigmoid", "HardSigmoid", "Tanh", "Clip"}
_WEIGHT_LAYERS = {"Gemm", "MatMul", "Conv"}


def probe_shape(shape: tuple[int | None, ...]) -> list[int]:
    return [shape[0] or 2, *(size or _PROBE_SIZE for size in shape[1:])]


def check_sizes(path: Path, proto: Any, shape: tuple[int | None, ...]) -> None:
    """A file of a few bytes can declare tensors of any size."""
    sizes = probe_shape(shape)
    if math.prod(sizes[1:]) > _MOST_FEATURES or math.prod(sizes) > _MOST_INPUTS:
        raise InputError(
            f"{path} takes inputs of shape {shape}, over the limits of {_MOST_FEATURES:,} values "
            f"an example and {_MOST_INPUTS:,} a batch"
        )
    outline = _without_weights(proto, sizes)
    inferred = onnx.shape_inference.infer_shapes(outline, data_prop=True).graph
    for value in (*inferred.value_info, *inferred.output):
        dims = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
        if math.prod(dims) > _MOST_VALUES:
            raise InputError(
                f"{path} computes a tensor of shape {tuple(dims)}, over the limit of "
                f"{_MOST_VALUES:,} values"
            )


def _without_weights(proto: Any, sizes: list[int]) -> Any:
    """The graph with an input of these sizes, and with its large tensors as further inputs."""
    graph, describe = proto.graph, onnx.helper.make_tensor_value_info
    stored = {tensor.name for tensor in graph.initializer}
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= _SMALL]
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > _SMALL]
    (name,) = (value.name for value in graph.input if value.name not in stored)
    inputs = [describe(name, onnx.TensorProto.FLOAT, sizes)]
    inputs += [describe(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
    outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.output]
    outline = onnx.helper.make_graph(graph.node, "outline", inputs, outputs, small)
    return onnx.helper.make_model(outline, opset_imports=proto.opset_import)


def compare_with_onnxruntime(path: Path, graph: Graph, weights: dict[str, Array]) -> None:
    x = np.random.default_rng(0).random(probe_shape(graph.shape), np.float32)
    names = _telling_values(graph)

    @jax.jit
    def run(weights: dict[str, Array], x: Array) -> list[Array]:
        with jax.default_matmul_precision("highest"):
            values = graph.run(weights, x)
        graph.check_output(values[graph.output].shape, len(x))
        return [values[name] for name in names]

    expected = _by_onnxruntime(path, names, {graph.input: x})
    try:
        found = jax.block_until_ready(run(weights, x))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(
            f"{path} uses an operator in a way that is not supported: {first_line(error)}"
        ) from error
    for name, ours, theirs in zip(names, found, map(np.float64, expected), strict=True):
        tolerance = 1e-3 * np.abs(theirs).max(where=np.isfinite(theirs), initial=0) + 1e-6
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, tolerance):
            raise InputError(
                f"{path} differs from onnxruntime at '{name}' when read into JAX, so it is "
                "refused; check that its weights are finite and it was exported in evaluation mode"
            )


def _telling_values(graph: Graph) -> list[str]:
    """The output, and the logits beneath whatever head it has."""
    layers = [index for index, node in enumerate(graph.nodes) if node.operator in _WEIGHT_LAYERS]
    tail = graph.nodes[max(layers, default=0) :]
    names = [tail[0].outputs[0]] if layers else []
    names += [node.inputs[0] for node in tail if node.operator in _SATURATING]
    computed = {name for node in graph.nodes for name in node.outputs}
    inner = computed - {graph.output}
    return [*(name for name in dict.fromkeys(names) if name in inner), graph.output]


def _by_onnxruntime(path: Path, names: list[str], feed: dict[str, np.ndarray]) -> list[np.ndarray]:
    # Weights that are kept beside the file stay there, since a message holds at most 2 GB.
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    folder = str(path.absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    content, cpu = proto.SerializeToString(), ["CPUExecutionProvider"]
    # Its errors share no narrower base.
    with refusing(f"onnxruntime cannot run {path}:", Exception):
        return onnxruntime.InferenceSession(content, options, providers=cpu).run(names, feed)
