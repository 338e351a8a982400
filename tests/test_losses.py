import jax
import numpy as np
import pytest
from scipy import special

import jaxrobust as jrb
from jaxrobust import losses

LOGITS = np.float32(np.random.default_rng(0).normal(size=(5, 4)) * 3)
LABELS = np.array([0, 3, 1, 2, 0])


def test_values_match_their_definitions():
    p = special.softmax(np.float64(LOGITS), axis=1)
    own = p[range(5), LABELS]
    np.testing.assert_allclose(losses.cross_entropy(LOGITS, LABELS), -np.log(own), rtol=1e-5)
    np.testing.assert_allclose(losses.log_odds(LOGITS, LABELS), -special.logit(own), rtol=1e-4)
    divergence = special.rel_entr(p, p[::-1]).sum(axis=1)
    np.testing.assert_allclose(losses.kl_divergence(LOGITS, LOGITS[::-1]), divergence, rtol=1e-4)
    assert losses.margin(np.float32([[1, 5, 2], [1, 5, 2]]), np.array([1, 2])).tolist() == [-3, 3]


def test_log_odds_keeps_its_gradient_where_cross_entropy_underflows():
    logits, label = np.float32([[200, -200]]), np.array([0])
    assert not jax.grad(lambda z: losses.cross_entropy(z, label)[0])(logits).any()
    assert jax.grad(lambda z: losses.log_odds(z, label)[0])(logits).tolist() == [[-1, 1]]


def test_kl_is_finite_for_extreme_logits_and_zero_probabilities():
    for reference in ([[200, -200]], [[0, -np.inf]]):
        value, gradients = jax.value_and_grad(lambda *z: losses.kl_divergence(*z)[0], (0, 1))(
            np.float32(reference), np.float32([[-200, 200]])
        )
        assert value == 400
        assert np.isfinite(gradients).all()


def test_dlr_follows_its_formula():
    logits, y = np.float32([[1, 6, 4, 2, 0]]), np.array([1])
    assert jrb.losses.dlr(logits, y)[0] == pytest.approx(-(6 - 4) / (6 - 2))
    assert jrb.losses.targeted_dlr(logits, y, np.array([4]))[0] == pytest.approx(-6 / (6 - 1.5))
