import numpy as np
import pytest
from toys import linear, uniform

import jaxrobust as jrb
from jaxrobust import attacks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]


@pytest.mark.parametrize("classes", [2, 1000])
def test_autoattack_is_exact_on_linear_models_at_a_cost_set_by_its_targets(classes):
    w, x = np.random.default_rng(0).normal(size=(30, classes)), uniform(16, 30) - 0.5
    model, logits = linear(w, np.zeros(classes)), x @ w
    y = logits.argmax(axis=1)
    slopes = np.abs(w.T[y][:, :, None] - w).sum(axis=1)
    gaps = logits.max(axis=1, keepdims=True) - logits
    exact = np.divide(gaps, slopes, out=gaps + np.inf, where=slopes > 0).min(axis=1)
    eps = exact * np.where(np.arange(16) % 2, 1.01, 0.99)
    result = jrb.run_attack(model, x, y, jrb.Linf(eps, None), attacks.AutoAttack(queries=100))
    np.testing.assert_array_equal(result.success, eps > exact)
    assert result.queries.max() == 101 + min(9, classes - 1) * (101 + 201) + 100
