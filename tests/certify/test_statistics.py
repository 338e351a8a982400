import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

from jaxrobust.certify import cc_cert, statistics


@pytest.mark.parametrize("risk", [1e-4, 1e-3, 1e-2, 0.1])
def test_the_fixed_bound_is_too_low_no_more_often_than_alpha(risk):
    counts = np.arange(6001)
    too_low = statistics.clopper_pearson(counts, 6000, 1e-3) < risk
    assert stats.binom.pmf(counts[too_low], 6000, risk).sum() <= 1e-3
    bound = statistics.clopper_pearson(7, 6000, 1e-3)
    assert stats.binom.cdf(7, 6000, bound) == pytest.approx(1e-3)


@pytest.mark.parametrize("risk", [1e-4, 1e-3, 1e-2, 0.1])
def test_the_sequential_test_errs_no_more_often_than_alpha(risk):
    """Exactly: the chance of each count of failures, at a true risk equal to the one tested."""
    alpha, stride, counts = 0.01, round(0.1 / risk), np.arange(150)
    step = stats.binom.pmf(counts, stride, risk)
    for side in 0, 1:
        alive, wrong = np.float64(counts == 0), 0
        for samples in range(stride, 600 * stride, stride):
            alive = np.convolve(alive, step)[:150]
            evidence = statistics.sequential_evidence(np.minimum(counts, samples), samples, risk)
            stops = evidence[side] >= -np.log(alpha)
            wrong, alive = wrong + alive[stops].sum(), alive * ~stops
        assert 0 < wrong <= alpha


def test_sequential_evidence_is_the_mean_likelihood_ratio():
    def ratio(p):
        return (p / 0.05) ** 3 * ((1 - p) / 0.95) ** 197

    below, above = np.exp(statistics.sequential_evidence(3, 200, 0.05))
    assert below == pytest.approx(integrate.quad(ratio, 0, 0.05)[0] / 0.05 / 2)
    assert above == pytest.approx(integrate.quad(ratio, 0.05, 1)[0] / 0.95)


def test_samples_needed():
    assert statistics.samples_needed(0.01, 1e-3) == 688
    assert (
        statistics.clopper_pearson(0, 688, 1e-3) < 0.01 < statistics.clopper_pearson(0, 687, 1e-3)
    )
    assert statistics.sequential_samples_needed(0.01, 1e-3) == 744


@pytest.mark.parametrize(("largest", "gap"), [(0.01, 0.05), (0.3, 0.29), (0.3, 0.301), (1, 0.1)])
def test_cc_cert_agrees_with_direct_high_precision(largest, gap):
    z, grid = np.random.default_rng(0).random((3, 20)) ** 6 * largest, np.logspace(-4, 4, 25)
    with mpmath.workdps(50):
        chernoff = [
            min(
                mpmath.fsum(mpmath.exp(t * (mpmath.mpf(v) - gap)) for v in batch) / 20 for t in grid
            )
            for batch in z
        ]
        expected = float(min(1, max(chernoff) / 0.9))
    assert cc_cert.estimate(z, gap, 0.9, grid) == pytest.approx(expected, rel=1e-10, abs=0)


def test_the_gap_lemma_is_strict():
    assert not cc_cert.keeps_prediction([0.25, 0.75], [0.5, 0.5])
    assert cc_cert.estimate(np.zeros((2, 5)), 0.0) == 1
    p, q = np.random.default_rng(0).dirichlet([1, 1, 1], (2, 5000))
    kept = cc_cert.keeps_prediction(p, q)
    assert kept.any()
    assert (p.argmax(axis=1) == q.argmax(axis=1))[kept].all()


def test_error_probabilities():
    assert cc_cert.theorem_error(100, 10, 0.9, 1.0) == pytest.approx(2**-10)
    assert cc_cert.error_level(1e-4) == pytest.approx((1 - 1e-4) ** 1000)
    rng = np.random.default_rng(0)
    runs = [
        cc_cert.estimate(rng.random((10, 100)) < 1e-3, 0.999, t_grid=[1e4]) for _ in range(2000)
    ]
    assert np.mean(np.array(runs) < 1e-3) == pytest.approx(cc_cert.error_level(1e-3), abs=0.04)
