import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from trainees import SGD, X, Y, logistic

import jaxrobust as jrb
from jaxrobust.bounds.intervals import Ranges
from jaxrobust.training import MixedBound, Recipe, TrainState, train_step
from jaxrobust.training.interval import warm_up_penalty

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)


def dense():
    return jrb.nets.CertifiableCNN((6,), 2, channels=(), hidden=(8,), rngs=nnx.Rngs(0))


def test_on_a_linear_model_both_parts_are_the_closed_form():
    threat, net = jrb.Linf(0.1, None), logistic()
    mixed = MixedBound(threat, 0.3, jrb.attacks.FGSM())
    found, exact = (o(net, X, Y, KEY, 1.0) for o in (mixed, jrb.training.RobustLogistic(threat)))
    np.testing.assert_allclose(found, exact, rtol=1e-5)


def test_loss_and_gradient_equal_intervals_by_hand_under_the_attacked_batchs_statistics():
    net, objective = dense(), MixedBound(jrb.Linf(0.1, None), 0.3)
    attacked = objective.search(net, X, Y, KEY, 1.0)

    def by_hand(net):
        layer, last = net.hidden[0], net.output
        kernel, sign = layer.linear.kernel[...], 2 * Y[:, None] - 1
        shown = attacked @ kernel
        scale = layer.norm.scale / jnp.sqrt(shown.var(axis=0) + 1e-5)
        centre, shown = ((z - shown.mean(0)) * scale + layer.norm.bias for z in (X @ kernel, shown))
        spread = 0.1 * jnp.abs(kernel).sum(axis=0) * jnp.abs(scale)
        w, b = (
            sign * (last.kernel[:, 1] - last.kernel[:, 0]),
            sign[:, 0] * (last.bias[1] - last.bias[0]),
        )
        worst = nnx.relu(jnp.where(w > 0, centre - spread, centre + spread))
        losses = [nnx.softplus(-(w * h).sum(axis=1) - b) for h in (nnx.relu(shown), worst)]
        return jnp.mean(0.7 * losses[0] + 0.3 * losses[1])

    def ours(net):
        return objective.measure(net, X, Y, attacked, 1.0)[0].mean()

    found, expected = (nnx.jit(nnx.value_and_grad(loss))(dense()) for loss in (ours, by_hand))
    chex.assert_trees_all_close(found, expected, atol=1e-5)


def test_running_statistics_move_once_a_step():
    state, _ = train_step(
        TrainState.create(dense(), SGD), Recipe(MixedBound(jrb.Linf(0))), X, Y, KEY
    )
    expected = 0.1 * dense().hidden[0].linear(X).mean(axis=0)
    np.testing.assert_allclose(state.net.hidden[0].norm.mean[...], expected, atol=1e-6)


def test_the_warm_up_penalises_only_wide_or_lopsided_layers():
    def penalty(centres, width):
        ends = np.float32(centres) - width / 2, np.float32(centres) + width / 2
        return warm_up_penalty(Ranges(None, (np.zeros(2), np.full(2, 0.1)), [ends]))

    assert penalty([1, -1], 0.2) == pytest.approx(0, abs=1e-5)
    assert penalty([1, -1], 0.8) == pytest.approx(1 - (0.1 / 0.8) / 0.5)
    # Against 4 that are off, one is on: its sum is a quarter, and its spread four times theirs.
    assert penalty([1, -1, -1, -1, -1], 0.1) == pytest.approx(2 * (1 - 0.25 / 0.5))


@pytest.mark.slow
def test_mixed_training_gives_a_network_that_is_certified(digits):
    threat, (x, y), history = jrb.Linf(0.1), (part[:300] for part in digits), []
    net = jrb.nets.CertifiableCNN(channels=(8, 16), hidden=(64,), rngs=nnx.Rngs(0))
    options = {"epochs": 5, "ramp_epochs": 2, "learning_rate": 0.01, "log": history.append}
    train_set = jrb.load_data("mnist-sample", "train")
    net = jrb.train(net, *train_set, MixedBound(threat), validation=(x, y), **options)
    certified = jrb.certify.bounds(net, x, y, threat, "ibp").certified
    assert certified.mean() > 0.8
    record = history[history[-1]["best_epoch"] - 1]
    assert record["validation_interval_accuracy"] == pytest.approx(certified.mean(), abs=0.01)
    assert not (certified & jrb.run_attack(net, x, y, threat).success).any()
