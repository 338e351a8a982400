"""eps and bounds that broadcast to the inputs, against closed forms on linear models."""

import jax
import numpy as np
import pytest
from flax import nnx
from toys import NORMS, linear, uniform

import jaxrobust as jrb
from jaxrobust import attacks

pytestmark = pytest.mark.usefixtures("compile_quickly")

N = D = 6
W, X = np.float32([1, -2, 0.5, 30, -0.01, 4]), uniform(N, D)
SHAPE = np.float32([[0.1, 0.02, 0.3, 0, 20, 0]])
MODEL = linear(W[:, None], [-(X @ W).mean()])
SCORES = X @ W - (X @ W).mean()
Y, BREAKS = np.int32(SCORES > 0), np.arange(N) % 2 == 0


def threat_for(norm, breaks=1.02, holds=0.98):
    """Scaled so that every other example can just be broken."""
    needed = np.abs(SCORES) / np.linalg.norm(SHAPE[0] * W, norm.dual_order)
    return norm(SHAPE * (needed * np.where(BREAKS, breaks, holds))[:, None], None)


def assert_feasible(x_adv, threat, x=X):
    change, eps = np.float64(x_adv) - x, np.broadcast_to(threat.eps, x.shape)
    assert not change[eps == 0].any()
    shares = (change / np.where(eps > 0, eps, 1)).reshape(len(x), -1)
    assert (np.linalg.norm(shares, threat.order, axis=1) <= 1 + 1e-5).all()
    assert ((x_adv >= threat.lower) & (x_adv <= threat.upper)).all()


@pytest.mark.parametrize("norm", NORMS)
def test_attacks_and_bounds_meet_at_the_closed_form(norm):
    threat = threat_for(norm)
    result = jrb.run_attack(MODEL, X, Y, threat, batch_size=4)
    assert_feasible(result.x_adv, threat)
    np.testing.assert_array_equal(result.success, BREAKS)
    margin = jrb.certify.bounds(MODEL, X, Y, threat, "ibp").margin
    np.testing.assert_allclose(margin, np.abs(SCORES) * np.where(BREAKS, -0.02, 0.02), atol=2e-3)
    worst = jrb.linear.worst_case(W, X, Y, threat)
    np.testing.assert_allclose(np.abs((worst - X) @ W), np.abs(SCORES) - margin, atol=2e-3)
    loss = jrb.linear.robust_logistic_loss(W, -(X @ W).mean(), X, Y, threat)
    np.testing.assert_allclose(loss, jax.nn.softplus(-margin), atol=2e-3)
    assert_feasible(np.asarray(threat.sample(jax.random.split(jax.random.key(0), N), X)), threat)


@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        (attacks.FMN(30), jrb.L2),
        (attacks.LBFGS(), jrb.L2),
        (attacks.FirstSuccess(), jrb.Linf),
        (attacks.FAB(10), jrb.L1),
        (attacks.APGD(20), jrb.L1),
        (attacks.Square(200), jrb.Linf),
    ],
)
def test_every_kind_of_attack_keeps_to_it(attack, norm):
    threat = threat_for(norm, breaks=1.2)
    result = jrb.run_attack(MODEL, X, Y, threat, attack)
    assert_feasible(result.x_adv, threat)
    np.testing.assert_array_equal(result.success, BREAKS)


def test_audit_and_queries_with_bounds_for_each_example():
    eps = threat_for(jrb.Linf, 3, 3).eps
    lower = np.where(BREAKS[:, None], -np.inf, X)
    threat = jrb.Linf(eps, (lower, np.where(BREAKS[:, None], np.inf, X)))
    result = jrb.audit(MODEL, X, Y, threat)
    assert result.verdicts.tolist() == ["broken", "certified"] * 3
    assert "each feature's own eps" in jrb.report.audit_report(MODEL, X, result).text
    queried = jrb.blackbox.square_attack(lambda x: np.asarray(MODEL(x)), X, Y, threat, 50)
    np.testing.assert_array_equal(queried.success, BREAKS)
    for x_adv in result.x_adv, queried.x_adv:
        assert_feasible(x_adv, threat)


def test_a_mask_with_no_cap_gives_the_distance_over_the_free_features():
    threat = jrb.L2(np.where(SHAPE > 0, np.inf, 0), None)
    found = jrb.run_attack(MODEL, X, Y, threat, attacks.FMN()).distance
    np.testing.assert_allclose(found, np.abs(SCORES) / np.linalg.norm(W[SHAPE[0] > 0]), rtol=1e-2)


@pytest.mark.parametrize(
    "shape", [(3,), (1, 1, 1, 3), (4, 2, 1), (5, 1, 1, 1), (5, 1), (5, 4, 2, 3)]
)
def test_shapes_for_images(shape):
    x, eps = 0.4 + 0.2 * uniform(5, 4, 2, 3), 0.3 * uniform(*shape, seed=1)
    model = jrb.as_model(lambda x: x.sum(axis=(1, 2, 3)) + 1)
    moved = attacks.FGSM()(model, x, np.ones(5, int), jrb.Linf(eps)).x_adv
    expected = eps.reshape(5, 1, 1, 1) if shape == (5, 1) else eps
    np.testing.assert_allclose(x - moved, np.broadcast_to(expected, x.shape), atol=1e-6)


@pytest.mark.parametrize(
    ("threat", "cause"),
    [
        (jrb.Linf(SHAPE[0]), r"ambiguous.*\(6, 1\) for examples, or \(1, 6\) for features"),
        (jrb.Linf(np.ones((2, 6))), "does not fit"),
        (jrb.Linf(0.1, (np.zeros((2, 6)), 1)), "do not fit"),
        (jrb.L2([[np.inf, 1, 0, 0, 0, 0]]), "must be 0 for the others"),
    ],
)
def test_a_shape_that_is_ambiguous_or_wrong_is_refused(threat, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.run_attack(MODEL, X, Y, threat, attacks.FMN())


@pytest.mark.parametrize("by_example", [False, True])
def test_training_equals_its_closed_form(by_example):
    x, y = uniform(15, D), np.arange(15) % 2
    threat = jrb.Linf(SHAPE[0] * (uniform(15, 1, seed=2) if by_example else 1), None)
    net = jrb.nets.LogisticRegression((D,), 2, rngs=nnx.Rngs(0))
    objectives = (
        jrb.training.SaddlePoint(threat, attacks.FGSM()),
        jrb.training.RobustLogistic(threat),
    )
    attacked, exact = (jrb.train(net, x, y, o, epochs=3, batch_size=D) for o in objectives)
    np.testing.assert_allclose(attacked(x), exact(x), atol=1e-5)
    assert np.abs(exact(x) - jrb.train(net, x, y, epochs=3, batch_size=D)(x)).max() > 1e-3
