"""The audit's own attack, against closed forms and models that are built to mislead it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from audited import MISLED, MODEL, THREAT, X, Y
from toys import NORMS, labels_of, lengths, linear, uniform

import jaxrobust as jrb
from jaxrobust.auditing import schedule

pytestmark = pytest.mark.usefixtures("compile_quickly")


@pytest.mark.parametrize("classes", [2, 1000])
@pytest.mark.parametrize("norm", NORMS)
def test_on_a_linear_model_it_breaks_what_the_closed_form_does(norm, classes):
    rng, x = np.random.default_rng(0), uniform(32, 50) - 0.5
    w = np.float32(rng.normal(size=(50, classes)) * rng.uniform(0.7, 1.3, classes))
    y = (x @ w).argmax(axis=1)
    apart = w.T[y, :, None] - w
    with np.errstate(invalid="ignore"):
        leads = np.einsum("nd,ndk->nk", x, apart) / np.linalg.norm(apart, norm.dual_order, axis=1)
    distance = np.nanmin(leads, axis=1)
    # Each example is just within reach, or just out of it.
    threat = norm(distance * np.resize([1.02, 0.98], 32), None)
    result = jrb.audit(linear(w, np.zeros(classes)), x, y, threat, prove=False)
    np.testing.assert_array_equal(result.broken, np.arange(32) % 2 == 0)
    assert (lengths(threat, result.x_adv - x) <= threat.eps * (1 + 1e-5)).all()


@pytest.mark.parametrize("threat", [jrb.Linf(0.2), jrb.L2(1), jrb.L1(5)], ids=repr)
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
    """The steps spent on each example, if every attack leaves it that share of a lead of 1."""
    count, alive = len(left), np.ones(len(left), bool)
    plan = schedule.Schedule(np.zeros(count, int), 2, 0, np.ones(count, bool), cost)
    while planned := plan.next_round(np.flatnonzero(alive), patience):
        plan.begin(*planned)
        rows = planned[2].rows
        lead = np.ones(count) if plan.stage == "measure" else left[rows]
        if plan.stage in ("probe", "query"):
            plan.learn_from_queries(rows, lead)
        else:
            plan.learn_from_gradients(rows, np.c_[0 * lead, lead], lead < 0)
        falls = plan.stage == "try" and plan.known.trial_rounds in falls_at
        broken = (np.arange(len(rows)) == 0) & falls
        plan.finish(rows, lead, broken)
        alive[rows[broken]] = False
    return plan.known


LEFT = np.linspace(0.01, 0.9, 200)


def test_work_goes_to_the_examples_nearest_to_falling():
    spent = simulate(LEFT).spent[:, 0]
    assert (np.diff(spent) <= 0).all()
    assert spent[:50].sum() > 0.8 * spent.sum()


def test_late_finds_prolong_the_search_but_not_for_ever():
    dry, late = (simulate(LEFT, falls_at=at).trial_rounds for at in ((), (12,)))
    assert late == dry + 12
    assert simulate(LEFT, falls_at=range(999), patience=5).trial_rounds == 50


def test_a_costly_model_gives_up_on_examples_far_from_falling():
    far = np.full(4, 0.8)
    assert simulate(far, cost=2e9).trial_rounds == 1 < simulate(far).trial_rounds


def test_ten_times_the_examples_get_about_ten_times_the_steps():
    few, many = (simulate(np.tile(LEFT, copies)).spent.sum() for copies in (1, 10))
    assert 9 * few < many < 11 * few
