import jax
import numpy as np
import pytest
from scipy import optimize, stats
from toys import NORMS, best_gain, lengths, uniform

import jaxrobust as jrb

pytestmark = pytest.mark.usefixtures("compile_quickly")

RNG = np.random.default_rng(0)
WISHES = np.float32(
    [
        *RNG.normal(size=(12, 6)),
        [0.5, 0.5, -0.5, 0.5, -0.5, 0.5],
        [0, 0, 0.9, 0, -0.9, 0],
        [30, 1e-3, 0, -1e-3, 0, 0],
        [0] * 6,
        [0.01] * 6,
    ]
)
X = np.float32(np.clip(RNG.uniform(-0.3, 1.3, WISHES.shape), 0, 1))


def qp_projection(threat, wish, x):
    room = np.minimum(np.where(wish > 0, threat.upper - x, x - threat.lower), threat.eps)
    size, eps, p = np.abs(np.float64(wish)), float(threat.eps), threat.order
    ball = [] if p == np.inf else {"type": "ineq", "fun": lambda m: eps**p - np.sum(m**p)}
    solved = optimize.minimize(
        lambda m: (m @ m / 2 - m @ size, m - size),
        0 * size,
        jac=True,
        bounds=[(0, float(r)) for r in room],
        constraints=ball,
        method="SLSQP",
        tol=1e-13,
    )
    return x + np.sign(wish) * solved.x


@pytest.mark.parametrize("bounds", [(0, 1), None, (np.linspace(-0.2, 0, 6), None)])
@pytest.mark.parametrize("norm", NORMS)
def test_projection_and_extreme_point_agree_with_general_solvers(norm, bounds):
    threat = norm(0.7, bounds)
    expected = [qp_projection(threat, wish, x) for wish, x in zip(WISHES, X, strict=True)]
    np.testing.assert_allclose(threat.project(X + WISHES, X), expected, atol=2e-5)
    delta = np.asarray(threat.extreme(WISHES, X)) - X
    gains = [best_gain(threat, wish, x) for wish, x in zip(WISHES, X, strict=True)]
    np.testing.assert_allclose((delta * WISHES).sum(axis=1), gains, rtol=1e-5, atol=1e-6)
    assert (lengths(threat, delta) <= 0.7 * (1 + 1e-6)).all()


@pytest.mark.parametrize("norm", NORMS)
def test_the_shortest_step_undoes_the_extreme_point(norm):
    threat = norm(0.3)
    best = np.asarray(threat.extreme(WISHES, X)) - X
    gains = (best * WISHES).sum(axis=1)
    step = threat.shortest_step(X, -WISHES, -gains)
    np.testing.assert_allclose((step * WISHES).sum(axis=1), gains, rtol=1e-4, atol=1e-6)
    assert (lengths(threat, step) <= lengths(threat, best) + 1e-3).all()
    too_far = X + threat.shortest_step(X, WISHES, gains + 1e3)
    np.testing.assert_allclose(too_far, np.where(WISHES == 0, X, WISHES > 0), atol=1e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_each_example_has_its_own_eps_and_zero_and_infinity_work(norm):
    x, far = uniform(3, 6), uniform(3, 6, seed=1) * 4 - 2
    threat = norm([0, 0.2, np.inf])
    projected = np.asarray(jax.jit(norm.project)(threat, far, x))
    np.testing.assert_array_equal(projected[0], x[0])
    assert lengths(threat, projected - x)[1] == pytest.approx(0.2, rel=1e-5)
    np.testing.assert_allclose(projected[2], far[2].clip(0, 1), atol=1e-6)


@pytest.mark.parametrize("norm", NORMS)
def test_rounding_and_huge_steps_never_leave_the_ball(norm):
    x, threat = 1000 + uniform(3, 6), norm(1e-3, None)
    far = x + np.float32([[1], [1e8], [1e30]]) * uniform(3, 6, seed=1)
    distance = lengths(threat, np.float64(threat.project(far, x)) - x)
    assert (distance <= 1e-3 * (1 + 1e-6)).all()
    assert (distance > 5e-4).all()


@pytest.mark.parametrize("norm", NORMS)
def test_samples_are_uniform_in_the_ball(norm):
    threat, x = norm(2, None), np.zeros((4000, 3), np.float32)
    drawn = np.asarray(threat.sample(jax.random.split(jax.random.key(0), len(x)), x))
    assert stats.kstest((lengths(threat, drawn) / 2) ** 3, "uniform").pvalue > 0.01
    assert np.abs(drawn.mean(axis=0)).max() < 0.08


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((-0.1,), "eps must be zero or positive, got -0.1"),
        ((np.nan,), "eps must be zero or positive"),
        (("big",), "eps must be numeric"),
        ((0.1, (np.zeros(2), np.ones(3))), "bounds have shapes"),
        ((0.1, (1, 0)), "lower <= upper"),
        ((0.1, 1.0), "must be a pair"),
    ],
)
def test_bad_threats_are_refused(arguments, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.Linf(*arguments)
