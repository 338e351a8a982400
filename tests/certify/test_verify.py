import json
import threading

import jax
import jax.numpy as jnp
import milp
import numpy as np
import pytest
from toys import NORMS, labels_of, layers, lengths, linear, mlp, mlp_params, uniform

import jaxrobust as jrb
from jaxrobust.attacks import PGD, Stage
from jaxrobust.bounds import accelerator, solver
from jaxrobust.certify import complete, verify

pytestmark = pytest.mark.usefixtures("compile_quickly")


@pytest.fixture
def feeble_first_attack(monkeypatch):
    """So that only branches can lead to an adversarial example."""
    monkeypatch.setattr(
        complete, "_FIRST_ATTACK", Stage("PGD", PGD(steps=1, step_size=1e-9, random_start=False))
    )


def assert_evidence_holds(found, model, x, y, threat):
    assert (labels_of(model, found.x_adv) != y)[found.broken].all()
    assert (lengths(threat, found.x_adv - x) <= threat.eps * (1 + 1e-6)).all()
    np.testing.assert_array_equal(found.x_adv[~found.broken], x[~found.broken])
    np.testing.assert_array_equal(found.certified, found.margin > 0)


def against_the_exact_distance(sizes, norm, seeds, gap):
    branches = 0
    for seed in seeds:
        params, x = mlp_params(sizes, seed), uniform(2, sizes[0], seed=seed)
        model = jrb.as_model(layers, params)
        y = labels_of(model, x)
        exact = np.array(
            [milp.distance(params, *row, norm.order) for row in zip(x, y, strict=True)]
        )
        x, y, reachable = x.repeat(2, axis=0), y.repeat(2), np.isfinite(exact).repeat(2)
        eps = np.where(reachable, np.outer(exact, [1 - gap, 1 + gap]).ravel(), sizes[0])
        found, is_over = verify(model, x, y, norm(eps), 60), reachable & [False, True] * 2
        np.testing.assert_array_equal(found.broken, is_over, f"seed {seed}")
        np.testing.assert_array_equal(found.certified, ~is_over, f"seed {seed}")
        assert_evidence_holds(found, model, x, y, norm(eps))
        branches += found.branches.sum()
    assert branches > 4 * len(seeds)


