import numpy as np
import pytest
from teachers import HOLDOUT, Counting, X, Y, logits_of
from toys import lengths, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust.blackbox import decision_attack

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

W = np.float32(np.random.default_rng(0).normal(size=6))


def above_the_plane(x):
    return (x - 0.5) @ W > 0


@pytest.mark.parametrize("norm", [jrb.L2, jrb.Linf])
@pytest.mark.parametrize("scales", [1.0, np.float32([[1, 0, 0.5, 0.25, 1, 0]])])
def test_on_a_linear_teacher_it_approaches_the_exact_distance(norm, scales):
    threat = norm(100 * scales, None)
    result = decision_attack(above_the_plane, X, None, threat, 600)
    exact = np.abs((X - 0.5) @ W) / np.linalg.norm(np.ravel(scales * W), threat.dual_order)
    assert (exact < result.distance).all()
    assert (result.distance < 1.01 * exact).all()
    assert ((result.x_adv == X) | (scales > 0)).all()
    assert (above_the_plane(result.x_adv) != above_the_plane(X)).all()


@pytest.mark.parametrize(("threat", "target"), [(jrb.L2(), None), (jrb.Linf(), 1)])
def test_queries_are_counted_and_finds_are_the_teachers_and_near(threat, target):
    teacher, y = Counting(np.argmax), np.where(np.arange(12) == 5, (Y + 1) % 3, Y)
    options = {"target": target, "holdout": HOLDOUT, "batch_size": 7}
    result = decision_attack(teacher, X, y, threat, 400, **options)
    assert len(teacher.rows) == result.total_queries
    assert result.queries.max() <= 400
    assert max(map(len, teacher.batches)) <= 7
    assert ((teacher.rows >= 0) & (teacher.rows <= 1)).all()
    assert all((teacher.rows == found).all(axis=1).any() for found in result.x_adv)
    predicted = logits_of(result.x_adv).argmax(axis=1)
    assert (predicted != y if target is None else predicted == target).all()
    assert (result.queries[~result.attacked] == 1).all()
    np.testing.assert_allclose(result.distance, lengths(threat, result.x_adv - X), 1e-5)
    np.testing.assert_array_equal(result.distance_after(400), result.distance)
    assert (result.distance_after(20) >= result.distance_after(300)).all()
    white_box = jrb.run_attack(mlp([6, 16, 3], seed=3), X, y, threat, jrb.attacks.FMN(), target)
    assert result.median_distance < 1.05 * np.median(white_box.distance[result.attacked])


def test_eps_is_a_cap_for_each_example():
    exact = np.abs((X - 0.5) @ W) / np.linalg.norm(W)
    caps = exact * np.tile([0, 0.98, 1.05], 4)
    result = decision_attack(above_the_plane, X, None, jrb.L2(caps, None), 300)
    np.testing.assert_array_equal(result.success, caps > exact)
    np.testing.assert_array_equal(result.x_adv[caps < exact], X[caps < exact])
    assert np.isinf(result.distance[caps < exact]).all()
    np.testing.assert_allclose(result.distance_after(300), exact, 0.02)


def test_one_target_and_no_other_input_to_start_from():
    def far_away(x):
        return x[:, 0] > 40

    result = decision_attack(far_away, [[1.0, 2.0]], [0], jrb.L2(bounds=None), 300)
    assert result.distance[0] == pytest.approx(39, 0.01)


@pytest.mark.parametrize("threat", [jrb.Linf(), jrb.Linf(0.6, None), jrb.L2(bounds=None)])
def test_inputs_that_barely_vary_in_the_feature_that_matters(threat):
    x = [[0.001, 0.2], [0.00101, 0.8]]
    result = decision_attack(lambda x: x[:, 0] > 0.5, x, None, threat, 200)
    np.testing.assert_allclose(result.distance, 0.499, 0.01)


def test_a_narrow_region_is_not_lost():
    centre = np.full(6, 0.9, np.float32)

    def in_a_small_ball(x):
        return np.linalg.norm(x - centre, axis=1) < 0.1

    result = decision_attack(in_a_small_ball, X / 2, None, jrb.L2(), 600, holdout=[centre])
    np.testing.assert_allclose(result.distance, np.linalg.norm(X / 2 - centre, axis=1) - 0.1, 0.02)


@pytest.mark.parametrize("queries", [2, 5, 30])
def test_a_constant_teacher_and_tiny_budgets(queries):
    result = decision_attack(lambda x: np.zeros(len(x), int), X, None, jrb.L2(), queries)
    assert (result.queries == queries).all()
    assert not result.success.any()
    assert result.median_distance == np.inf
    assert decision_attack(above_the_plane, X, None, jrb.L2(), queries).queries.max() <= queries


def test_a_surrogate_saves_queries():
    rng, x = np.random.default_rng(0), uniform(8, 12, 12, 1)
    w = rng.normal(size=(144, 1))
    teacher = linear(w, -w.sum(axis=0) / 2)
    similar = linear(w + 0.3 * rng.normal(size=w.shape), -w.sum(axis=0) / 2)
    exact = np.abs((x.reshape(8, -1) - 0.5) @ w[:, 0]) / np.linalg.norm(w)
    blind, guided = (
        decision_attack(teacher, x, None, jrb.L2(bounds=None), 60, surrogates=s).distance / exact
        for s in (None, similar)
    )
    assert np.median(guided) < 1.15 < 1.5 < np.median(blind)


def test_bad_input_costs_no_queries_and_no_targets_cost_none():
    teacher = Counting(np.argmax)
    with pytest.raises(jrb.InputError, match="L1 does not support decision_attack"):
        decision_attack(teacher, X, Y, jrb.L1())
    assert decision_attack(teacher, X[:0], Y[:0], jrb.L2()).total_queries == len(teacher.rows) == 0
