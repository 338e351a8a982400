import jax
import numpy as np
import pytest
from toys import labels_of, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust.bounds import forecast

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]


def looseness(model, x, threat):
    rows = zip(x[:, None], labels_of(model, x)[:, None], strict=True)
    return np.concatenate([jax.jit(forecast.looseness)(model, *row, threat) for row in rows])


def test_on_a_linear_model_it_is_near_the_closed_form():
    w, x = uniform(200, 2) - 0.5, uniform(4, 200)
    exact = 0.01 * np.abs(w[:, 0] - w[:, 1]).sum() / np.abs(x @ (w[:, 0] - w[:, 1]))
    ratio = looseness(linear(w, [0, 0]), x, jrb.Linf(0.01, None)) / exact
    assert (ratio > 0.3).all()
    assert (ratio < 3).all()


@pytest.mark.parametrize("threat", [jrb.Linf(0.02), jrb.L2(0.1), jrb.L1(0.2)], ids=repr)
def test_what_bounds_prove_is_not_forecast_to_be_hopeless(threat):
    model, x = mlp([20, 32, 32, 32, 3]), uniform(24, 20)
    proved = jrb.certify.bounds(model, x, labels_of(model, x), threat, "crown").certified
    assert 0 < proved.sum() < 24
    assert looseness(model, x, threat)[proved].max() < 10


def test_it_follows_max_pooling():
    model = jrb.as_model(lambda x: 0.9 - x.reshape(len(x), 2, 2).max(axis=2).sum(axis=1))
    assert looseness(model, np.float32([[0.4, 0.1, 0.1, 0.4]]), jrb.Linf(0.025)) <= 0.51


def test_depth_makes_it_hopeless():
    assert looseness(mlp([20, *[64] * 10, 3]), uniform(2, 20), jrb.Linf(0.1)).min() > 1000
