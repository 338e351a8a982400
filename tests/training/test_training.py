from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special
from trainees import ADAM, ROBUST, SGD, X, Y, custom, logistic, weights

import jaxrobust as jrb
from jaxrobust.runtime.checkpoints import open_checkpoint
from jaxrobust.training import Recipe, SaddlePoint, Standard, TrainState, train_step
from jaxrobust.training.sharded import Trainer

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("objective", "eps"), [(Standard(), 0), (SaddlePoint(jrb.Linf(0.2, None)), 0.05)]
)
def test_one_step_matches_the_gradient_by_hand(objective, eps):
    net = logistic()
    w, sign = np.asarray(net.output.kernel[:, 0]), 2.0 * Y - 1
    recipe = Recipe(objective, ramp_steps=4.0, weight_decay=0.1, l1_decay=0.01)
    state, loss = train_step(TrainState.create(net, SGD), recipe, X, Y, KEY)
    worst = X - eps * np.outer(sign, np.sign(w))
    penalty = 0.1 * w @ w + 0.01 * np.abs(w).sum()
    assert loss == pytest.approx(np.logaddexp(0, -sign * (worst @ w)).mean() + penalty, rel=1e-5)
    gradient = (special.expit(worst @ w) - Y) @ worst / len(X) + 0.2 * w + 0.01 * np.sign(w)
    np.testing.assert_allclose(state.net.output.kernel[:, 0], w - 0.5 * gradient, atol=1e-6)


def test_batch_statistics_move_once_a_step_and_not_during_the_attack():
    net = custom()
    state, _ = train_step(TrainState.create(net, SGD), Recipe(SaddlePoint(jrb.Linf(0))), X, Y, KEY)
    expected = 0.1 * net.layers[0](X).mean(axis=0)
    np.testing.assert_allclose(state.net.layers[1].mean[...], expected, atol=1e-6)
    assert not net.layers[1].mean[...].any()


def test_dropout_draws_afresh_each_step():
    state, losses = TrainState.create(custom(), optax.sgd(0.0)), []
    for _ in range(3):
        state, loss = train_step(state, Recipe(Standard()), X, Y, KEY)
        losses.append(float(loss))
    assert len(set(losses)) == 3


@pytest.mark.parametrize("optimizer", [ADAM, optax.adamw(1e-2), optax.lbfgs()])
@pytest.mark.slow
def test_learns_with_any_optimizer(optimizer):
    net = jrb.train(logistic(), X, Y, optimizer=optimizer, epochs=300)
    assert jrb.accuracy(net, X, Y) >= 0.9


def test_seeded_and_repeatable():
    a, b, c = (
        weights(jrb.train(custom(), X, Y, ROBUST, optimizer=ADAM, epochs=2, batch_size=16, seed=s))
        for s in (0, 0, 1)
    )
    chex.assert_trees_all_equal(a, b)
    assert not np.allclose(a["layers"][0]["kernel"], c["layers"][0]["kernel"])


def test_new_weights_eps_ramp_and_ragged_batches_compile_nothing(compilations):
    jrb.train(logistic(), X[:32], Y[:32], ROBUST, optimizer=ADAM, epochs=1, batch_size=16)
    net, objective = logistic(1), SaddlePoint(jrb.Linf(1))
    with compilations() as seen:
        jrb.train(net, X, Y, objective, optimizer=ADAM, epochs=3, batch_size=16, ramp_epochs=2)
    assert seen == []


def test_robust_training_hardens_a_network(digit_net, digits):
    threat, train_set = jrb.Linf(0.1), jrb.load_data("mnist-sample", "train")
    robust = jrb.train(digit_net, *train_set, SaddlePoint(threat), epochs=4, learning_rate=5e-3)
    assert jrb.run_attack(digit_net, *digits, threat).robust_accuracy < 0.1
    assert jrb.run_attack(robust, *digits, threat).robust_accuracy > 0.55