@pytest.mark.usefixtures("feeble_first_attack")
@pytest.mark.parametrize(
    ("sizes", "norm", "gap"),
    [
        ([2, 10, 10, 3], jrb.Linf, 0.002),
        ([16, 10, 10, 3], jrb.Linf, 0.002),
        pytest.param([5, 8, 8, 8, 2], jrb.Linf, 0.002, marks=pytest.mark.slow),
        pytest.param([3, 10, 10, 3], jrb.L1, 0.01, marks=pytest.mark.slow),
        pytest.param([12, 8, 8, 2], jrb.L1, 0.01, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow
def test_verdicts_equal_a_mixed_integer_programs_on_both_sides_of_the_distance(sizes, norm, gap):
    against_the_exact_distance(sizes, norm, range(5), gap)


@pytest.mark.parametrize("norm", NORMS)
def test_a_ball_cut_by_the_box_has_its_closed_form(norm):
    """Two features have only 0.05 of room, so the other ten must do the rest."""
    x = np.float32([[0.05, 0.05, *[0.5] * 10]])
    model = linear(np.ones((12, 1)), [1.1 - x.sum()])
    exact = np.linalg.norm([0.05, 0.05, *[0.1] * 10], norm.order)
    found = verify(model, x[[0, 0]], [1, 1], norm([[0.99 * exact], [1.01 * exact]]), 60)
    assert (found.certified.tolist(), found.broken.tolist()) == ([True, False], [False, True])


@pytest.mark.usefixtures("feeble_first_attack")
def test_max_pools_are_split():
    """The sum of the maxima less the sum of the means is never negative, which no line shows."""

    def net(shift, x):
        pools = x[:, :8].reshape(len(x), 2, 4)
        twice = jnp.maximum(pools[..., :2].max(axis=2), pools[..., 2:].max(axis=2))
        return (pools.max(axis=2) - twice).sum(axis=1) + x[:, 0] * 0.1 + shift

    x, threat = np.full((1, 12), 0.5, np.float32), jrb.Linf(0.2)
    robust, broken = (jrb.as_model(net, np.float32(shift)) for shift in (-0.025, -0.035))
    assert not jrb.certify.bounds(robust, x, [1], threat).certified.any()
    found = verify(robust, x, [1], threat, 60)
    assert 0 < found.margin[0] <= 0.005
    assert found.branches[0] > 1
    assert verify(broken, x, [1], threat, 60).broken.all()


@pytest.mark.usefixtures("feeble_first_attack")
@pytest.mark.parametrize("features", [2, 12])
def test_branches_lead_to_a_needle_that_gradients_miss(features):
    def net(x):
        return 0.5 - jax.nn.relu(1 - 200 * jnp.abs(x - 0.537).sum(axis=1) / features)

    x, threat = np.full((1, features), 0.5, np.float32), jrb.Linf(0.1)
    found = verify(net, x, [1], threat, 60)
    assert found.broken.all()
    assert_evidence_holds(found, jrb.as_model(net), x, [1], threat)


def test_a_subclass_of_a_box_has_its_own_worst_drop_used():
    class Brighter(jrb.Linf):
        def project(self, x_adv, x):
            return jnp.clip(x_adv, x, x + self.eps)

        def limits(self, x):
            return self.eps_for(x)

        def worst_drop(self, gradient, x):
            return (jnp.maximum(-gradient, 0) * self.eps_for(x)).sum()

    found = verify(lambda x: x[:, 0] - 0.5, [[0.55], [0.45]], [1, 0], Brighter(0.1))
    assert (found.certified.tolist(), found.broken.tolist()) == ([True, False], [False, True])


def test_an_interrupt_keeps_what_was_decided(monkeypatch):
    def decide(prover, row, *rest):
        if row == 2:
            raise KeyboardInterrupt
        return original(prover, row, *rest)

    original = complete.Prover._decide
    monkeypatch.setattr(complete.Prover, "_decide", decide)
    with pytest.raises(jrb.Interrupted) as stopped:
        verify(lambda x: x[:, 0] - 0.5, [[0.9], [0.55], [0.8]], [1, 1, 1], jrb.Linf(0.1))
    assert stopped.value.finished.tolist() == [True, True, False]
    assert stopped.value.partial.undecided.tolist() == [False, False, True]


class TestLimits:
    MODEL, X, THREAT = mlp([20, 24, 24, 3], seed=2), uniform(12, 20), jrb.Linf(0.11)

    @pytest.fixture(scope="class")
    @classmethod
    def unlimited(cls):
        return verify(cls.MODEL, cls.X, labels_of(cls.MODEL, cls.X), cls.THREAT, None)

    def test_without_them_all_is_decided_and_easy_examples_never_branch(self, unlimited):
        y = labels_of(self.MODEL, self.X)
        assert not unlimited.undecided.any()
        easy = jrb.certify.bounds(self.MODEL, self.X, y, self.THREAT, "ibp").certified
        assert not unlimited.branches[easy].any()
        assert unlimited.branches[unlimited.certified].max() > 2
        assert "Undecided: 0 of 12" in repr(unlimited)

    @pytest.mark.parametrize("limit", [{"seconds": 0}, {"memory": 1000}])
    def test_past_one_an_example_is_undecided(self, unlimited, limit):
        found = verify(self.MODEL, self.X, labels_of(self.MODEL, self.X), self.THREAT, **limit)
        assert found.undecided[unlimited.branches > 0].all()
        assert not (found.certified & unlimited.broken).any()
        assert (found.margin[found.undecided] <= 0).all()

    @pytest.mark.parametrize("limit", [{"seconds": -1}, {"seconds": "5"}, {"memory": 0}])
    def test_a_senseless_one_is_refused(self, limit):
        with pytest.raises(jrb.InputError, match=next(iter(limit))):
            verify(self.MODEL, self.X, [0] * 12, self.THREAT, **limit)


def test_a_misclassified_example_is_broken_where_it_stands_and_none_is_no_error():
    model, x = mlp([4, 8, 3]), uniform(3, 4)
    found = verify(model, x, (labels_of(model, x) + 1) % 3, jrb.Linf(0.1))
    assert found.broken.all()
    np.testing.assert_array_equal(found.x_adv, x)
    assert verify(model, x[:0], np.zeros(0, int), jrb.Linf(0.1)).x_adv.shape == (0, 4)


def test_a_tie_within_rounding_is_left_undecided_at_once():
    def net(x):
        return (
            jax.nn.relu(x - 0.5).sum(axis=1)
            - jax.nn.relu(x[:, ::-1] - 0.5)[:, :1].sum(axis=1)
            + 1e-9
        )

    for features in 2, 10:
        found = verify(net, np.full((1, features), 0.5), [1], jrb.Linf(0.1), None)
        assert not found.certified.any()


def test_branching_goes_on_until_the_lead_survives_the_head():
    def lead(x):
        return (
            jax.nn.relu(x[:, :3] - x[:, 9:]).sum(axis=1)
            - jax.nn.relu(x[:, :3] - x[:, 9:] - 1e-3).sum(axis=1)
            + 0.1
        )

    def net(x):
        return jax.nn.softmax(jnp.stack([0 * lead(x), lead(x)], axis=1)).astype(jnp.bfloat16)

    found = verify(net, np.full((1, 12), 0.5), [1], jrb.Linf(0.2), 60)
    assert found.branches[0] > 0
    assert 2.0**-7 < found.margin[0] <= 0.1


def test_the_first_bounds_keep_to_a_multiple_of_the_work_allowed():
    model, x, threat = mlp([30, 80, 80, 80, 80, 2]), uniform(1, 30), jrb.Linf(1e-3)
    y = labels_of(model, x)
    assert not jrb.certify.bounds(model, x, y, threat, method="ibp").certified[0]
    prover = complete.Prover(jrb.runtime.Task.of(model, x, y, threat))

    def outcome(work):
        ((_, found),) = prover.outcomes(np.arange(1), complete.Effort.complete(work), False)
        return found

    assert outcome(1e3).margin <= 0 < outcome(1e9).margin
    assert outcome(1e9).branches == 0


def test_leaving_early_stops_the_threads():
    model, x = mlp([30, 80, 80, 80, 2]), uniform(4, 30)
    task = jrb.runtime.Task.of(model, x, labels_of(model, x), jrb.Linf([0, 0.03, 0.03, 0.03]))
    before = set(threading.enumerate())
    outcomes = complete.Prover(task).outcomes(np.arange(4), complete.Effort.complete(), False)
    next(outcomes)
    outcomes.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.slow
@pytest.mark.parametrize("activation", [jax.nn.relu, jnp.tanh])
def test_the_compiled_search_for_accelerators_finds_the_same_bounds(monkeypatch, activation):
    def net(params, x):
        return layers(
            params[2:], activation(layers(params[1:2], activation(layers(params[:1], x))))
        )

    model, x = jrb.as_model(net, mlp_params([20, 24, 24, 3], seed=2)), uniform(12, 20)
    arguments = model, x, labels_of(model, x), jrb.Linf(0.11 if activation is jax.nn.relu else 0.08)
    monkeypatch.setattr(accelerator, "is_present", lambda: False)
    plain = jrb.certify.bounds(*arguments, stop_early=False), verify(*arguments, None)
    monkeypatch.setattr(accelerator, "is_present", lambda: True)
    monkeypatch.setattr(accelerator, "WIDTH", 16)
    monkeypatch.setattr(solver, "_WORTH_ACCELERATING", 0)
    monkeypatch.setattr(solver, "_FEWEST_COLUMNS", 0)
    monkeypatch.setattr(solver.ascent, "ascend", None)
    compiled = jrb.certify.bounds(*arguments, stop_early=False), verify(*arguments, None)
    np.testing.assert_allclose(compiled[0].margin, plain[0].margin, atol=0.02)
    np.testing.assert_array_equal(compiled[1].certified, plain[1].certified)
    assert compiled[1].branches.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "eps", "count", "least"),
    [("mnist_cnn_a_adv", 0.3, 8, 6), ("cifar_sigmoid", 2 / 255, 15, 6)],
)
def test_published_networks(shared, name, eps, count, least):
    data = np.load(shared / "zoo" / f"{name.split('_')[0]}200.npz")
    model = jrb.load_model(shared / "zoo" / f"{name}.onnx")
    found = verify(model, data["x"][:count] / np.float32(255), data["y"][:count], jrb.Linf(eps), 60)
    attackable = json.loads((shared / "zoo" / "results.json").read_text())[name]["attackable"]
    assert found.broken[[row for row in attackable if row < count]].all()
    assert found.certified.sum() >= least
