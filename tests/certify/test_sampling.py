import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from toys import linear

import jaxrobust as jrb
from jaxrobust import certify
from jaxrobust import transforms as tf

# Class 1 while the first feature is positive. Under SHIFT, `inputs(r)` fails with probability r.
MODEL, SHIFT = linear([[5], [0]], [0]), tf.Brightness(-1, 0, bounds=None)


def inputs(*risks):
    return np.float32([[1 - risk, 0] for risk in risks])


def test_bounds_cover_known_risks_and_are_tight():
    risks = np.array([1e-4, 1e-3, 1e-2, 0.1, 0.6])
    c = certify.monte_carlo(MODEL, inputs(*risks), SHIFT, samples=20_001)
    assert ((risks < c.risk_bound) & (c.risk_bound < risks + 7 * np.sqrt(risks / 2e4) + 4e-4)).all()
    np.testing.assert_allclose(
        c.risk_bound, stats.beta.ppf(0.999, c.failures + 1, 20_001 - c.failures)
    )
    assert c.certified_accuracy([0, 1, 1, 1, 1], [0.005, 0.05]).tolist() == [0.2, 0.4]
    assert "99.9% for each input" in c.promise
    assert "added brightness uniform in [-1, 0]" in c.promise


def test_verdicts_are_wrong_no_more_often_than_alpha():
    x, most = inputs(*[0.1] * 400), stats.binom.ppf(0.999, 400, 0.1)
    fixed = certify.monte_carlo(MODEL, x, SHIFT, 200, 0.1, t_grid=[1], batch_size=4096)
    assert 0 < fixed.certified(0.1).sum() <= most
    tested = certify.sequential(MODEL, x, SHIFT, 0.1, 0.1, max_samples=500, batch_size=4096)
    assert 0 < tested.certified.sum() <= most
    assert tested.refuted.sum() <= most


def test_both_figures_come_from_the_same_fresh_samples_whatever_the_batch():
    x, key = inputs(0.3, 0.02), jax.random.fold_in(jax.random.key(7), 1)
    drawn = jax.vmap(lambda i: SHIFT(jax.random.fold_in(key, i), x[1]))(jnp.arange(250))
    p, clean = (special.softmax(np.float64(MODEL(v)), axis=1) for v in (drawn, x[1:]))
    z = np.abs(p - clean).max(axis=1)[:210].reshape(3, 70)
    expected = certify.cc_cert.estimate(z, abs(clean[0, 1] - 0.5), 0.8)
    for batch_size in 1, 100:
        c = certify.monte_carlo(
            MODEL, x, SHIFT, 250, seed=7, n=70, k=3, delta=0.8, batch_size=batch_size
        )
        assert c.failures[1] == (p[:, 1] <= 0.5).sum()
        assert c.cc_cert_estimate[1] == pytest.approx(expected)
    assert expected < 1


def test_sequential_stops_early_and_spends_nothing_on_decided_inputs():
    seen = []

    def watched(x):
        jax.debug.callback(lambda x: seen.extend(np.array(x[:, 1])), x)
        return MODEL(x)

    def shift_first(key, x):
        return x.at[0].set(SHIFT(key, x[0]))

    x = inputs(0, 0.5, 0.01)
    x[:, 1] = 0, 1, 2
    c = certify.sequential(watched, x, shift_first, max_samples=3000)
    assert [c.certified.tolist(), c.refuted.tolist()] == [
        [True, False, False],
        [False, True, False],
    ]
    assert c.samples.tolist() == [752, 16, 3000]
    spent = np.bincount(np.int32(seen))
    assert (spent[:2] < c.samples[:2] + 80).all()
    assert 0 <= spent.sum() - c.forward_passes <= 10


def test_simultaneous_verdicts_share_alpha():
    c = certify.monte_carlo(MODEL, inputs(*[0] * 10), SHIFT, 1000, simultaneous=True)
    np.testing.assert_allclose(c.risk_bound, 1 - 1e-4 ** (1 / 1000))
    assert "all inputs at once" in c.promise


