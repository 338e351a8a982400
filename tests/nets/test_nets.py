from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toys import SMALL, uniform

import jaxrobust as jrb
from jaxrobust.nets.certifiable import interval_init

pytestmark = pytest.mark.usefixtures("compile_quickly")


def stock_cnn(net, x):
    def conv(layer, x):
        stock = nnx.Conv(
            layer.in_features,
            layer.out_features,
            layer.kernel_size,
            padding=net.padding,
            rngs=nnx.Rngs(0),
        )
        stock.kernel, stock.bias = layer.kernel, layer.bias
        return nnx.relu(stock(x))

    x = nnx.max_pool(conv(net.conv1, x.reshape(len(x), *net.layout)), net.pool, net.pool)
    return net.output(nnx.relu(net.hidden(conv(net.conv2, x).reshape(len(x), -1))))


@pytest.mark.parametrize("shape", [(28, 28, 1), (11, 9, 3), (5, 1, 6), (13,), (4, 9, 8, 2)])
def test_cnn_equals_stock_flax_in_values_and_gradients(shape):
    graph, params, rest = nnx.split(jrb.nets.CNN(shape, 3, rngs=nnx.Rngs(0)), nnx.Param, ...)
    params = jax.tree.map(lambda p: p + 0.05 * (p.ndim == 1), params)
    x = uniform(3, *shape)
    x[0] = 0  # Every pooling window ties.

    def gradients(forward):
        def total(params, x):
            logits = forward(nnx.merge(graph, params, rest, copy=True), x)
            return jnp.sin(logits).sum(), logits

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, x)

    ours, stock = gradients(lambda net, x: jrb.as_model(net)(x)), gradients(stock_cnn)
    chex.assert_trees_all_close(ours, stock, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("platform", "native"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_accelerators_keep_their_native_pooling_gradient(platform, native):
    model = jrb.as_model(jrb.nets.CNN((8, 8, 1), rngs=nnx.Rngs(0)))
    traced = jax.jit(jax.grad(lambda x: model(x).sum())).trace(uniform(2, 8, 8, 1))
    assert (
        "select_and_scatter" in traced.lower(lowering_platforms=(platform,)).as_text()
    ) == native


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("logistic", 785 * 10),
        ("fc", 785 * 300 + 301 * 300 + 301 * 10),
        ("cnn", 10 * 32 + 289 * 64 + (11 * 11 * 64 + 1) * 128 + 129 * 10),
    ],
)
def test_default_sizes_and_dropout(name, count):
    net, x = jrb.nets.ARCHITECTURES[name](dropout=0.5, rngs=nnx.Rngs(0)), uniform(2, 28, 28, 1)
    assert sum(p.size for p in jax.tree.leaves(nnx.state(net, nnx.Param))) == count
    assert not np.allclose(net(x), net(x))
    np.testing.assert_array_equal(jrb.as_model(net)(x), jrb.as_model(net)(x[..., 0]))


@pytest.mark.parametrize(
    ("build", "count"),
    [
        # The last batch norm, which some versions of this one lack, has 1,024 of them.
        (jrb.nets.PreActResNet, 11_172_170),
        (jrb.nets.WideResNet, 36_479_194),
        (partial(jrb.nets.WideResNet, depth=34), 46_160_474),
    ],
)
def test_residual_networks_have_their_published_sizes(build, count):
    outline = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    assert sum(p.size for p in jax.tree.leaves(nnx.state(outline, nnx.Param))) == count


@pytest.mark.parametrize("shape", [(9, 7, 3), (6, 5), (13,)])
@pytest.mark.parametrize("name", SMALL)
def test_new_networks_take_any_shape(name, shape):
    def logits(x):
        return jrb.nets.ARCHITECTURES[name](shape, 3, **SMALL[name], rngs=nnx.Rngs(0))(x)

    assert jax.eval_shape(logits, uniform(2, *shape)).shape == (2, 3)


def test_interval_init_keeps_an_intervals_width():
    """Half of the ReLUs are off, so the weights' magnitudes must sum to 2."""
    kernel = interval_init(jax.random.key(0), (3, 3, 64, 128))
    assert np.abs(kernel).sum(axis=(0, 1, 2)).mean() == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("wide-resnet", {"depth": 27}, "10, 16, 22"),
        ("wide-resnet", {"depth": 6 * 10**9 + 4}, "10, 16, 22"),
        ("preact-resnet", {"activation": "gelu"}, "'relu', 'silu'"),
        ("certifiable", {"strides": (2,)}, "as many strides"),
    ],
)
def test_bad_architectures(name, options, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.nets.ARCHITECTURES[name](**options, rngs=nnx.Rngs(0))


def test_channels_first_colour_is_refused():
    with pytest.raises(jrb.InputError, match=r"takes examples of shape \(8, 8, 3\)"):
        jrb.nets.FC((8, 8, 3), rngs=nnx.Rngs(0))(uniform(2, 3, 8, 8))
