import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from toys import uniform

import jaxrobust as jrb
from jaxrobust.rewrites import with_straight_through

pytestmark = pytest.mark.usefixtures("compile_quickly")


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
