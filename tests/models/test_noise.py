"""Models that draw noise. On a linear model with Gaussian noise every chance has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust import attacks

pytestmark = pytest.mark.usefixtures("compile_quickly")

SIGMA, EPS = 0.1, 0.1
X = np.float32(np.linspace(0.3, 0.95, 64)[:, None] * np.ones(4))
Y = np.ones(len(X), int)


def score(key, x):
    """Its noise has a deviation of SIGMA."""
    return (x + 2 * SIGMA * jax.random.normal(key, x.shape)).mean(axis=1) - 0.5


def one_draw_for_the_batch(key, x):
    return x.mean(axis=1) - 0.5 + SIGMA * jax.random.normal(key)


def ends_in_softmax(key, x):
    return jax.nn.softmax(1e4 * score(key, jnp.round(255 * x) / 255)[:, None] * jnp.arange(2))


def error_rate(x):
    return stats.norm.cdf((0.5 - x.mean(axis=1)) / SIGMA)


def check_verdicts(broken, risk=0.5):
    worst = error_rate(X - EPS)
    assert not broken[worst <= risk].any()
    assert broken[worst > risk + 0.07].all()


@pytest.mark.parametrize(
    ("fn", "risk"),
    [
        (score, 0.5),
        pytest.param(score, 0.05, marks=pytest.mark.slow),
        pytest.param(one_draw_for_the_batch, 0.5, marks=pytest.mark.slow),
        pytest.param(ends_in_softmax, 0.5, marks=pytest.mark.slow),
    ],
)
def test_verdicts_follow_the_true_error_rate(fn, risk):
    result = jrb.run_attack(jrb.randomized(fn, risk=risk), X, Y, jrb.Linf(EPS), attacks.PGD(5))
    check_verdicts(result.success, risk)
    assert result.alpha == 1e-3
    assert "99.9% confidence" in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("by_vote", [False, True])
def test_at_the_very_threshold_verdicts_are_wrong_no_more_often_than_alpha(by_vote):
    plain, count, alpha = linear(np.ones((4, 1)), [-2]), 1000, 0.2
    model = (
        jrb.smoothed(plain, SIGMA, alpha=alpha) if by_vote else jrb.randomized(score, alpha=alpha)
    )
    x, threat = np.full((count, 4), 0.625, np.float32), jrb.Linf(0.125)
    result = jrb.run_attack(model, x, np.ones(count), threat, attacks.FGSM())
    np.testing.assert_array_equal(result.x_adv[result.distance > 0], 0.5)
    # Half of alpha is for the clean input. Some must be wrong, or the test would show nothing.
    assert 0 < result.success.sum() <= stats.binom.ppf(0.999, count, alpha / 2)


@pytest.mark.slow
def test_the_audit_is_statistical_certifies_nothing_and_resumes(tmp_path):
    how = {"effort": "quick", "checkpoint": tmp_path / "progress"}
    result = jrb.audit(jrb.randomized(score), X, Y, jrb.Linf(EPS), **how)
    check_verdicts(~result.undecided)
    assert not result.certified.any()
    assert not result.misclassified[error_rate(X) <= 0.5].any()
    assert result.misclassified[error_rate(X) > 0.57].all()
    assert "in at least 50% of draws" in result.headline()
    assert result.summary()["alpha"] == 1e-3
    again = jrb.audit(jrb.randomized(score), X, Y, jrb.Linf(EPS), resume=True, **how)
    np.testing.assert_array_equal(again.verdicts, result.verdicts)
    with pytest.raises(jrb.InputError, match="different model"):
        jrb.audit(jrb.randomized(score, risk=0.4), X, Y, jrb.Linf(EPS), resume=True, **how)


@pytest.mark.slow
def test_no_attack_succeeds_inside_a_smoothed_classifiers_radius_and_many_do_beyond():
    plain, x = linear(np.ones((6, 1)), [-3]), uniform(64, 6)
    proof = jrb.certify.smoothing(plain, x, 0.25, 4000)
    x, y, radius = (a[proof.radius > 0] for a in (x, proof.prediction, proof.radius))
    inside, beyond = (
        jrb.run_attack(jrb.smoothed(plain, 0.25), x, y, jrb.L2(eps, None)).success
        for eps in (radius, 1.5 * radius + 0.15)
    )
    assert not inside.any()
    assert beyond.mean() > 0.9


@pytest.mark.slow
def test_a_vote_differs_from_one_draw_where_the_label_leads_with_under_half():
    plain, x = linear(np.eye(4), [0.06, 0, 0, 0]), np.full((8, 4), 0.5, np.float32)
    once = jrb.randomized(lambda key, x: plain(x + SIGMA * jax.random.normal(key, x.shape)))
    shares = jrb.predict(once, x)
    assert 0.3 < shares[0, 0] < 0.5
    for model, is_broken in (once, True), (jrb.smoothed(plain, SIGMA), False):
        found = jrb.run_attack(model, x, np.zeros(8), jrb.Linf(0), attacks.FGSM())
        assert (found.success == is_broken).all()


@pytest.mark.slow
def test_outcomes_do_not_depend_on_the_batch_and_work_under_jit_and_wrappers():
    model, threat = jrb.with_normalization(jrb.randomized(score), 0, 1), jrb.L0(1)
    attack = attacks.SparsePGD(2)
    whole = jrb.run_attack(model, X, Y, threat, attack)
    in_parts = jrb.run_attack(model, X, Y, threat, attack, batch_size=8)
    pure = jax.jit(lambda x: attack(model, x, Y, threat))(X)
    for other in in_parts, pure:
        np.testing.assert_array_equal(other.success, whole.success)
    worst = error_rate(X * [0, 1, 1, 1])
    assert whole.success[worst > 0.57].all()
    assert not whole.success[worst <= 0.5].any()


def loud_minority(key, x):
    return jnp.where(jax.random.uniform(key) < 0.2, 20 * (1 - x[:, 0]), x[:, 0] - 0.3)


def often_no_number(key, x):
    return 3 - jnp.sqrt(x[:, 0] - 0.3 + 0.05 * jax.random.normal(key))


@pytest.mark.slow
@pytest.mark.parametrize("fn", [loud_minority, often_no_number])
def test_draws_that_spoil_a_plain_mean_do_not_protect_a_model(fn):
    x = np.full((16, 1), 0.5, np.float32)
    result = jrb.audit(jrb.randomized(fn), x, np.ones(16), jrb.Linf(0.3), effort="quick")
    # All can be broken. For a few, half of the search's eight draws mislead it.
    assert result.broken.sum() >= 12


def test_predictions_are_shares_of_votes():
    shares = jrb.predict(jrb.randomized(score), X)
    np.testing.assert_allclose(shares[:, 0], error_rate(X), atol=0.1)
    assert jrb.accuracy(jrb.randomized(score), X[-30:], Y[-30:]) == 1


def by_numpy(key, x):
    return x + np.random.default_rng().normal(size=4)


def noisy_probability(key, x):
    return jax.nn.sigmoid(x.sum(axis=1)) + 0.01 * jax.random.normal(key)


NOISY = jrb.randomized(score)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrb.certify.bounds(NOISY, X, Y, jrb.Linf(0)), "'drawing noise'"),
        (lambda: jrb.certify.verify(NOISY, X, Y, jrb.Linf(0)), "'drawing noise'"),
        (lambda: jrb.certify.bounds(lambda x: NOISY(x), X, Y, jrb.Linf(0)), "draws noise"),
        (lambda: jrb.certify.smoothing(NOISY, X), "draws noise"),
        (lambda: jrb.run_attack(NOISY, X, Y, jrb.L2(), attacks.FMN()), "cannot serve a model"),
        (lambda: jrb.predict(jrb.randomized(by_numpy), X), "all its randomness from its key"),
        (lambda: jrb.predict(jrb.randomized(lambda x: x), X), "the model fails"),
        (lambda: jrb.predict(jrb.randomized(noisy_probability), X), "probability with noise"),
        (lambda: jrb.smoothed(NOISY, 0.1), "already draws noise"),
        (lambda: jrb.randomized(score, alpha=0), "alpha must lie"),
        (lambda: jrb.randomized(mlp([4, 2])), "fn.key, x."),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jrb.InputError, match=message):
        call()
