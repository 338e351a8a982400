import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import NORMS, best_gain, labels_of, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust import attacks

pytestmark = pytest.mark.usefixtures("compile_quickly")

X = np.clip(uniform(8, 40) * 1.6 - 0.3, 0, 1)
W = np.random.default_rng(1).normal(size=40)
Y = np.zeros(8, int)
CONFIDENT = linear(W[:, None], [-200])


@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("bounds", [None, (0, 1)])
@pytest.mark.parametrize(("norm", "eps"), list(zip(NORMS, [0.2, 1.5, 3], strict=True)))
def test_reaches_the_optimum_of_a_linear_model(norm, eps, bounds, target):
    threat = norm(eps, bounds)
    result = jrb.run_attack(CONFIDENT, X, Y, threat, attacks.PGD(), target)
    closed_form = eps * np.linalg.norm(W, threat.dual_order)
    expected = [best_gain(threat, W, x) if bounds else closed_form for x in X]
    np.testing.assert_allclose((result.x_adv - X) @ W, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("attack", "threat", "delta"),
    [
        (attacks.FGSM(), jrb.Linf(0.1), 0.1 * np.sign(W)),
        (attacks.IterativeSign(4), jrb.Linf(0.1), 0.1 * np.sign(W)),
        (attacks.IterativeSign(3, step_size=0.01), jrb.Linf(0.1), 0.03 * np.sign(W)),
        (attacks.IterativeSign(4), jrb.L2(0.5, None), 0.5 * np.sign(W) / 40**0.5),
        (attacks.FastGradient(), jrb.L2(0.5, None), 0.5 * W / np.linalg.norm(W)),
    ],
)
def test_presets_follow_their_formulas(attack, threat, delta):
    result = attack(CONFIDENT, X, Y, threat)
    np.testing.assert_allclose(result.x_adv, threat.clip(X + delta), atol=1e-6)


def test_a_loss_of_the_users_own_is_ascended():
    attack = attacks.PGD(5, loss=lambda logits, labels: -logits[:, 1])
    result = attack(CONFIDENT, X, Y, jrb.Linf(0.1, None))
    np.testing.assert_allclose(result.x_adv, X - 0.1 * np.sign(W), atol=1e-6)
    with pytest.raises(jrb.InputError, match="one value per example"):
        attacks.PGD(loss=lambda logits, labels: logits.sum())(CONFIDENT, X, Y, jrb.Linf(0.1))


def test_restarts_keep_the_best():
    model = jrb.as_model(lambda x: jnp.sin(40 * x).sum(axis=1) - 50)
    few, many = (
        model(attacks.PGD(3, restarts=n, step_size=0.01)(model, X, Y, jrb.Linf(0.3)).x_adv)[:, 1]
        for n in (1, 6)
    )
    assert (many >= few - 1e-4).all()
    assert (many > few + 0.1).any()


def test_nan_logits_and_bad_values_under_jit_never_pass_as_robust():
    attack = jax.jit(attacks.FGSM().__call__)
    assert attack(linear(W[:, None] * np.nan, [0]), X, Y, jrb.Linf(0.1)).success.all()
    result = attack(CONFIDENT, X + (np.arange(8) == 2)[:, None], Y, jrb.Linf(0.1))
    np.testing.assert_array_equal(result.success, np.arange(8) == 2)
    assert np.isnan(result.x_adv[2]).all()


def test_draws_follow_the_seed_and_not_the_batch_size():
    model, attack = mlp([40, 3]), attacks.PGD(1, step_size=1e-3)
    problem = model, X, labels_of(model, X), jrb.Linf(0.1)
    first = jrb.run_attack(*problem, attack, seed=3).x_adv
    np.testing.assert_array_equal(
        jrb.run_attack(*problem, attack, seed=3, batch_size=3).x_adv, first
    )
    np.testing.assert_array_equal(attack(*problem, key=jax.random.key(3)).x_adv, first)
    assert not np.allclose(jrb.run_attack(*problem, attack, seed=4).x_adv, first)


@pytest.mark.parametrize(
    "settings",
    [{"steps": 0}, {"steps": 2.5}, {"restarts": 0}, {"step_size": -1}, {"direction": "up"}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(jrb.InputError, match=next(iter(settings))):
        attacks.PGD(**settings)
