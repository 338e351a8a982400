import shutil

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from toys import STORED, uniform

import jaxrobust as jrb
from jaxrobust.cli import main
from jaxrobust.models.onnx.operators import OPERATORS

pytestmark = pytest.mark.usefixtures("compile_quickly")

EXPORTS = STORED / "onnx"
ANSWERS = dict(np.load(EXPORTS / "answers.npz"))


def write_graph(path, nodes, shape, opset=20, kind=1, outputs=("y",), **weights):
    values = [helper.make_tensor_value_info("x", kind, shape)]
    values += [onnx.ValueInfoProto(name=name) for name in outputs]
    tensors = [onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "net", values[:1], values[1:], tensors)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10),
        path,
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
@pytest.mark.slow
def test_attacks_and_bounds_accept_the_model(name):
    model, x = jrb.load_model(EXPORTS / f"{name}.onnx"), ANSWERS["x"]
    y, threat = jrb.predict(model, x).argmax(axis=1), jrb.Linf([[0], [1e-3], [0.3]])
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


@pytest.fixture
def misread_relu(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", jax.nn.silu)
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_a_graph_that_disagrees_with_onnxruntime_is_refused(misread_relu):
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


def chain(*operators):
    """Nodes from x to y. Each is a name, or a name, further inputs and attributes."""
    names = ["x", *(f"value{index}" for index in range(len(operators) - 1)), "y"]
    parts = [(o, [], {}) if isinstance(o, str) else o for o in operators]
    return [
        helper.make_node(name, [source, *more], [result], **attributes)
        for (name, more, attributes), source, result in zip(parts, names, names[1:], strict=False)
    ]


W, POINTS = np.float32([[900, -500, 0], [-700, 400, 100]]), uniform(12, 2)
LAYER = "MatMul", ["w"], {}
ONNX_HEADS = {
    "softmax, flatten": ["Softmax", "Flatten"],
    "nudged log": ["Softmax", ("Add", ["tiny"], {}), "Log"],
    "percent": ["Softmax", ("Mul", ["hundred"], {})],
    "one-hot": [("ArgMax", [], {"axis": 1, "keepdims": 0}), ("OneHot", ["three", "off_on"], {})],
    "hardmax": ["Hardmax"],
}


@pytest.mark.parametrize(
    ("name", "batch"), [*((name, "n") for name in ONNX_HEADS), ("nudged log", 1), ("one-hot", 5)]
)
def test_attacks_and_bounds_work_beneath_a_head(tmp_path, name, batch):
    numbers = {"tiny": np.float32(1e-12), "hundred": np.float32(100), "three": 3}
    nodes, y = chain(LAYER, *ONNX_HEADS[name]), (POINTS @ W).argmax(axis=1)
    model = jrb.load_model(
        write_graph(
            tmp_path / "m.onnx", nodes, [batch, 2], w=W, off_on=np.float32([0, 1]), **numbers
        )
    )
    leads = (POINTS @ W).max(axis=1, keepdims=True) - POINTS @ W
    robust = (leads >= 0.1 * np.abs(W.T[y][:, :, None] - W).sum(axis=1)).all(axis=1)
    assert 0 < robust.mean() < 1
    threat = jrb.Linf(0.1, None)
    np.testing.assert_array_equal(~jrb.run_attack(model, POINTS, y, threat).success, robust)
    np.testing.assert_array_equal(
        jrb.certify.bounds(model, POINTS, y, threat, "ibp").certified, robust
    )


def test_verdicts_are_about_the_files_own_prediction(tmp_path):
    path = write_graph(
        tmp_path / "m.onnx", chain(LAYER, "Sigmoid"), ["n", 1], w=np.float32([[40, 50]])
    )
    model, x = jrb.load_model(path), np.float32([[0.9], [0.1]])
    assert jrb.predict(model, x).argmax(axis=1).tolist() == [0, 1]
    assert jrb.certify.bounds(model, x, [1, 1], jrb.Linf(0.01)).certified.tolist() == [False, True]


def test_one_sigmoid_that_is_squeezed(tmp_path):
    nodes = chain(LAYER, "Sigmoid", ("Squeeze", ["axis"], {}))
    model = jrb.load_model(write_graph(tmp_path / "m.onnx", nodes, ["n", 2], w=W[:, :1], axis=[1]))
    np.testing.assert_allclose(jrb.predict(model, POINTS)[:, 1], POINTS @ W[:, 0], rtol=1e-4)


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_softmax_before_opset_13_takes_all_the_later_axes(tmp_path, operator):
    nodes, x = chain(operator, "Flatten", LAYER), uniform(3, 2, 4)
    path = write_graph(tmp_path / "m.onnx", nodes, ["n", 2, 4], opset=11, w=np.eye(8, dtype="f4"))
    expected = (jax.nn.softmax if operator == "Softmax" else jax.nn.log_softmax)(x.reshape(3, 8))
    np.testing.assert_allclose(jax.jit(jrb.load_model(path))(x), expected, atol=1e-3)


def test_a_softmax_that_saturates_hides_no_misreading(tmp_path, misread_relu):
    nodes = chain("Relu", LAYER, "Softmax")
    path = write_graph(tmp_path / "m.onnx", nodes, ["n", 2], w=np.float32([[9e3, 0], [9e3, 0]]))
    with pytest.raises(jrb.InputError, match="differs from onnxruntime"):
        jrb.load_model(path)


def test_a_dilated_max_pool_can_be_attacked(tmp_path):
    pool = "MaxPool", [], {"kernel_shape": [2, 2], "dilations": [2, 3], "pads": [1, 0, 0, 1]}
    model = jrb.load_model(write_graph(tmp_path / "m.onnx", chain(pool, "Flatten"), ["n", 1, 3, 4]))
    x = uniform(4, 3, 4, 1)
    assert jrb.run_attack(model, x, jrb.predict(model, x).argmax(axis=1), jrb.Linf(1)).success.all()


def test_a_layout_that_cannot_be_told_is_refused_until_it_is_stated(tmp_path, capsys):
    conv = chain(("Conv", ["w"], {}), "Flatten")
    line = write_graph(
        tmp_path / "line.onnx", conv, ["n", 5, 5], w=np.eye(5, dtype="f4")[..., None]
    )
    cube = write_graph(tmp_path / "cube.onnx", chain("Flatten"), ["n", 7, 7, 7])
    for path, x in (line, uniform(2, 5, 5)), (cube, uniform(2, 7, 7, 7)):
        with pytest.raises(jrb.InputError, match=r"ambiguous.*--model-channels"):
            jrb.load_model(path)
        for first, expected in (False, x), (True, np.moveaxis(x, -1, 1)):
            found = jrb.load_model(path, channels_first=first)(x)
            np.testing.assert_allclose(found, expected.reshape(2, -1), atol=1e-3)
    np.savez(tmp_path / "data.npz", x=x, y=x.reshape(2, -1).argmax(axis=1))
    options = f"--data {tmp_path}/data.npz --channels last --model-channels last --json"
    assert main(["attack", str(cube), *options.split()]) == 0
    assert '"clean_accuracy": 1.0' in capsys.readouterr().out


def test_bad_files_are_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes((EXPORTS / "mlp-script-any.onnx").read_bytes()[:999])
    (tmp_path / "empty.onnx").touch()
    shutil.copy(EXPORTS / "mlp-dynamo-any.onnx", tmp_path / "alone.onnx")
    write_graph(tmp_path / "odd.onnx", [helper.make_node("Det", ["x"], ["y"])], [1, 2, 2])
    write_graph(tmp_path / "maps.onnx", [helper.make_node("Relu", ["x"], ["y"])], ["n", 2, 4, 4])
    write_graph(tmp_path / "huge.onnx", [helper.make_node("Relu", ["x"], ["y"])], [1, 20000, 20000])
    tile = helper.make_node("Tile", ["x", "times"], ["y"])
    write_graph(tmp_path / "grows.onnx", [tile], ["n", 2], times=[1, 10**10])
    for name, cause in [
        ("cut.onnx", "truncated"),
        ("empty.onnx", "no ONNX graph"),
        ("alone.onnx", "mlp-dynamo-any.onnx.data"),
        ("odd.onnx", "not supported: Det"),
        ("missing.onnx", "does not exist"),
        ("weights.pt", "pickle"),
        ("model.keras", "Keras.*export the model to ONNX"),
        ("maps.onnx", r"shape \(2, 2, 4, 4\).*not a classifier"),
        ("huge.onnx", "over the limits"),
        ("grows.onnx", "over the limit"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            jrb.load_model(tmp_path / name)


def test_an_open_image_size_is_checked_at_the_size_of_the_data(tmp_path):
    nodes, w = chain(("Conv", ["k"], {}), "Flatten", LAYER), uniform(6, 2)
    path = write_graph(
        tmp_path / "m.onnx", nodes, ["n", 1, "h", "w"], k=np.ones((1, 1, 2, 2), "f4"), w=w
    )
    model, x = jrb.load_model(path), uniform(3, 3, 4, 1)
    sums = x[:, 1:, 1:] + x[:, 1:, :-1] + x[:, :-1, 1:] + x[:, :-1, :-1]
    for found in jax.jit(jrb.load_model(path))(x), jrb.predict(model, x):
        np.testing.assert_allclose(found, sums.reshape(3, 6) @ w, rtol=1e-5)
    with pytest.raises(jrb.InputError, match=r"shape \(3, 1, 5, 5\)"):
        jrb.predict(model, uniform(3, 5, 5, 1))


@pytest.mark.parametrize("shape", [[1, 12, 1], ["n", 1, 12], ["n", 12]])
def test_a_flat_input_takes_images(tmp_path, shape):
    path = write_graph(tmp_path / "m.onnx", chain("Flatten"), shape)
    grey, colour = uniform(2, 3, 4, 1), uniform(2, 2, 2, 3)
    np.testing.assert_array_equal(jrb.load_model(path)(grey), grey.reshape(2, 12))
    with pytest.raises(jrb.InputError, match=r"in which order.*channels_first"):
        jrb.load_model(path)(colour)
    for first, expected in (False, colour), (True, np.moveaxis(colour, -1, 1)):
        found = jrb.load_model(path, channels_first=first)(colour)
        np.testing.assert_array_equal(found, expected.reshape(2, 12))


def test_a_half_precision_graph_is_attacked_and_never_certified(tmp_path):
    # The gradients are too small for float16.
    nodes = chain(LAYER, ("Mul", ["tiny"], {}), ("Cast", [], {"to": 1}))
    w, tiny = np.float16(W / 1000), np.float16(2**-10)
    path = write_graph(tmp_path / "m.onnx", nodes, ["n", 2], kind=10, w=w, tiny=tiny)
    leads = np.sort(POINTS @ w.astype("f4"), axis=1)
    audit = jrb.audit(jrb.load_model(path), POINTS, None, jrb.Linf(0.1, None))
    assert audit.broken[leads[:, -1] - leads[:, -2] < 0.05].all()
    assert audit.undecided.any()
    assert not audit.certified.any()
    assert "float16" in audit.notes[0]


def test_of_several_outputs_the_logits_are_taken_or_asked_for(tmp_path):
    def load(first, **options):
        nodes = [helper.make_node("Relu", ["x"], [first]), *chain(LAYER)]
        nodes.append(helper.make_node("Det", ["w2"], ["unused"]))
        outputs = first, "y", "unused"
        path = write_graph(tmp_path / "m.onnx", nodes, ["n", 2], outputs=outputs, w=W, w2=W[:, :2])
        return jrb.load_model(path, **options)(POINTS)

    np.testing.assert_array_equal(load("logits"), POINTS)
    with pytest.raises(jrb.InputError, match=r"'features' of shape \(2, 2\), 'y'.*--model-output"):
        load("features")
    for output in "y", 1:
        np.testing.assert_allclose(load("features", output=output), POINTS @ W, rtol=1e-5)


def test_a_label_with_its_own_threshold_is_not_passed_over(tmp_path):
    nodes = [*chain(LAYER, "Sigmoid"), helper.make_node("Greater", ["y", "high"], ["sure"])]
    numbers = {"w": W[:, :1], "high": np.float32(0.8)}
    path = write_graph(tmp_path / "m.onnx", nodes, ["n", 2], outputs=("sure", "y"), **numbers)
    with pytest.raises(jrb.InputError, match="which holds the logits is unknown"):
        jrb.load_model(path)
    with pytest.raises(jrb.InputError, match="which holds the logits is unknown"):
        jrb.predict(lambda x: {"logits": x[:, :1], "label": x[:, 0] > 0.8}, POINTS)


HIGH = onnx.numpy_helper.from_array(np.float64([1000.50003]))


@pytest.mark.parametrize(
    "high",
    [
        helper.make_node("Identity", ["stored"], ["high"]),
        helper.make_node("Constant", [], ["high"], value=HIGH),
        helper.make_node("ConstantOfShape", ["one"], ["high"], value=HIGH),
        helper.make_node("Add", ["low", "exact"], ["high"]),
        helper.make_node("Add", ["cast_low", "cast_exact"], ["high"]),
    ],
    ids=lambda node: " ".join([node.op_type, *node.input]),
)
@pytest.mark.parametrize("head", [[], [("ArgMax", [], {"axis": 1}), ("Cast", [], {"to": 7})]])
def test_float64_constants_are_enclosed_and_not_just_rounded(tmp_path, high, head):
    nodes = [helper.make_node("Cast", [f"{n}32"], [f"cast_{n}"], to=11) for n in ("low", "exact")]
    nodes += [high, helper.make_node("Sub", ["high", "cast_low"], ["gap"])]
    nodes += chain(("Sub", ["gap"], {}), ("MatMul", ["w"], {}), *head)
    numbers = {"stored": 1000.50003, "low": 1000.0, "exact": float(np.float32(0.50003)), "one": [1]}
    numbers |= {"low32": np.float32(1000), "exact32": np.float32(0.50003), "w": [[0.0, 1.0]]}
    model = jrb.load_model(write_graph(tmp_path / "m.onnx", nodes, ["n", 1], kind=11, **numbers))
    found = jrb.certify.bounds(model, [[0.60002], [0.61]], [1, 1], jrb.Linf(0.1))
    assert found.certified.tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        ("ConvTranspose", ["kernel"], {"strides": [2, 1], "pads": [1, 0, 0, 1]}),
        ("Resize", ["", "scales"], {"mode": "cubic"}),
        ("Resize", ["", "scales"], {}),
        ("Einsum", ["kernel"], {"equation": "ncij,cdkl->ndik"}),
        ("GroupNormalization", ["pair", "pair"], {"num_groups": 1}),
        ("LRN", [], {"size": 3, "alpha": 2.0}),
        ("Attention", ["x", "x"], {}),
        ("Sum", ["x", "x"], {}),
        *[(name, ["axes"], {}) for name in ("ReduceL1", "ReduceL2", "ReduceMin")],
        "Mish",
        "Selu",
    ],
    ids=str,
)
def test_bounds_through_an_operator_are_below_onnxruntimes_leads(tmp_path, layer):
    numbers = {"kernel": uniform(2, 2, 2, 2) - 0.5, "scales": np.float32([1, 1, 1.5, 0.7])}
    numbers |= {"pair": np.float32([1, -2]), "axes": [3], "some": [0, 5], "w": W / 1000}
    nodes = chain(layer, "Flatten", ("Gather", ["some"], {"axis": 1}), LAYER)
    path = write_graph(tmp_path / "m.onnx", nodes, ["n", 2, 3, 3], 23, **numbers)
    model, x = jrb.load_model(path, channels_first=False), uniform(2, 2, 3, 3)
    y = jrb.predict(model, x).argmax(axis=1)
    margins = jrb.certify.bounds(model, x, y, jrb.Linf(0.01, None), stop_early=False).margin
    corners = np.float32(np.random.default_rng(0).choice([-0.01, 0.01], (2000, *x.shape[1:])))
    for one, label, margin in zip(x, y, margins, strict=True):
        (logits,) = onnxruntime.InferenceSession(path).run(None, {"x": one + corners})
        least = (logits[:, label] - np.delete(logits, label, axis=1).max(axis=1)).min()
        assert least - 0.2 < margin <= least


def test_a_stated_layout_overrides_the_one_that_the_graph_shows():
    path, x = EXPORTS / "cnn-script-any.onnx", ANSWERS["x"]
    moved, as_it_is = (jrb.load_model(path, channels_first=first) for first in (True, False))
    np.testing.assert_allclose(moved(x), ANSWERS["cnn_logits"], atol=1e-5)
    np.testing.assert_allclose(as_it_is(np.moveaxis(x, -1, 1)), ANSWERS["cnn_logits"], atol=1e-5)
    with pytest.raises(jrb.InputError, match="takes examples of shape"):
        jrb.predict(as_it_is, x)
