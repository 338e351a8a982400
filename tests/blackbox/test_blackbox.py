import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from teachers import HOLDOUT, THREAT, Counting, X, Y, logits_of, raising, top
from toys import lengths, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust import blackbox, losses
from jaxrobust.training import TrainState, distill_step

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

SHARED = blackbox.Shared(train_steps=60)
PUBLISHED = blackbox.Published(rounds=3, candidates=4, train_steps=100)


def mimic(teacher, threat=THREAT, y=Y, **options):
    options = {"holdout": HOLDOUT, "max_queries": 14, "method": SHARED, **options}
    return jrb.model_mimic(teacher, X, y, threat, **options)


RUNS = {
    "shared": mimic,
    "published": lambda *a, **k: mimic(*a, method=PUBLISHED, **k),
    "square": lambda t, threat, y, **k: blackbox.square_attack(t, X, y, threat, 14, **k),
    "transfer": lambda t, threat, y, **k: blackbox.transfer_attack(t, X, y, threat, HOLDOUT, **k),
}


def audit_result(result, teacher, threat, y=Y, target=None):
    assert len(teacher.rows) == result.total_queries
    assert result.queries.max() <= 14
    assert ((teacher.rows >= 0) & (teacher.rows <= 1)).all()
    for row, examples in enumerate(result.examples):
        assert bool(len(examples)) == result.success[row]
        for found in [result.x_adv[row], *examples] if len(examples) else []:
            predicted = logits_of(found).argmax()
            assert predicted != y[row] if target is None else predicted == target
            assert (teacher.rows == found).all(axis=1).any()
            assert lengths(threat, [found - X[row]]) <= threat.eps * (1 + 1e-5)
    assert not (result.transferred & ~result.success).any()


@pytest.mark.parametrize(
    ("threat", "target"), [(THREAT, None), (jrb.L2(0.6), 1), (jrb.L1(1), None)]
)
@pytest.mark.parametrize("name", RUNS)
def test_queries_are_counted_exactly_and_successes_are_the_teachers(name, threat, target):
    teacher, y = Counting(), np.where(np.arange(12) == 5, (Y + 1) % 3, Y)
    result = RUNS[name](teacher, threat, y, target=target, batch_size=7)
    audit_result(result, teacher, threat, y, target)
    assert result.holdout_queries == (0 if name == "square" else 40)
    assert max(map(len, teacher.batches)) <= 7
    assert result.fooled_rate > 0
    np.testing.assert_array_equal(result.attacked, y == Y if target is None else target != Y)
    assert (result.queries[~result.attacked] == 1).all()


@pytest.mark.parametrize(
    "form",
    [
        lambda z, axis: z,
        np.argmax,
        lambda z, axis: np.eye(3)[z.argmax(1)],
        lambda z, axis: special.softmax(z, axis).round(2),
        top(1),
        top(2),
    ],
)
def test_every_form_of_answer(form):
    teacher = Counting(form)
    result = mimic(teacher)
    audit_result(result, teacher, THREAT)
    white_box = jrb.run_attack(mlp([6, 16, 3], seed=3), X, Y, THREAT)
    assert result.success.sum() >= white_box.success.sum() - 3 > 0


def test_the_published_algorithm_costs_what_the_paper_says():
    teacher = Counting()
    student = jrb.nets.FC((6,), 3, hidden=(32,), rngs=nnx.Rngs(0))
    result = mimic(teacher, method=PUBLISHED, student=student)
    assert (result.queries == 1 + 3 * 4).all()
    assert len(result.students) == len(result.diagnostics) == 12 * 3
    assert max(map(len, result.examples)) > 4
    # The second round of the first target, worked out again from what the teacher was sent.
    clean, holdout, first, second = teacher.batches[:4]
    assert len(np.unique(first, axis=0)) > 1
    data, found = np.concatenate([holdout, clean[:1], first]), result.diagnostics[1]
    s, t = (lambda x, f=f: special.softmax(f(x), axis=1) for f in (result.students[1], logits_of))
    assert found.agreement == np.mean(s(data).argmax(1) == t(data).argmax(1))
    assert found.deviation == pytest.approx(np.abs(s(data) - t(data)).max(), abs=1e-5)
    assert found.gap == pytest.approx(np.diff(np.sort(s(second)))[:, -1].min(), abs=1e-5)
    change = np.abs(s(second) - t(second) - s(X[:1]) + t(X[:1])).max(axis=1)
    assert found.beta == pytest.approx((change / lengths(THREAT, second - X[0])).max(), abs=1e-4)


