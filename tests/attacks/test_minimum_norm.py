import numpy as np
import pytest
from toys import NORMS, labels_of, linear, uniform

import jaxrobust as jrb
from jaxrobust import attacks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

X = uniform(32, 30)


def linear_problem(classes, threat, scale=1.0):
    """A model, its labels, and each example's exact distance to the nearest other class."""
    rng = np.random.default_rng(classes)
    w = rng.normal(size=(30, classes)) * rng.uniform(0.5, 2, classes) * scale
    model = linear(w, -0.5 * w.sum(axis=0))
    logits, y = (X - 0.5) @ w, labels_of(model, X)
    gaps = logits.max(axis=1, keepdims=True) - logits
    slopes = np.linalg.norm(w.T[y][:, :, None] - w, threat.dual_order, axis=1)
    return model, y, np.divide(gaps, slopes, out=gaps + np.inf, where=slopes > 0).min(axis=1)


@pytest.mark.parametrize(
    ("attack", "norm", "classes"),
    [
        *[(attacks.FMN(), norm, classes) for norm in NORMS for classes in (2, 10)],
        *[(attacks.FirstSuccess(), norm, 2) for norm in NORMS],
        *[(attacks.FAB(), norm, 10) for norm in NORMS],
        (attacks.LBFGS(), jrb.L2, 2),
        (attacks.LBFGS(), jrb.L2, 10),
    ],
)
def test_within_one_percent_of_the_exact_distance_on_linear_models(attack, norm, classes):
    threat = norm(bounds=None)
    for scale in 1e-3, 1, 1e3:
        model, y, exact = linear_problem(classes, threat, scale)
        for target in (None, 1 - y) if classes == 2 else (None,):
            ratio = jrb.run_attack(model, X, y, threat, attack, target).distance / exact
            assert ratio.min() >= 1 - 1e-5
            assert ratio.max() <= 1.01


@pytest.mark.parametrize("attack", [attacks.FMN(), attacks.LBFGS(), attacks.FirstSuccess()])
def test_examples_stay_adversarial_in_another_batch(attack, digit_net, digits):
    x, y = digits[0][:64], digits[1][:64]
    result = jrb.run_attack(digit_net, x, y, jrb.L2(), attack)
    assert result.success.all()
    for batch_size in 1, 5:
        assert jrb.accuracy(digit_net, result.x_adv, y, batch_size=batch_size) == 0


def test_eps_is_a_cap():
    model, y, exact = linear_problem(2, jrb.L2())
    cap = exact * np.where(np.arange(32) % 2, 1.05, 0.95)
    result = jrb.run_attack(model, X, y, jrb.L2(cap, None), attacks.FMN())
    np.testing.assert_allclose(result.distance, np.where(cap > exact, exact, np.inf), rtol=0.01)
