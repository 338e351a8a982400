import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special
from toys import NORMS, uniform

import jaxrobust as jrb
from jaxrobust.training import TRADES, FastAdversarial, RobustLogistic, SaddlePoint

pytestmark = pytest.mark.usefixtures("compile_quickly")

X, Y = uniform(8, 3), np.arange(8) % 2
NET = jrb.nets.LogisticRegression((3,), 2, rngs=nnx.Rngs(3))
W, KEY = np.asarray(NET.output.kernel[:, 0]), jax.random.key(0)


@pytest.mark.parametrize("norm", NORMS)
def test_closed_form_equals_the_brute_force_worst_case_for_both_labels(norm):
    threat, sign = norm(0.4, None), 2 * Y - 1
    grid = np.array(list(itertools.product(np.linspace(-1, 1, 41), repeat=3)))
    grid = grid[grid.any(axis=1)]
    sphere = 0.4 * grid / np.linalg.norm(grid, threat.order, axis=1, keepdims=True)
    brute = np.logaddexp(0, -sign[:, None] * ((X[:, None] + sphere) @ W + 0.3)).max(axis=1)
    for labels in Y, sign:
        closed = jrb.linear.robust_logistic_loss(W, 0.3, X, labels, threat)
        np.testing.assert_allclose(closed, brute, rtol=3e-4)
        worst = jrb.linear.worst_case(W, X, labels, threat)
        np.testing.assert_allclose(closed, np.logaddexp(0, -sign * (worst @ W + 0.3)), rtol=1e-5)
    at_zero = jax.grad(lambda w: jrb.linear.robust_logistic_loss(w, 0, X, Y, threat).sum())(0 * W)
    assert np.isfinite(at_zero).all()


@pytest.mark.parametrize("norm", NORMS)
def test_closed_form_training_matches_pgd_training(norm):
    threat = norm(0.05, None)
    x = uniform(64, 3)
    y = x @ [3, -2, 1] > 1
    closed, attacked = (
        jrb.train(NET, x, y, objective, epochs=30, learning_rate=0.05).output.kernel[...]
        for objective in (RobustLogistic(threat), SaddlePoint(threat, jrb.attacks.PGD(20)))
    )
    np.testing.assert_allclose(closed, attacked, atol=2e-3)


def test_trades_adds_the_divergence_at_a_corner_of_the_ball():
    loss = TRADES(jrb.Linf(0.3, None), beta=2.0)(NET, X, Y, KEY, 1.0)
    p = special.expit(X @ W)
    corners = special.expit(X @ W + np.array([[-0.3], [0.3]]) * np.abs(W).sum())
    divergences = special.rel_entr(p, corners) + special.rel_entr(1 - p, 1 - corners)
    expected = -np.log(np.where(Y, p, 1 - p)) + 2 * divergences
    assert np.abs(loss - expected).min(axis=0).max() < 1e-5


def test_fast_training_steps_at_least_a_quarter_of_the_way():
    loss = FastAdversarial(jrb.Linf(0.4, None))(NET, X, Y, KEY, 1.0)
    least, most = (
        jrb.linear.robust_logistic_loss(W, 0, X, Y, jrb.Linf(eps, None)) for eps in (0.1, 0.4)
    )
    assert ((least <= loss) & (loss <= most + 1e-6)).all()
    assert (loss < most - 1e-3).any()


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (TRADES(jrb.Linf(0.1), jrb.attacks.FGSM()), "random start"),
        (TRADES(jrb.Linf(0.1), beta=-1), "beta"),
        (RobustLogistic(jrb.Linf(0.1)), "two classes"),
    ],
)
def test_bad_objectives(objective, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.train(jrb.nets.LogisticRegression((3,), 3, rngs=nnx.Rngs(0)), X, Y, objective)