def test_rounds_compile_nothing_and_runs_repeat(compilations):
    teacher = Counting()
    with compilations() as seen:
        teacher.form = lambda z, axis: (counts.append(len(seen)), z)[1]
        counts = []
        first = mimic(teacher, jrb.Linf(0.05), max_queries=150)
    assert len(first.diagnostics) > 10
    assert counts[-1] == counts[30]
    again = mimic(teacher, jrb.Linf(0.05), max_queries=150)
    np.testing.assert_array_equal(again.x_adv, first.x_adv)
    # The ball has only 64 corners, and none is paid for twice.
    rows = np.concatenate(teacher.batches[: len(teacher.batches) // 2])
    assert len(np.unique(rows, axis=0)) == len(rows) == first.total_queries


@pytest.mark.parametrize(
    ("failure", "kind", "cause"),
    [
        (raising(ConnectionError("quota")), blackbox.TeacherError, "raised ConnectionError: quota"),
        (raising(KeyboardInterrupt()), blackbox.Interrupted, "interrupted"),
        (lambda p: np.vstack([p[:1] * np.nan, p[1:]]), blackbox.TeacherError, "NaN.* 1 of"),
        (lambda p: p[1:], blackbox.TeacherError, "shape"),
        (lambda p: p[:, :2], blackbox.TeacherError, "3 classes"),
    ],
)
def test_results_already_paid_for_survive_a_failure(failure, kind, cause):
    teacher = Counting(fail_at=5, failure=failure)
    with pytest.raises(kind, match=cause) as caught:
        mimic(teacher)
    partial = caught.value.partial
    audit_result(partial, teacher, THREAT)
    assert partial.success.any()
    assert not partial.complete
    assert np.isnan(partial.robust_accuracy)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"holdout": HOLDOUT * 3}, "holdout ranges over"),
        ({"holdout": HOLDOUT[:, :3]}, "holdout has examples"),
        ({"max_queries": 1}, "max_queries"),
        ({"threat": jrb.L2()}, "finite eps"),
        ({"student": jrb.nets.FC((5,), rngs=nnx.Rngs(0))}, "takes examples of shape"),
        ({"method": "published"}, "expected a method"),
        ({"surrogates": [mlp([6, 3]), mlp([6, 4])]}, "surrogate 0 has 3, surrogate 1 has 4"),
        ({"surrogates": mlp([5, 3])}, "fails on examples of shape"),
        ({"surrogates": mlp([6, 3]), "method": PUBLISHED}, "takes no surrogates"),
        ({"resume": True}, "needs the log"),
    ],
)
def test_bad_input_costs_no_queries(options, cause):
    teacher = Counting()
    with pytest.raises(jrb.InputError, match=cause):
        mimic(teacher, **options)
    assert not teacher.batches


def test_one_float_a_row_is_not_guessed_at():
    def teacher(x):
        return special.expit(9 * (x[:, 0] - 0.5))

    y = X[:, 0] > 0.5
    with pytest.raises(blackbox.TeacherError, match="outputs="):
        blackbox.square_attack(teacher, X, y, THREAT)
    result = blackbox.square_attack(teacher, X, y, THREAT, 100, outputs="probabilities")
    np.testing.assert_array_equal(result.success, np.abs(X[:, 0] - 0.5) < 0.2)


def test_no_targets_and_no_holdout():
    assert jrb.model_mimic(Counting(), X[:0], Y[:0], THREAT, HOLDOUT).total_queries == 0
    assert mimic(Counting(), holdout=None).fooled_rate > 0


def test_random_forest_on_a_table():
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    forest = RandomForestClassifier(20, random_state=0).fit(x[:300], y[:300])
    threat = jrb.Linf(0.6, None)
    result = jrb.model_mimic(forest.predict_proba, x[300:332], y[300:332], threat, x[400:], 20)
    np.testing.assert_array_equal(forest.predict(result.x_adv) != y[300:332], result.success)
    square = blackbox.square_attack(forest.predict_proba, x[300:332], y[300:332], threat, 26)
    assert result.fooled_rate >= square.fooled_rate > 0


def test_square_on_a_small_budget_beats_a_schedule_fitted_to_it(digit_net, digits, monkeypatch):
    model, x, y, threat = jrb.as_model(digit_net), digits[0][:64], digits[1][:64], jrb.Linf(0.1)
    ours = blackbox.square_attack(lambda x: jrb.predict(model, x), x, y, threat, 100)
    monkeypatch.setattr(jrb.attacks.square, "_SHORTEST", 1)
    fitted = jrb.run_attack(model, x, y, threat, jrb.attacks.Square(99))
    assert ours.success.sum() > 1.3 * fitted.success.sum()


def test_mimic_beats_square_on_digits(digit_net, digits):
    (x, y), holdout = (part[:32] for part in digits), digits[0][-300:]

    def teacher(batch):
        return jrb.predict(digit_net, batch)

    threat = jrb.Linf(0.06)
    ours = jrb.model_mimic(teacher, x, y, threat, holdout, 30)
    assert ours.success.sum() > blackbox.square_attack(teacher, x, y, threat, 40).success.sum()


