"""Each rule beyond ReLU, against dense sampling."""

import curves
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toys import NORMS, labels_of, mlp_params, uniform

import jaxrobust as jrb
from jaxrobust.bounds import comparison, graph, network
from jaxrobust.bounds.activations import Band
from jaxrobust.bounds.intervals import interval_margins
from jaxrobust.bounds.layers import Curve, Maximum

pytestmark = pytest.mark.usefixtures("compile_quickly")

SMOOTH = [name for name in curves.IN_JAX if name != "leaky relu"]
COUNT = 300


def layers_of(fn, width):
    model, x = jrb.as_model(lambda x: fn(x) @ np.ones((width, 2), "f4")), uniform(1, width)
    return graph.read_layers(comparison.head_for(model, 1, x), model.params, x)


@pytest.mark.parametrize("name", SMOOTH)
def test_a_curve_is_one_layer_whose_band_holds_every_sample_closely(name):
    layers = layers_of(curves.IN_JAX[name], COUNT)
    (curve,) = (layer for layer in layers if isinstance(layer, Curve))
    rng = np.random.default_rng(0)
    centre = rng.normal(size=(COUNT, 1)) * 10 ** rng.uniform(-2, 1.3, (COUNT, 1))
    radius = 10 ** rng.uniform(-4, 1.3, (COUNT, 1))
    z = np.float32(np.linspace(centre - radius, centre + radius, 2001, axis=1)[..., 0])
    source = np.float64(z)
    # The curve may start after a scaling, and end before a sum.
    whole = curve.inputs[0] is layers[0] and layers[-1].inputs[0] is curve
    band = Band.on(source[:, :1], source[:, -1:], curve.formula.enclose)
    low, high = (side + band.slope * source + band.middle for side in band.at(source))
    in_float32 = np.asarray(jax.jit(jax.vmap(curve.formula))(z.T[:, None]))[:, 0].T
    for values in in_float32, *[curves.IN_NUMPY[name](source)] * whole:
        assert ((low <= values) & (values <= high)).all()
    needed = np.ptp(in_float32 - band.slope * source, axis=1)
    assert np.median(2 * band.radius[:, 0] / (needed + 1e-4)) < 1.3


@pytest.mark.parametrize(
    "fn",
    [
        jax.nn.leaky_relu,
        nnx.PReLU(),
        lambda x: jnp.where(x < 0, x * np.float32([0.2, -1, 3]), x),
        lambda x: jnp.where(0 < x, x, 0),  # noqa: SIM300
    ],
)
def test_a_leaky_relu_is_exactly_one_relu(fn):
    kinds = [type(layer) for layer in layers_of(fn, 3)]
    assert (kinds.count(Maximum), kinds.count(Curve)) == (1, 0)
    x, threat = np.float32([[-0.5, 0.05, -0.02]]), jrb.Linf(0.1, None)
    for sign in 1, -1:
        model = jrb.as_model(lambda x, sign=sign: 5 + sign * fn(x).sum(axis=1))
        exact = (
            5
            + np.min(
                [sign * fn(np.float32(p)) for p in (x - 0.1, x + 0.1, x * [1, 0, 0])], axis=0
            ).sum()
        )
        found = jrb.certify.bounds(model, x, [1], threat, steps=300, stop_early=False).margin
        assert exact - 0.005 < found[0] < exact


def attention(x):
    tokens = x.reshape(len(x), 4, 2)
    return (jax.nn.softmax(tokens @ tokens.swapaxes(1, 2)) @ tokens).reshape(x.shape)


LAYERS = {
    **{name: curves.IN_JAX[name] for name in ("sigmoid", "gelu", "elu", "hard swish")},
    "gate": lambda x: x * jax.nn.sigmoid(x[:, ::-1]),
    "quotient": lambda x: x / (2 + jnp.tanh(x[:, :1])),
    "layer norm": nnx.LayerNorm(8, rngs=nnx.Rngs(0)),
    "group norm": nnx.GroupNorm(8, 2, rngs=nnx.Rngs(0)),
    "attention": attention,
}