@pytest.mark.parametrize("stop_after", [1, 3, 4, 6, 11])
def test_resumes_from_any_step_to_the_same_weights(tmp_path, monkeypatch, stop_after):
    options = {"optimizer": ADAM, "epochs": 3, "batch_size": 16, "ramp_epochs": 2}
    unbroken = jrb.train(custom(), X, Y, ROBUST, **options)
    options |= {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0, "resume": True}

    step = Trainer.step

    def dying_step(trainer, *batch):
        if trainer.state.step == stop_after:
            raise KeyboardInterrupt
        return step(trainer, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", dying_step)
        with pytest.raises(KeyboardInterrupt):
            jrb.train(custom(), X, Y, ROBUST, **options)
    resumed = jrb.train(custom(), X, Y, ROBUST, **options)
    chex.assert_trees_all_equal(weights(resumed), weights(unbroken))
    chex.assert_trees_all_equal(weights(jrb.load_net(tmp_path / "run", custom())), weights(resumed))


def test_another_run_neither_resumes_nor_overwrites(tmp_path):
    run = {"net": logistic(), "x": X, "y": Y, "objective": ROBUST, "checkpoint": tmp_path / "run"}
    jrb.train(**run)
    saved = run["checkpoint"].read_bytes()
    for change, cause in [
        ({"resume": False}, "already exists"),
        ({"seed": 1}, "seed = 0"),
        ({"epochs": 11}, "epochs = 10"),
        ({"y": 1 - Y}, "data"),
        ({"ema": 0.9}, "ema = None"),
        ({"validation": (X, Y)}, "validation = None"),
        ({"net": logistic(1)}, "initial_weights"),
        ({"objective": SaddlePoint(jrb.Linf(0.1))}, "objective.threat.eps = 0.05"),
        ({"objective": replace(ROBUST, threat=jrb.L2(0.05))}, "objective.threat.norm = Linf"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            jrb.train(**{**run, "resume": True, **change})
    assert run["checkpoint"].read_bytes() == saved


def test_ctrl_c_saves_the_last_finished_step(tmp_path, monkeypatch):
    step = Trainer.step

    def dying_step(trainer, *batch):
        if trainer.state.step == 3:
            raise KeyboardInterrupt
        return step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", dying_step)
    with pytest.raises(KeyboardInterrupt):
        jrb.train(logistic(), X, Y, batch_size=4, checkpoint=tmp_path / "run")
    assert open_checkpoint(tmp_path / "run").metadata["training"]["step"] == 2


def as_on_another_cpu(net):
    graph, state = nnx.split(net)
    return nnx.merge(
        graph, jax.tree.map(lambda w: w * np.float32(1 + 2e-7) if w.dtype == "f4" else w, state)
    )


def test_a_start_that_differs_in_its_last_bits_resumes(tmp_path):
    run = {"x": X, "y": Y, "optimizer": SGD, "checkpoint": tmp_path / "run", "resume": True}
    jrb.train(logistic(), **run, epochs=1)
    resumed = jrb.train(as_on_another_cpu(logistic()), **run, epochs=2)
    np.testing.assert_array_equal(
        resumed(X), jrb.train(logistic(), X, Y, optimizer=SGD, epochs=2)(X)
    )


def test_a_plain_function_is_an_objective(tmp_path):
    def objective(net, x, y, key, strength):
        return jrb.losses.cross_entropy(net(x), y)

    found = jrb.train(logistic(), X, Y, objective, checkpoint=tmp_path / "run")
    np.testing.assert_allclose(found(X), jrb.train(logistic(), X, Y)(X), atol=1e-6)


@pytest.mark.parametrize("objective", [jrb.training.Distillation(), jrb.training.LogitMatching()])
def test_a_student_learns_a_teachers_logits(objective):
    logits = np.asarray(logistic(5)(X - 0.5)) * 3
    student = jrb.train(logistic(), X, logits, objective, optimizer=optax.adam(0.1), epochs=300)
    assert jrb.accuracy(student, X, logits.argmax(axis=1)) > 0.95
    with pytest.raises(jrb.InputError, match="teacher's logits"):
        jrb.train(logistic(), X, Y, objective)


def test_any_attack_can_be_the_inner_one():
    """On a linear model that is right with room to spare, APGD too ends at the worst corner."""
    net, threat = logistic(), jrb.Linf(1e-4, None)
    y = jrb.predict(net, X).argmax(axis=1)
    objectives = SaddlePoint(threat, jrb.attacks.APGD(5)), jrb.training.RobustLogistic(threat)
    found, exact, plain = (
        train_step(TrainState.create(net, SGD), Recipe(objective), X, y, KEY)[1]
        for objective in (*objectives, Standard())
    )
    assert abs(found - exact) < 0.05 * (exact - plain)


def test_a_diverged_run_keeps_its_last_good_checkpoint(tmp_path):
    blows_up = optax.sgd(lambda step: jnp.where(step < 2, 0.5, jnp.inf))
    with pytest.raises(jrb.TrainingDiverged, match=r"step 3.*last good step, 2"):
        jrb.train(logistic(), X, Y, optimizer=blows_up, checkpoint=tmp_path / "run")
    good = jrb.train(logistic(), X, Y, optimizer=SGD, epochs=2)
    np.testing.assert_allclose(jrb.load_model(tmp_path / "run")(X), good(X), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": X * 255, "objective": ROBUST}, "outside the bounds"),
        ({"y": Y * 2}, "0 to 1"),
        ({"x": X[:0], "y": Y[:0]}, "number of training examples"),
        ({"objective": SaddlePoint(jrb.L2())}, "finite eps"),
        ({"objective": jrb.L2(1)}, "expected an objective"),
        ({"epochs": 0}, "epochs"),
        ({"ramp_epochs": 11}, "would not reach eps"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"optimizer": "lion"}, "'adam', 'sgd'"),
        ({"optimizer": SGD, "clip_norm": 1}, "clip_norm or optimizer"),
        ({"ema": 1}, "ema must be at least 0 and below 1"),
        ({"patience": 2}, "patience needs validation"),
        ({"y": None}, "y is None"),
        ({"x": X.tolist(), "y": None}, "y is None"),
        ({"y": np.full((50, 2), 0.4)}, "no soft label"),
        ({"validation": X}, "must be a pair"),
        ({"validation": (X, Y + 1)}, "the validation y"),
        ({"validation": (X + 1, Y), "objective": ROBUST}, "the validation x ranges"),
        ({"resume": True}, "needs the checkpoint"),
    ],
)
def test_bad_input(change, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.train(**{"net": logistic(), "x": X, "y": Y, **change})


@pytest.mark.slow
@pytest.mark.parametrize("threat", [jrb.L0(6), jrb.Patch(3)], ids=["l0", "patch"])
def test_training_against_a_sparse_threat_hardens_a_network(threat, digit_net, digits):
    objective = jrb.training.SaddlePoint(threat)
    net = jrb.train(digit_net, *jrb.load_data("mnist-sample", "train"), objective, epochs=6)
    x, y = (part[:200] for part in digits)
    before, after = (
        jrb.run_attack(one, x, y, threat, jrb.attacks.SparsePGD(10)).robust_accuracy
        for one in (digit_net, net)
    )
    assert after > before + 0.1
