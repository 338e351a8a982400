import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from toys import uniform

import jaxrobust as jrb
from jaxrobust.rewrites import with_fast_gradients, with_straight_through

pytestmark = pytest.mark.usefixtures("compile_quickly")


def value_and_gradients(model, x):
    return jax.jit(jax.value_and_grad(lambda m, x: jnp.sin(m(x)).sum(), (0, 1)))(model, x)


@pytest.mark.parametrize(
    ("layout", "shape", "kernel", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), (9, 8, 1), (4, 4, 1, 3), {"window_strides": (2, 2)}),
        (("NHWC", "HWIO", "NHWC"), (9, 8, 5), (3, 1, 5, 3), {"window_strides": (1, 3)}),
        (("NCHW", "OIHW", "NCHW"), (6, 9, 8), (2, 6, 3, 2), {"window_strides": (1, 1)}),
        (("NCHW", "OIHW", "NHWC"), (3, 12, 11), (2, 3, 7, 7), {"window_strides": (2, 2)}),
        (("NCW", "OIW", "NCW"), (2, 12), (3, 2, 1), {"window_strides": (2,)}),
        (
            ("NCW", "OIW", "NCW"),
            (2, 12),
            (4, 1, 3),
            {"window_strides": (1,), "feature_group_count": 2},
        ),
        (("NCW", "OIW", "NCW"), (2, 12), (4, 2, 3), {"window_strides": (1,), "rhs_dilation": (2,)}),
    ],
)
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_convolutions_keep_their_values_and_gradients(layout, shape, kernel, options, padding):
    @jax.jit
    def net(weights, x):
        y = lax.conv_general_dilated(
            x, weights, padding=padding, dimension_numbers=layout, **options
        )
        return y.reshape(len(x), -1)

    model, x = jrb.as_model(net, uniform(*kernel) - 0.5), uniform(2, *shape)
    fast, stock = (
        jax.tree.leaves(value_and_gradients(m, x)) for m in (with_fast_gradients(model), model)
    )
    chex.assert_trees_all_close(fast, stock, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("window", "strides", "fast"),
    [
        ((1, 2, 2, 1),) * 2 + (True,),
        ((1, 1, 2, 3),) * 2 + (True,),
        ((1, 3, 3, 1), (1, 2, 2, 1), False),
    ],
)
def test_pools_keep_their_gradients_and_take_the_fast_path_where_it_applies(window, strides, fast):
    model = jrb.as_model(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, window, strides, "VALID").reshape(
            len(x), -1
        )
    )
    x, routed = np.round(uniform(2, 5, 7, 7) * 3), with_fast_gradients(model)
    np.testing.assert_allclose(
        value_and_gradients(routed, x)[1][1], value_and_gradients(model, x)[1][1], 1e-6
    )
    text = (
        jax.jit(jax.grad(lambda x: routed(x).sum()))
        .trace(x)
        .lower(lowering_platforms=("cpu",))
        .as_text()
    )
    assert ("select_and_scatter" not in text) == fast


@pytest.mark.parametrize(
    "quantise",
    [jnp.round, jnp.floor, lambda x: x.astype(jnp.uint8).astype(jnp.float32), lax.stop_gradient],
)
def test_straight_through_keeps_values_and_restores_the_gradient(quantise):
    model, x = jrb.as_model(lambda x: quantise(x * 8) / 4), uniform(3, 4)
    surrogate = with_straight_through(model, x)
    np.testing.assert_array_equal(surrogate(x), model(x))
    np.testing.assert_array_equal(jax.grad(lambda x: surrogate(x).sum())(x), np.full((3, 4), 2))


def test_a_smooth_model_needs_no_straight_through():
    for smooth in (
        jax.nn.log_softmax,
        lambda x: jax.nn.softmax(x).sum(1),
        lambda x: jax.nn.logsumexp(x, 1),
    ):
        assert with_straight_through(jrb.as_model(smooth), uniform(3, 4)) is None