@pytest.mark.parametrize(("name", "norm"), [(n, NORMS[i % 3]) for i, n in enumerate(LAYERS)])
@pytest.mark.slow
def test_no_point_of_a_dense_grid_is_below_a_bound_and_branching_closes_the_gap(name, norm):
    def net(params, x):
        (w, b), (v, c) = params[0]
        return (LAYERS[name](x @ w + b) @ v + c)[:, 0] - params[1]

    params, x, eps = mlp_params([2, 8, 1], seed=3), np.float32([[0.4, 0.7]]), 0.05
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 201)] * 2), axis=-1).reshape(-1, 2)
    points = np.float32(x + eps * grid[np.linalg.norm(grid, norm.order, axis=1) <= 1])
    values = np.asarray(jax.jit(net)((params, 0), points))
    least, spread = values.min(), np.ptp(values)
    robust, broken = (
        jrb.as_model(net, (params, np.float32(least + share * spread))) for share in (-0.03, 0.03)
    )
    for method in "ibp", "alpha-crown":
        found = jrb.certify.bounds(robust, x, [1], norm(eps), method, stop_early=False).margin
        assert found[0] <= 0.03 * spread
    assert found[0] > -spread
    assert 0 < jrb.certify.verify(robust, x, [1], norm(eps), 60).margin[0] <= 0.03 * spread
    assert jrb.certify.verify(broken, x, [1], norm(eps), 60).broken.all()


def test_a_product_of_two_values_is_read_along_any_axes():
    def net(x):
        a, b = x[:, :24].reshape(-1, 2, 3, 4), x[:, 24:].reshape(-1, 4, 5, 3)
        return jnp.einsum("nibk,nkjb->nbij", a, b).reshape(len(x), -1)

    model, x = jrb.as_model(net), uniform(3, 84)
    layers = graph.read_layers(comparison.head_for(model, 1, x), None, x[:1])
    np.testing.assert_allclose(network.Network(layers).evaluate(x), net(x), rtol=1e-5)


def test_attention_that_is_too_large_is_attacked_and_refused_by_bounds():
    def net(x):
        return (x @ x.swapaxes(1, 2)).mean(axis=(1, 2)) - 1

    x, threat = uniform(1, 257, 256), jrb.Linf(0.01)
    with pytest.raises(jrb.UnsupportedOperation, match="attention with over 16,777,216"):
        jrb.certify.bounds(net, x, [1], threat)
    audit = jrb.audit(net, x, [1], threat, effort="quick")
    assert audit.bracket == (0, 1)
    assert "attention with over" in str(audit)


def test_a_mean_that_is_spread_back_is_not_written_out(monkeypatch):
    (w, b), (v, c) = mlp_params([2, 200, 2])
    model = jrb.as_model(lambda x: jax.nn.relu(jax.nn.standardize(x @ w + b)) @ v + c)
    x, threat = uniform(2, 2), jrb.Linf(0.01)
    y = labels_of(model, x)

    def margins(**limits):
        for name, limit in limits.items():
            monkeypatch.setattr(network, name, limit)
        return jrb.certify.bounds(model, x, y, threat, "crown", stop_early=False).margin

    found = margins(_MOST_ENTRIES=200**2)
    assert (found > 0).all()
    with pytest.raises(jrb.UnsupportedOperation, match="over 40,000 connections"):
        margins(_MOST_GROWTH=np.inf)
    np.testing.assert_allclose(found, margins(_MOST_ENTRIES=np.inf), rtol=1e-5)


def test_an_onnx_layer_without_a_rule_is_named_as_in_the_file(tmp_path):
    onnx = pytest.importorskip("onnx")
    nodes = [
        onnx.helper.make_node("Floor", ["x"], ["steps"]),
        onnx.helper.make_node("MatMul", ["steps", "w"], ["y"]),
    ]
    x, y = (onnx.helper.make_tensor_value_info(name, 1, ["n", 2]) for name in "xy")
    weights = [onnx.numpy_helper.from_array(uniform(2, 2), "w")]
    file = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "net", [x], [y], weights),
        ir_version=10,
        opset_imports=[onnx.helper.make_opsetid("", 17)],
    )
    onnx.save(file, tmp_path / "net.onnx")
    with pytest.raises(jrb.UnsupportedOperation, match="'floor', in Floor"):
        jrb.certify.verify(jrb.load_model(tmp_path / "net.onnx"), uniform(1, 2), [0], jrb.Linf(0.1))


@pytest.mark.parametrize("name", ["gelu", "gate", "layer norm"])
def test_training_has_intervals_for_them_too(name):
    (w, b), (v, c) = mlp_params([3, 8, 2])
    model, x = jrb.as_model(lambda x: LAYERS[name](x @ w + b) @ v + c), uniform(4, 3)
    y, threat = labels_of(model, x), jrb.Linf(0.001)
    found = jax.jit(interval_margins)(model, x, y, threat).min(axis=1)
    lead = -jrb.losses.margin(model(x), y)
    assert ((lead - 0.5 < found) & (found < lead)).all()
