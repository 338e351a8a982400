"""Each operator against ONNX's own cases, and the networks that ship with onnx."""

import functools
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases
from toys import uniform

import jaxrobust as jrb
from jaxrobust.models.onnx.ends import attributes_of
from jaxrobust.models.onnx.operators import OPERATORS, widened
from jaxrobust.models.onnx.reader import name_of, read_node
from jaxrobust.models.onnx.tensors import SETTINGS_FROM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

TYPES = {np.dtype(name) for name in ("f2", "f4", "f8", "i4", "i8", "?")}
# Models run in evaluation mode, whatever their file says.
IN_TRAINING = "training_dropout", "training_mode"
# ONNX has no cases for these. test_scikit_learn.py compares them with scikit-learn itself.
WITHOUT_CASES = {f"ai.onnx.ml.{n}" for n in ("Imputer", "LinearClassifier", "Normalizer", "Scaler")}
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def leaves(values):
    return [np.asarray(array(leaf)) for leaf in jax.tree.leaves(values, lambda v: v is None)]


def is_accepted(case):
    nodes, plain = (
        case.model.graph.node,
        all(v.type.HasField("tensor_type") for v in case.model.graph.input),
    )
    return (
        {name_of(node) for node in nodes} <= OPERATORS.keys()
        and plain
        and all(leaf.dtype in TYPES for leaf in leaves(case.data_sets))
        and not any(word in case.name for word in (*IN_TRAINING, "expanded"))
    )


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return list(filter(is_accepted, collect_testcases()))


def run(model, inputs):
    """As in a real graph: real numbers are traced, and what sets a shape is known."""
    graph = model.graph
    settings = {n for node in graph.node for n in node.input[SETTINGS_FROM.get(node.op_type, 99) :]}
    given = {v.name: widened(a) for v, a in zip(graph.input, leaves(inputs), strict=True)}
    traced = {n: a for n, a in given.items() if a.dtype == np.float32 and n not in settings}
    known = {}

    @jax.jit
    def outputs(traced):
        values = {"": None, **given, **traced}
        for node in graph.node:
            attributes = {name: array(value) for name, value in attributes_of(node).items()}
            read_node(node, attributes, model.opset_import[0].version).run(values)
        found = {value.name: values[value.name] for value in graph.output}
        known.update({n: v for n, v in found.items() if isinstance(v, np.ndarray | np.generic)})
        return {name: value for name, value in found.items() if name not in known}

    found = outputs(jax.tree.map(jnp.asarray, traced)) | known
    return [found[value.name] for value in graph.output]


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - WITHOUT_CASES - {"SequenceAt"}))
def test_operator_passes_onnxs_own_cases(operator):
    own = [case for case in cases() if operator in map(name_of, case.model.graph.node)]
    assert own
    for case in own:
        for inputs, outputs in case.data_sets:
            is_half = any(leaf.dtype == np.float16 for leaf in leaves((inputs, outputs)))
            tolerances = (5e-3, 2e-3) if is_half else (case.rtol, 1e-6)
            found = leaves(run(case.model, inputs))
            for ours, theirs in zip(found, leaves(outputs), strict=True):
                assert ours.shape == theirs.shape, case.name
                assert ours.dtype.kind == theirs.dtype.kind, case.name
                np.testing.assert_allclose(ours, theirs, *tolerances, err_msg=case.name)


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_model_matches_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session, x = onnxruntime.InferenceSession(path, options), uniform(1, 224, 224, 3)
    (expected,) = session.run(None, {session.get_inputs()[0].name: np.moveaxis(x, -1, 1)})
    model = jrb.load_model(path)
    found = jax.jit(model.apply)(model.params, x)
    np.testing.assert_allclose(found, expected.reshape(1, -1), rtol=2e-3)