@pytest.mark.parametrize(
    ("shape", "threat"),
    [((24,), jrb.L2(0.3)), ((3, 5, 6), jrb.Linf(0.03)), ((2, 3, 4, 2), jrb.Linf(0.05))],
)
def test_on_a_linear_teacher_it_fools_what_the_closed_form_says(shape, threat):
    x = 0.35 + 0.3 * uniform(16, *shape)
    w = np.random.default_rng(0).normal(size=x[0].size)
    drop = threat.eps * np.linalg.norm(w, threat.dual_order)

    def teacher(batch):
        return (batch.reshape(len(batch), -1) - 0.5) @ w + 0.8 * drop

    result = jrb.model_mimic(teacher, x, None, threat, None, 200, outputs="logits")
    needed = np.abs(teacher(x)) / drop
    assert (needed < 0.95).sum() > 0 and (needed > 1).any()  # noqa: PT018
    assert result.success[needed < 0.95].all()
    assert not result.success[needed > 1].any()


def test_a_masked_class_does_not_drown_the_others():
    def masked(value):
        return Counting(lambda z, axis: np.c_[z, np.full(len(z), value)])

    small, huge = (mimic(masked(value)) for value in (-1e4, np.finfo(np.float32).min))
    assert huge.success.sum() == small.success.sum() >= mimic(Counting()).success.sum() - 1
    assert all(np.isfinite(found.beta) for found in huge.diagnostics)


def test_frozen_features_and_an_eps_of_zero():
    eps = np.float32([[0.3, 0, 0.1, 0.3, 0, 0.2]]) * (np.arange(12) > 0)[:, None]
    teacher = Counting()
    result = mimic(teacher, jrb.Linf(eps), holdout=None, max_queries=30)
    assert (np.abs(result.x_adv - X) <= eps).all()
    assert np.isin(teacher.rows[:, 1], X[:, 1]).all()
    white_box = jrb.run_attack(mlp([6, 16, 3], seed=3), X, Y, jrb.Linf(eps))
    assert result.success.sum() >= white_box.success.sum() > 0


def test_a_threat_of_the_users():
    class Brighter(jrb.Threat):
        def norm(self, delta):
            return abs(delta).max(axis=1)

        def project(self, x_adv, x):
            return self.clip(x_adv.clip(x, x + self.eps))

    result = mimic(Counting(), Brighter(0.3), max_queries=40)
    assert (result.x_adv >= X).all()
    white_box = jrb.run_attack(mlp([6, 16, 3], seed=3), X, Y, Brighter(0.3))
    assert result.success.sum() >= white_box.success.sum() > 0


def test_a_good_surrogate_is_a_head_start_and_a_misleading_one_is_dropped():
    rng, x, threat = np.random.default_rng(0), 0.4 + 0.2 * uniform(16, 200), jrb.Linf(0.03)
    w = rng.normal(size=(200, 1))
    offset = 0.55 * 0.03 * np.abs(w).sum() - 0.5 * w.sum(axis=0)
    teacher, opposite = linear(w, offset), linear(-w, -offset)
    similar = linear(w + 0.5 * rng.normal(size=w.shape), offset)

    def fooled(*surrogates):
        return jrb.model_mimic(teacher, x, None, threat, None, 12, surrogates=surrogates).success

    assert fooled().sum() + 8 <= fooled(similar).sum() <= fooled(opposite, similar).sum() + 2
    once = blackbox.transfer_attack(teacher, x, None, threat, surrogates=teacher)
    needed = np.abs(x @ w + offset)[:, 0] / (0.03 * np.abs(w).sum())
    np.testing.assert_array_equal(once.success, needed < 1)
    np.testing.assert_array_equal(once.transferred, once.success)
    assert (once.total_queries, once.students) == (32, [])


def test_transfer_with_varied_images(digit_net, digits):
    x, y, threat = digits[0][:32], digits[1][:32], jrb.Linf(0.1)
    other = jrb.train(jrb.nets.FC(hidden=(32,), rngs=nnx.Rngs(1)), *digits, epochs=5)
    result = blackbox.transfer_attack(jrb.as_model(digit_net), x, y, threat, surrogates=other)
    assert jrb.accuracy(digit_net, result.x_adv, y) == 1 - result.success.mean() < 0.5
    assert np.abs(result.x_adv - x).max() <= threat.eps


def test_distillation_loss_and_step():
    student, labels = np.float32([[1, 2, 0]]), np.array([0])
    teacher = np.float32([[np.log(0.8), np.log(0.2), -np.inf]])
    soft = special.rel_entr(special.softmax(teacher / 2), special.softmax(student / 2)).sum()
    expected = -0.3 * special.log_softmax(student)[0, 0] + 0.7 * 4 * soft
    assert losses.distillation(student, teacher, labels, 0.3, 2.0)[0] == pytest.approx(
        expected, 1e-5
    )

    net, logits = jrb.nets.LogisticRegression((6,), 3, rngs=nnx.Rngs(0)), HOLDOUT[:, :3] * 2
    state, key = TrainState.create(net, optax.adam(0.05)), jax.random.key(0)
    for _ in range(500):
        state, _ = distill_step(state, HOLDOUT, logits, key, label_weight=0)
    np.testing.assert_allclose(
        *(special.softmax(z, 1) for z in (state.net(X), X[:, :3] * 2)), atol=5e-3
    )
