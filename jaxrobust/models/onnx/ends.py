"""Cut a graph down to one input and the one output that decides its prediction."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from jaxrobust.errors import InputError
from jaxrobust.models.outputs import Output, choose_output

_RELABELS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze"}
_LOOKUPS = {"ArrayFeatureExtractor", "Gather"}
_NUMBERS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64}


class Type(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: np.dtype


class Scores(NamedTuple):
    """The value whose largest entry is the class."""

    name: str
    class_names: tuple[str, ...] | None = None


def inputs_of(graph: Any) -> list[Any]:
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def shape_of(value: Any) -> tuple[int | None, ...]:
    dims = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in dims)


def attributes_of(node: Any) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def join_columns(name: str, proto: Any) -> tuple[str, ...] | None:
    """A pipeline fitted on a data frame has an input for each column. Returns their names."""
    graph, columns = proto.graph, inputs_of(proto.graph)
    if len(columns) == 1:
        return None
    for column in columns:
        if column.type.tensor_type.elem_type == TensorProto.STRING:
            raise InputError(f"{name} takes text in its input '{column.name}'; only numbers work")
    is_numeric = all(column.type.tensor_type.elem_type in _NUMBERS for column in columns)
    if not columns or not is_numeric or any(shape_of(c)[1:] != (1,) for c in columns):
        raise InputError(
            f"{name} has {len(columns)} inputs; a classifier has one, or one for each column"
        )
    table, later, names = "jaxrobust table", list(graph.node), [c.name for c in columns]
    del graph.node[:]
    for index, column in enumerate(columns):
        place, values = f"{table} place {index}", f"{table} column {index}"
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([index]), place))
        graph.node.append(helper.make_node("Gather", [table, place], [values], axis=1))
        kind = column.type.tensor_type.elem_type
        graph.node.append(helper.make_node("Cast", [values], [column.name], to=kind))
    graph.node.extend(later)
    whole = helper.make_tensor_value_info(table, TensorProto.FLOAT, [None, len(columns)])
    _keep(graph.input, lambda value: value.name not in names)
    graph.input.append(whole)
    if not any(opset.domain in ("", "ai.onnx") for opset in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("", 13))
    return tuple(names)


def keep_scores(
    graph: Any, inferred: Mapping[str, Any], rows: int, wanted: Output
) -> tuple[str, ...] | None:
    """Remove the other outputs, and all that only they need. Returns the names of the classes."""
    names = [value.name for value in graph.output]
    makers = {name: node for node in graph.node for name in node.output}
    labels = {name: found for name in names if (found := _beneath_label(name, makers, graph))}
    # Probabilities beside a label say nothing more than the scores that both come from.
    sources = {scores.name for scores in labels.values()}
    retold = {name for name in names if sources & ancestors([name], graph.node)} - labels.keys()
    offered = [name for name in names if wanted is not None or name not in retold]
    unknown = Type((rows, None), np.dtype(np.float32))
    parts = {n: inferred.get(labels[n].name if n in labels else n, unknown) for n in offered}
    chosen = choose_output(parts, rows, wanted)
    scores = labels.get(chosen, Scores(chosen))
    if len(names) == 1 and scores.class_names is None:
        return None  # A lone argmax is a head like any other.
    if chosen in labels and makers[scores.name].op_type == "LinearClassifier":
        _unsquash(makers[scores.name])
    needed = ancestors([scores.name], graph.node)
    unused = {tensor.name for tensor in graph.initializer} - needed
    _keep(graph.node, lambda node: needed.intersection(node.output))
    for values in graph.initializer, graph.input:
        _keep(values, lambda value: value.name not in unused)
    del graph.output[:]
    graph.output.append(onnx.ValueInfoProto(name=scores.name))
    return scores.class_names


def ancestors(names: Iterable[str], nodes: Any, *, by_value: bool = False) -> set[str]:
    """Those values and all that they come from. `by_value` leaves out what gives only its shape."""
    found = set(names)
    for node in reversed(nodes):
        if found.intersection(node.output) and not (by_value and node.op_type in ("Shape", "Size")):
            found.update(filter(None, node.input))
    return found


def _beneath_label(name: str, makers: Mapping[str, Any], graph: Any) -> Scores | None:
    """If `name` is the class with the largest score, or that class's entry in a list."""
    stored, classes = {tensor.name: tensor for tensor in graph.initializer}, None
    while (node := makers.get(name)) is not None:
        settings = attributes_of(node)
        if node.op_type == "LinearClassifier" and name == node.output[0]:
            listed = settings.get("classlabels_strings") or settings.get("classlabels_ints")
            return Scores(node.output[1], listed and _texts(listed))
        if node.op_type == "ArgMax":
            is_usual = settings.get("axis", 0) in (1, -1) and not settings.get("select_last_index")
            return Scores(_before_sharing_out(node.input[0], makers), classes) if is_usual else None
        if node.op_type in _LOOKUPS and node.input[0] in stored and classes is None:
            listed = onnx.numpy_helper.to_array(stored[node.input[0]])
            name, classes = node.input[1], _texts(listed.ravel().tolist())
            if listed.ndim != 1 or len(set(classes)) < len(classes):
                return None
        elif node.op_type in _RELABELS and settings.get("to") != TensorProto.BOOL:
            name = node.input[0]
        else:
            return None
    return None


def _before_sharing_out(name: str, makers: Mapping[str, Any]) -> str:
    """skl2onnx makes one-against-all probabilities p sum to 1, which keeps their order.

    It writes (p + none) / (sum + none * classes), where `none` is 1 if the sum is 0.
    """

    def operands(value: str, operator: str) -> list[str]:
        node = makers.get(value)
        return [*(node.input if node and node.op_type == operator else ()), "", ""]

    above, below, *_ = operands(name, "Div")
    (shares, none, *_), (total, guard, *_) = operands(above, "Add"), operands(below, "Add")
    tested = operands(operands(operands(none, "Cast")[0], "Not")[0], "Cast")[0]
    is_guarded = none in operands(guard, "Mul") and tested == total
    is_squashed = any(operands(shares, "Reciprocal"))
    return (
        shares if is_guarded and is_squashed and operands(total, "ReduceSum")[0] == shares else name
    )


def _texts(labels: list[Any]) -> tuple[str, ...]:
    return tuple(v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in labels)


def _unsquash(classifier: Any) -> None:
    """Its label is the largest raw score. A lone score s means (-s, s)."""
    settings: dict[str, Any] = attributes_of(classifier) | {"post_transform": b"NONE"}
    if len(settings.get("intercepts", ())) == 1:
        for name in "coefficients", "intercepts":
            settings[name] = [-value for value in settings[name]] + settings[name]
    del classifier.attribute[:]
    classifier.attribute.extend(helper.make_attribute(*item) for item in settings.items())


def _keep(entries: Any, is_wanted: Any) -> None:
    for index in reversed(range(len(entries))):
        if not is_wanted(entries[index]):
            del entries[index]
