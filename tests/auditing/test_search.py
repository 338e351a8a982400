"""The audit's own attack, against closed forms and models that are built to mislead it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from audited import MISLED, MODEL, THREAT, X, Y
from toys import NORMS, labels_of, lengths, linear, uniform

import jaxrobust as jrb
from jaxrobust.auditing import schedule

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]


def at_the_closed_form(norm, w, bias=0):
    """A linear model's audit, with every other example just within reach and the rest just out."""
    x = uniform(32, len(w)) - 0.5
    logits = x @ w + bias
    y, leads = logits.argmax(axis=1), logits.max(axis=1, keepdims=True) - logits
    with np.errstate(invalid="ignore"):
        distance = np.nanmin(
            leads / np.linalg.norm(w.T[y, :, None] - w, norm.dual_order, 1), axis=1
        )
    threat = norm(distance * np.resize([1.02, 0.98], 32), None)
    result = jrb.audit(linear(w, bias + 0 * w[0]), x, y, threat, prove=False)
    np.testing.assert_array_equal(result.broken, np.arange(32) % 2 == 0)
    assert (lengths(threat, result.x_adv - x) <= threat.eps * (1 + 1e-5)).all()
    assert not result.masking_signs


@pytest.mark.parametrize(("norm", "classes"), [*((norm, 1000) for norm in NORMS), (jrb.L1, 2)])
def test_on_a_linear_model_it_breaks_what_the_closed_form_does(norm, classes):
    rng = np.random.default_rng(0)
    at_the_closed_form(norm, rng.normal(size=(50, classes)) * rng.uniform(0.7, 1.3, classes))


@pytest.mark.parametrize("alike", [2, 20])
def test_classes_like_the_label_do_not_hide_the_one_that_can_win(alike):
    rng = np.random.default_rng(0)
    w = rng.normal(size=(50, 1000 // alike)).repeat(alike, 1) + 0.01 * rng.normal(size=(50, 1000))
    at_the_closed_form(jrb.Linf, 10 * w, 5.0 * (np.arange(1000) % alike == 0))


@pytest.mark.parametrize("threat", [jrb.Linf(0.2), jrb.L2(1), jrb.L2(0.35), jrb.L1(5)], ids=repr)
def test_it_wakes_units_that_are_dead_near_the_input(threat):
    def model(x):
        # The gradient leads to the first ten features, which can never be enough.
        decoy = 0.01 * (x[:, :10] - 0.5).sum(axis=1)
        return 0.5 - decoy - jax.nn.relu(x[:, 10:] - 0.69).sum(axis=1) * 5

    result = jrb.audit(model, np.full((8, 100), 0.5), np.ones(8, int), threat, prove=False)
    assert result.broken.all()


def test_queries_take_over_where_gradients_mislead():
    result = jrb.audit(*MISLED)
    assert result.stage.tolist() == ["Square"] * 8
    assert "uses no gradients, broke 8" in str(result)


def test_a_gradient_that_is_nan_in_some_features_is_noticed():
    net, x = linear(uniform(60, 3) - 0.5, [0, 0, 0]), uniform(16, 60, seed=1)

    def model(x):
        """The same function, but the square root makes NaN of the gradient below a half."""
        return net(jnp.where(x > 0.5, 0.5 + jnp.sqrt(x - 0.5) ** 2, x))

    job = x, labels_of(net, x), jrb.Linf(0.03)
    result, honest = jrb.audit(model, *job, prove=False), jrb.run_attack(net, *job)
    assert 0 < result.bracket[1] <= honest.robust_accuracy
    assert "gradient disagrees with the model" in str(result)


def test_a_few_misled_examples_among_many_are_found():
    def model(x):
        honest = jnp.tanh(x[:, 1:].mean(axis=1) - 0.7)
        return jnp.where(x[:, 0] > 0.5, MISLED[0](x), honest)

    x = np.full((60, 30), 0.5)
    x[:, 0] = np.arange(60) % 20 == 7
    result = jrb.audit(model, x, np.zeros(60, int), jrb.Linf(0.1), prove=False)
    np.testing.assert_array_equal(result.broken, x[:, 0])


def test_the_batch_size_changes_no_verdict(plain):
    result = jrb.audit(MODEL, X, Y, THREAT, prove=False, batch_size=5)
    np.testing.assert_array_equal(result.broken, plain.broken)
    np.testing.assert_array_equal(labels_of(MODEL, result.x_adv) != Y, ~result.undecided)


def simulate(left, *, cost=1, falls_at=(), patience=20):
    """The schedule at its end, if every attack leaves each example that share of a lead of 1."""
    alive = np.ones(len(left), bool)
    plan = schedule.Schedule(alive.copy(), 2, 0, cost)
    plan.patience, plan.known.is_flat[:] = patience, False
    plan.known.clean_lead[:], plan.known.lead[:, 0] = 1, left
    while plan.stage != "end":
        plan.begin(*plan.next_round(np.flatnonzero(alive)))
        rows = np.flatnonzero(plan.now.pending)
        falls = plan.stage == "try" and plan.now.trial_rounds in falls_at
        broken = (np.arange(len(rows)) == 0) & falls
        plan.finish(rows, left[rows], broken)
        alive[rows[broken]] = False
    return plan


LEFT = np.linspace(0.01, 0.9, 200)


def test_work_goes_to_the_examples_nearest_to_falling():
    spent = simulate(LEFT).known.spent[:, 0]
    assert (np.diff(spent) <= 0).all()
    assert spent[:50].sum() > 0.7 * spent.sum()


def test_late_finds_prolong_the_search_but_not_for_ever():
    dry, late = (simulate(LEFT, falls_at=at).now.trial_rounds for at in ((), (12,)))
    assert late == dry + 12
    assert simulate(LEFT, falls_at=range(999), patience=5).now.trial_rounds == 50


def test_a_costly_model_gives_up_on_examples_far_from_falling():
    far = np.full(4, 0.8)
    assert simulate(far, cost=2e9).now.trial_rounds == 1 < simulate(far).now.trial_rounds


def test_ten_times_the_examples_get_about_ten_times_the_steps():
    few, many = (simulate(np.tile(LEFT, copies)).known.spent.sum() for copies in (1, 10))
    assert 9 * few < many < 11 * few
