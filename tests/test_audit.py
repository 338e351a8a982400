import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import labels_of, lengths, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust import attacks
from jaxrobust.evaluate import Task

pytestmark = pytest.mark.usefixtures("compile_quickly")

MODEL, X, THREAT = mlp([6, 16, 16, 16, 4], seed=5), uniform(40, 6), jrb.Linf(0.15)
Y = np.where(np.arange(40) < 3, (labels_of(MODEL, X) + 1) % 4, labels_of(MODEL, X))


@pytest.fixture(scope="module")
def plain():
    return jrb.audit(MODEL, X, Y, THREAT)


def test_verdicts_cover_the_data_and_broken_ones_come_with_examples(plain):
    masks = np.array([plain.misclassified, plain.broken, plain.certified, plain.undecided])
    assert (masks.sum(axis=0) == 1).all()
    assert masks.any(axis=1).all()
    np.testing.assert_array_equal(labels_of(MODEL, plain.x_adv) != Y, masks[:2].any(axis=0))
    assert (lengths(THREAT, plain.x_adv - X) <= THREAT.eps).all()
    np.testing.assert_array_equal(plain.margin > 0, plain.certified)
    assert not plain.masking_signs
    lower, upper = masks[2].sum(), masks[2:].sum()
    assert plain.bracket == (lower / 40, upper / 40)
    ends = [stats.binomtest(k, 40).proportion_ci()[i] for i, k in enumerate((lower, upper))]
    np.testing.assert_allclose(plain.population_bracket(), ends)


def test_scaled_logits_earn_nothing(plain):
    *hidden, w, b = MODEL.params
    scaled = jrb.audit(jrb.Model(MODEL.apply, [*hidden, 1000 * w, 1000 * b]), X, Y, THREAT)
    np.testing.assert_array_equal(scaled.verdicts, plain.verdicts)


def test_rounding_the_input_earns_nothing(digit_net, digits):
    model, (x, y) = jrb.as_model(digit_net), (part[:32] for part in digits)
    rounded = jrb.as_model(lambda x: model(jnp.round(x * 255) / 255))
    threat = jrb.Linf(15 / 255)
    result, honest = jrb.audit(rounded, x, y, threat), jrb.run_attack(model, x, y, threat)
    assert jrb.run_attack(rounded, x, y, threat).robust_accuracy > 0.8
    assert result.bracket[0] == 0
    assert result.bracket[1] <= honest.robust_accuracy < 0.6
    assert "gradient is zero" in str(result)
    assert "'round'" in str(result)


def test_a_black_box_attack_that_wins_is_reported():
    @jax.custom_jvp
    def misleading(x):
        return jnp.tanh(x[:, 1:].mean(axis=1) - 0.58)

    misleading.defjvp(lambda x, t: (misleading(*x), -t[0][:, 1:].mean(axis=1)))
    result = jrb.audit(misleading, np.full((8, 30), 0.5), np.zeros(8, int), jrb.Linf(0.1))
    assert result.stage.tolist() == ["Square"] * 8
    assert "uses no gradients, broke 8" in str(result)


def test_hopeless_bounds_are_given_up_early():
    # Two copies of a network cancel, which is far beyond linear bounds.
    inner = mlp([6, 16, 16, 1])
    result = jrb.audit(lambda x: (inner(x) - inner(x + 0))[:, 1] + 1e-3, X, [1] * 40, jrb.Linf(0.5))
    assert result.undecided.all()
    assert np.isfinite(result.margin).sum() == 8
    assert "rest were not tried" in str(result)


@pytest.mark.parametrize("calls", [0, 1, 4])
def test_resumes_without_repeating_work(plain, tmp_path, monkeypatch, calls):
    attack, done = Task.attack, []

    def counted(task, stage, run, *rest):
        if len(done) == calls:
            done.append(None)
            raise KeyboardInterrupt
        done.append((stage.name, run))
        return attack(task, stage, run, *rest)

    monkeypatch.setattr(Task, "attack", counted)
    with pytest.raises(KeyboardInterrupt):
        jrb.audit(MODEL, X, Y, THREAT, checkpoint=tmp_path / "state")
    resumed = jrb.audit(MODEL, X, Y, THREAT, checkpoint=tmp_path / "state", resume=True)
    assert len(done) == len(set(done))
    for name in "stage", "x_adv", "margin":
        np.testing.assert_array_equal(getattr(resumed, name), getattr(plain, name))


def test_another_audit_is_neither_resumed_nor_overwritten(tmp_path):
    run = {"model": MODEL, "x": X, "y": Y, "threat": THREAT, "checkpoint": tmp_path / "state"}
    jrb.audit(**run)
    for change, cause in [
        ({"resume": False}, "already exists"),
        ({"threat": jrb.Linf(0.2)}, "different threat"),
        ({"threat": jrb.L2(0.12)}, "different threat"),
        ({"x": X[::-1]}, "different data"),
        ({"model": mlp([6, 16, 16, 16, 4])}, "different weights"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            jrb.audit(**{**run, "resume": True, **change})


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


def test_dlr_follows_its_formula():
    logits, y = np.float32([[1, 6, 4, 2, 0]]), np.array([1])
    assert jrb.losses.dlr(logits, y)[0] == pytest.approx(-(6 - 4) / (6 - 2))
    assert jrb.losses.targeted_dlr(logits, y, np.array([4]))[0] == pytest.approx(-6 / (6 - 1.5))
