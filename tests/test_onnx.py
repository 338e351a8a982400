import shutil
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import helper
from toys import uniform

import jaxrobust as jrb
from jaxrobust.io.onnx.operators import OPERATORS

pytestmark = pytest.mark.usefixtures("compile_quickly")

EXPORTS = Path(__file__).parent / "data" / "onnx"
ANSWERS = dict(np.load(EXPORTS / "answers.npz"))


def write_graph(path, nodes, shape, **weights):
    values = [helper.make_tensor_value_info(n, 1, s) for n, s in (("x", shape), ("y", None))]
    tensors = [onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "net", values[:1], values[1:], tensors)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path
    )
    return path


@pytest.mark.parametrize("path", sorted(EXPORTS.glob("*.onnx")), ids=lambda path: path.stem)
def test_matches_pytorch_in_logits_and_gradients(path):
    name, model = path.name.partition("-")[0], jrb.load_model(path)
    gradient, logits = jax.jit(jax.grad(lambda x: (model(x)[:, 0].sum(), model(x)), has_aux=True))(
        ANSWERS["x"]
    )
    for found, expected in (
        (logits, ANSWERS[f"{name}_logits"]),
        (gradient, ANSWERS[f"{name}_gradient"]),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["mlp-script-2", "cnn-script-any", "resnet-dynamo-1"])
def test_attacks_and_bounds_accept_the_model(name):
    model, x = jrb.load_model(EXPORTS / f"{name}.onnx"), ANSWERS["x"]
    y, threat = jrb.predict(model, x).argmax(axis=1), jrb.Linf([0, 1e-3, 0.3])
    attacked = jrb.run_attack(model, x, y, threat, jrb.attacks.PGD(10)).x_adv
    reached = -np.asarray(jrb.losses.margin(jrb.predict(model, attacked), y))
    proved = jrb.certify.bounds(model, x, y, threat, "ibp").margin
    assert (proved <= reached).all()
    assert proved[0] == pytest.approx(reached[0], abs=5e-3)


@pytest.mark.parametrize(
    ("operator", "attributes", "operands"),
    [
        (
            "MaxPool",
            {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1] * 4, "ceil_mode": 1},
            [],
        ),
        ("MaxPool", {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"}, []),
        (
            "AveragePool",
            {
                "kernel_shape": [3, 3],
                "strides": [2, 2],
                "pads": [1] * 4,
                "ceil_mode": 1,
                "count_include_pad": 1,
            },
            [],
        ),
        ("AveragePool", {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"}, []),
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, [uniform(2, 3, 2, 3)]),
        ("InstanceNormalization", {}, [uniform(3), uniform(3)]),
        ("Pad", {"mode": "reflect"}, [[0, 0, 1, 2, 0, 0, 2, 1]]),
        ("Pad", {}, [[0, 0, 1, -2, 0, 0, 2, 1], np.float32(0.5)]),
        ("Slice", {}, [[-2, 1], [-(2**62), 99], [2, 3], [-2, 2]]),
        ("Gather", {"axis": 2}, [[-1, 0]]),
        ("PRelu", {}, [uniform(3, 1, 1)]),
        ("Pow", {}, [np.float32(2)]),
        ("Tile", {}, [[1, 2, 1, 1]]),
        ("ReduceMax", {"keepdims": 0}, [[2]]),
        *[
            (name, {}, [])
            for name in ("GlobalMaxPool", "HardSwish", "HardSigmoid", "Elu", "Softplus")
        ],
    ],
)
def test_operators_pass_the_comparison_with_onnxruntime(tmp_path, operator, attributes, operands):
    weights = {f"w{index}": operand for index, operand in enumerate(operands)}
    nodes = [
        helper.make_node("Sub", ["x", "half"], ["centred"]),
        helper.make_node(operator, ["centred", *weights], ["z"], **attributes),
        helper.make_node("Flatten", ["z"], ["y"]),
    ]
    model = jrb.load_model(
        write_graph(tmp_path / "m.onnx", nodes, ["n", 3, 6, 7], half=np.float32(0.5), **weights)
    )
    assert np.isfinite(model(uniform(2, 6, 7, 3))).all()


def test_a_graph_that_disagrees_with_onnxruntime_is_refused(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", jax.nn.silu)
    with pytest.raises(jrb.InputError, match="differs from onnxruntime"):
        jrb.load_model(EXPORTS / "mlp-script-any.onnx")


def test_a_keras_style_graph_keeps_its_layout_and_loses_its_softmax(tmp_path):
    nodes = [
        helper.make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        helper.make_node("GlobalAveragePool", ["first"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["y"]),
    ]
    model, x = (
        jrb.load_model(write_graph(tmp_path / "m.ONNX", nodes, ["n", 3, "w", 5])),
        uniform(2, 3, 4, 5),
    )
    np.testing.assert_allclose(jrb.predict(model, x), x.mean(axis=(1, 2)), rtol=1e-6)
    with pytest.raises(jrb.InputError, match=r"shape \(3, None, 5\), channels last"):
        model(uniform(2, 5, 3, 4))


def test_bad_files_are_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes((EXPORTS / "mlp-script-any.onnx").read_bytes()[:999])
    (tmp_path / "empty.onnx").touch()
    shutil.copy(EXPORTS / "mlp-dynamo-any.onnx", tmp_path / "alone.onnx")
    write_graph(tmp_path / "odd.onnx", [helper.make_node("Det", ["x"], ["y"])], [1, 2, 2])
    for name, cause in [
        ("cut.onnx", "truncated"),
        ("empty.onnx", "no ONNX graph"),
        ("alone.onnx", "mlp-dynamo-any.onnx.data"),
        ("odd.onnx", "not supported: Det"),
        ("missing.onnx", "does not exist"),
        ("weights.pt", "pickle"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            jrb.load_model(tmp_path / name)