def test_ties_and_nan_never_certify():
    def model(x):
        score = jnp.where(jnp.abs(x[:, 0] - 4) < 1, jnp.nan, jnp.where(x[:, 1] < -5, 0.0, -1.0))
        return jnp.stack([0 * score, score], axis=1)

    # Fine; NaN when clean; NaN when shifted; tied when clean; tied when shifted.
    x = np.float32([[9, 9], [4.5, 9], [5.01, 9], [9, -9], [9, -4.99]])
    fixed = certify.monte_carlo(model, x, SHIFT, 1000)
    assert fixed.certified(0.01).tolist() == [True, False, False, False, False]
    assert fixed.cc_cert_estimate[1:].tolist() == [1] * 4
    assert certify.sequential(model, x, SHIFT).certified.tolist() == [True] + [False] * 4
    assert certify.smoothing(model, x, 0.1, 500).prediction[[0, 1, 3]].tolist() == [0, -1, -1]
    assert certify.smoothed_predict(model, x, 0.1)[[0, 1, 3]].tolist() == [0, -1, -1]


def test_smoothing_radius_approaches_the_true_distance_from_below():
    w, distance = np.float32([3, 4]), np.linspace(-0.5, 0.5, 20)
    model, x = linear(w[:, None], [0]), np.outer(distance, w / 5)
    shortfall = []
    for samples in 200, 2000, 40_000:
        c = certify.smoothing(model, x, 0.25, samples, batch_size=4096)
        assert (c.radius > np.abs(distance)).sum() <= stats.binom.ppf(0.999, 20, c.alpha)
        assert (c.prediction == (distance > 0))[c.radius > 0].all()
        shortfall.append(np.mean(np.abs(distance) - c.radius))
    assert shortfall[0] > 2 * shortfall[1] > 4 * shortfall[2]
    assert shortfall[2] < 0.01
    assert c.certified_accuracy(distance > 0, 0.26) == 0.5
    loose = certify.smoothing(model, x[[14] * 400], 0.25, 300, alpha=0.1, batch_size=4096)
    assert 0 < (loose.radius > distance[14]).sum() <= stats.binom.ppf(0.999, 400, 0.1)


def test_smoothing_abstains_on_the_boundary():
    x = np.float32([[0, 0], [1, 0], [-1, 0]])
    assert certify.smoothed_predict(MODEL, x).tolist() == [-1, 1, 0]
    assert certify.smoothing(MODEL, x, samples=500).prediction.tolist() == [-1, 1, 0]


def test_grid_accuracy_needs_every_point_and_the_clean_input():
    x = np.float32([[1.1, 0], [0.99, 0], [-0.1, 0], [2, 0]])
    assert certify.empirical_robust_accuracy(MODEL, x, [1, 1, 0, 0], SHIFT, 3) == 0.5
    assert (
        certify.empirical_robust_accuracy(MODEL, x, [0, 0, 1, 0], tf.Brightness(1, 2, bounds=None))
        == 0
    )


def test_new_parameters_weights_and_counts_compile_nothing(compilations):
    certify.monte_carlo(MODEL, inputs(0, 0), SHIFT, 100)
    other = linear([[1], [2]], [0])
    with compilations() as seen:
        certify.monte_carlo(other, inputs(0, 0), tf.Brightness(0.3), 777, seed=1)
        certify.sequential(other, inputs(0, 0), SHIFT)
    assert seen == []


X, RNG = inputs(0.1), np.random.default_rng(0)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: certify.monte_carlo(MODEL, X, SHIFT, 500, risk=0.01), "at least 688"),
        (lambda: certify.monte_carlo(MODEL, X, SHIFT, 500).certified(0.01), "at least 688"),
        (lambda: certify.monte_carlo(MODEL, X, SHIFT, 500, n=100), "needs 1000 samples"),
        (lambda: certify.sequential(MODEL, X, SHIFT, max_samples=700), "at least 744"),
        (lambda: certify.smoothing(MODEL, X, samples=9), "at least 10"),
        (lambda: certify.smoothed_predict(MODEL, X, samples=10), "at least 11"),
        (lambda: certify.smoothing(MODEL, X, sigma=0), "sigma"),
        (lambda: certify.monte_carlo(MODEL, X, SHIFT, alpha=1), "alpha"),
        (lambda: certify.monte_carlo(MODEL, X * 255, tf.Brightness(0.1)), "outside the bounds"),
        (lambda: certify.monte_carlo(MODEL, X, tf.Rotation), "expected a transformation"),
        (lambda: certify.monte_carlo(MODEL, X, lambda key, x: x + RNG.normal()), "from its key"),
    ],
)
def test_bad_requests_are_refused(attempt, cause):
    with pytest.raises(jrb.InputError, match=cause):
        attempt()
