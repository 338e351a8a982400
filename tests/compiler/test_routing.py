"""`as_model` changes how a user's convolutions and pools run, and nothing that they compute."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from toys import uniform

import jaxrobust as jrb

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

LAST, FIRST, LINE = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("NCW", "OIW", "NCW")


def assert_same_derivatives(fn, params, x):
    def derivatives(model, x):
        def total(model, x):
            return jnp.sin(model(x)).sum()

        return jax.value_and_grad(total, (0, 1))(model, x), jax.jvp(model, (x,), (1 - x,))

    routed, stock = (
        jax.tree.leaves(jax.jit(derivatives)(model, x))
        for model in (jrb.as_model(fn, params), jrb.Model(fn, params))
    )
    chex.assert_trees_all_close(routed, stock, rtol=1e-4, atol=2e-5)


def gradient_code(model, x, platform="cpu"):
    traced = jax.jit(jax.grad(lambda x: model(x).sum())).trace(x)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("layout", "shape", "kernel", "strides", "options"),
    [
        (LAST, (9, 8, 1), (4, 4, 1, 3), (2, 2), {}),
        (LAST, (9, 8, 5), (3, 1, 5, 3), (1, 3), {}),
        (LAST, (7, 8, 7), (3, 3, 7, 2), (2, 2), {}),
        (FIRST, (6, 9, 8), (2, 6, 3, 2), (1, 1), {}),
        (FIRST, (3, 17, 16), (2, 3, 7, 7), (2, 2), {}),
        (FIRST, (3, 16, 24), (2, 3, 8, 8), (8, 8), {}),
        (LINE, (2, 12), (3, 2, 1), (2,), {}),
        (LINE, (6, 12), (3, 6, 7), (1,), {}),
        (("NDHWC", "DHWIO", "NCDHW"), (5, 6, 7, 5), (2, 2, 2, 5, 2), (1, 1, 2), {}),
        (LINE, (2, 12), (4, 1, 3), (1,), {"feature_group_count": 2}),
        (LINE, (2, 12), (4, 2, 3), (1,), {"rhs_dilation": (2,)}),
    ],
)
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_convolutions(layout, shape, kernel, strides, options, padding):
    @jax.jit
    def net(weights, x):
        y = lax.conv_general_dilated(
            x, weights, strides, padding, dimension_numbers=layout, **options
        )
        return y.reshape(len(x), -1)

    assert_same_derivatives(net, (uniform(*kernel) - 0.5) / 4, uniform(2, *shape))


@pytest.mark.parametrize(
    ("size", "strides", "padding"),
    [
        ((1, 1), (1, 1), [(1, 1), (1, 1)]),
        ((2, 2), (2, 2), [(1, 1), (1, 1)]),
        ((2, 3), (1, 2), [(2, 0), (1, 4)]),
        ((3, 4), (1, 1), [(0, 0), (0, 0)]),
        ((1, 1), (5, 1), [(4, 0), (0, 3)]),
    ],
)
def test_images_smaller_than_the_kernel(size, strides, padding):
    def net(weights, x):
        y = lax.conv_general_dilated(x, weights, strides, padding, dimension_numbers=LAST)
        return y.reshape(len(x), -1)

    assert_same_derivatives(net, uniform(3, 3, 5, 2) - 0.5, uniform(2, *size, 5))


@pytest.mark.parametrize(
    ("window", "strides", "padding", "fast"),
    [
        ((1, 2, 2, 1), (1, 2, 2, 1), "VALID", True),
        ((1, 1, 2, 3), (1, 1, 2, 3), "SAME", True),
        ((1, 3, 3, 1), (1, 2, 2, 1), "SAME", True),
        ((1, 1, 3, 2), (1, 1, 1, 3), "VALID", True),
        ((2, 2, 2, 1), (1, 2, 2, 1), "SAME", False),
    ],
)
def test_pools_even_with_ties(window, strides, padding, fast):
    def net(scale, x):
        return lax.reduce_window(scale * x, -np.inf, lax.max, window, strides, padding).reshape(
            2, -1
        )

    x = np.round(uniform(2, 5, 7, 7) * 3) - 2
    assert_same_derivatives(net, np.float32(0.5), x)
    model = jrb.as_model(net, 1.0)
    assert ("select_and_scatter" not in gradient_code(model, x)) == fast
    assert "select_and_scatter" in gradient_code(model, x, "cuda")


@pytest.mark.parametrize(("width", "stride"), [(16, 16), (25, 1)])
def test_a_large_kernel_does_not_make_a_large_program(width, stride):
    def net(kernel, x):
        y = lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", dimension_numbers=LAST)
        return y.reshape(len(x), -1)

    code = gradient_code(jrb.as_model(net, uniform(width, width, 3, 2)), uniform(1, 32, 32, 3))
    assert code.count("stablehlo.") < 100


def test_a_users_own_derivative_is_kept():
    @jax.custom_jvp
    def pool(x):
        return nnx.max_pool(x, (2,), (2,))

    pool.defjvp(lambda at, change: (pool(*at), 7 * change[0][:, ::2]))
    model = jrb.as_model(lambda x: pool(x)[..., 0])
    assert jax.grad(lambda x: model(x).sum())(uniform(1, 4, 1)).ravel().tolist() == [7, 0, 7, 0]


def test_vmap_and_second_derivatives():
    def net(kernel, x):
        y = jnp.tanh(lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=LAST))
        return nnx.max_pool(y, (2, 2), (2, 2)).reshape(len(x), -1)

    def hessians(model, x):
        return jax.vmap(jax.hessian(lambda one: model(one[None]).sum()))(x)

    kernel, x = uniform(2, 2, 2, 2) - 0.5, uniform(3, 4, 4, 2)
    routed, stock = (jax.jit(hessians)(wrap(net, kernel), x) for wrap in (jrb.as_model, jrb.Model))
    np.testing.assert_allclose(routed, stock, atol=1e-5)


def test_training_routes_a_users_layers():
    net = nnx.Sequential(
        nnx.Conv(1, 2, (3, 3), rngs=nnx.Rngs(0)),
        lambda x: nnx.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1),
    )
    state = jrb.training.TrainState.create(net, optax.sgd(0.1))
    batch = uniform(2, 4, 4, 1), np.zeros(2, int)
    recipe = jrb.training.Recipe(jrb.training.Standard())
    code = jrb.training.train_step.trace(state, recipe, *batch, jax.random.key(0))
    assert "select_and_scatter" not in code.lower(lowering_platforms=("cpu",)).as_text()
