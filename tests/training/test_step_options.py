"""Averaging, weight perturbation, soft labels and several threats, against closed forms."""

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special
from trainees import ROBUST, SGD, X, Y, custom, logistic, weights

import jaxrobust as jrb
from jaxrobust import training
from jaxrobust.training import Recipe, SaddlePoint, Several, TrainState, train_step

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
W, SIGN = np.float64(logistic().output.kernel[:, 0]), 2.0 * Y - 1


def stepped(recipe, y=Y):
    state, loss = train_step(TrainState.create(logistic(), SGD), recipe, X, y, KEY)
    return np.asarray(state.net.output.kernel[:, 0]), float(loss)


def test_the_average_weighs_every_step_and_not_the_start():
    steps = []
    jrb.train(custom(), X, Y, optimizer=SGD, epochs=4, on_epoch=lambda *a: steps.append(a[2]))
    shares = 0.6 ** np.arange(4)[::-1]
    expected = jax.tree.map(lambda *all_: np.average(all_, 0, shares), *map(weights, steps))
    found = jrb.train(custom(), X, Y, optimizer=SGD, epochs=4, ema=0.6)
    chex.assert_trees_all_close(weights(found), expected, atol=1e-6)


def test_the_average_of_bfloat16_weights_keeps_small_steps():
    net = nnx.Linear(6, 2, param_dtype="bfloat16", rngs=nnx.Rngs(0))
    state = TrainState.create(net, SGD, averaged=True)
    state, _ = train_step(state, Recipe(training.Standard(), ema=0.999), X, Y, KEY)
    assert state.average["kernel"].dtype == np.float32
    np.testing.assert_array_equal(state.averaged_net.kernel[...], state.net.kernel[...])


def test_weight_perturbation_takes_the_gradient_uphill_on_the_same_attack():
    worst = X - 0.2 * np.outer(SIGN, np.sign(W))

    def gradient(w):
        return (special.expit(worst @ w) - Y) @ worst / len(X)

    uphill = W + 0.3 * np.linalg.norm(W) * gradient(W) / np.linalg.norm(gradient(W))
    found, _ = stepped(Recipe(SaddlePoint(jrb.Linf(0.2, None)), weight_perturbation=0.3))
    np.testing.assert_allclose(found, W - 0.5 * gradient(uphill), atol=1e-6)


def test_soft_labels_and_smoothing_follow_the_same_gradient():
    soft = 0.8 * np.eye(2, dtype="f4")[Y] + 0.1
    expected = W - 0.5 * (special.expit(X @ W) - soft[:, 1]) @ X / len(X)
    for labels, options in (soft, {}), (Y, {"label_smoothing": 0.2}):
        net = jrb.train(logistic(), X, labels, optimizer=SGD, epochs=1, **options)
        np.testing.assert_allclose(net.output.kernel[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "kind", ["SaddlePoint", "TRADES", "IntervalBound", "MixedBound", "RobustLogistic"]
)
def test_every_objective_takes_soft_labels(kind):
    recipe = Recipe(getattr(training, kind)(jrb.Linf(0.1, None)))
    np.testing.assert_allclose(
        stepped(recipe, np.eye(2, dtype="f4")[Y])[0], stepped(recipe)[0], atol=1e-6
    )


def test_sgd_with_clipping_moves_by_the_clipped_length():
    start = logistic()
    net = jrb.train(start, X, Y, optimizer="sgd", learning_rate=1, clip_norm=1e-3, epochs=1)
    change = optax.tree.sub(weights(net), weights(start))
    assert optax.tree.norm(change) == pytest.approx(1.9e-3, rel=1e-3)  # Nesterov's first step.


@pytest.mark.parametrize(("combine", "reduce"), [("worst", np.max), ("mean", np.mean)])
def test_several_threats_equal_the_closed_form(combine, reduce):
    """Which threat is the worse one differs from example to example."""
    eps = np.float32(np.linspace(0, 0.4, len(X)))
    objective = Several(
        [SaddlePoint(jrb.Linf(eps, None)), training.RobustLogistic(jrb.L2(0.4, None))], combine
    )
    drops = eps * np.abs(W).sum(), 0.4 * np.linalg.norm(W)
    losses = [np.logaddexp(0, -SIGN * (X @ W) + drop) for drop in drops]
    assert 0 < np.mean(losses[0] > losses[1]) < 1
    history = []
    jrb.train(logistic(), X, Y, objective, epochs=1, log=history.append)
    assert history[0]["loss"] == pytest.approx(reduce(losses, axis=0).mean(), rel=1e-5)
    assert history[0]["train_loss_2"] == pytest.approx(losses[1].mean(), rel=1e-5)


def test_a_run_with_other_threats_does_not_resume(tmp_path):
    def train(*others):
        objective = Several([ROBUST, *map(SaddlePoint, others)])
        jrb.train(logistic(), X, Y, objective, epochs=1, checkpoint=tmp_path / "run", resume=True)

    for _ in range(2):
        train(jrb.L2(0.1))
    with pytest.raises(jrb.InputError, match=r"objectives\.2\.threat\.eps = 0\.1"):
        train(jrb.L2(0.2))
    with pytest.raises(jrb.InputError, match="count = 2"):
        train(jrb.L2(0.1), jrb.L1(1))


def test_a_function_reports_its_own_metrics():
    def objective(net, x, y, key, strength):
        return training.Standard()(net, x, y, key, strength), {"first": x[:, 0], "eps": strength}

    history = []
    options = {"epochs": 2, "batch_size": 25, "ramp_epochs": 1, "log": history.append}
    jrb.train(logistic(), X, Y, objective, **options)
    assert [record["train_eps"] for record in history] == [0.75, 1]
    assert history[0]["train_first"] == pytest.approx(X[:, 0].mean())


def test_a_subclass_with_its_own_call_is_called():
    @jax.tree_util.register_static
    class Doubled(training.Standard):
        def __call__(self, *arguments):
            return 2 * super().__call__(*arguments)

    assert stepped(Recipe(Doubled()))[1] == pytest.approx(
        2 * stepped(Recipe(training.Standard()))[1]
    )
