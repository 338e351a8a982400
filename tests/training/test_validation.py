import shutil

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from toys import STORED, uniform
from trainees import ADAM, ROBUST, X, Y, custom, logistic, weights

import jaxrobust as jrb
from jaxrobust import training
from jaxrobust.training import Validation, load_history
from jaxrobust.training.sharded import Trainer
from jaxrobust.training.validation import Validator

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

HELD_OUT = uniform(40, 6, seed=1)
# Training soon fits what is wrong for these.
MISLED = HELD_OUT, np.int32(HELD_OUT[:, 0] < HELD_OUT[:, 1])
RUN = {"optimizer": ADAM, "epochs": 4, "batch_size": 16, "ema": 0.8, "validation": MISLED}


def test_the_figures_equal_the_closed_form_for_several_threats():
    x, y, history = HELD_OUT, 1 - MISLED[1], []
    validation = Validation(x, y, [jrb.Linf(0.1, None), jrb.L2(0.2, None)])
    objective = training.IntervalBound(jrb.Linf(0.05))
    options = {"learning_rate": 0.1, "epochs": 5, "batch_size": 10, "log": history.append}
    net = jrb.train(logistic(), X, Y, objective, validation=validation, **options)
    w, record = np.asarray(net.output.kernel[:, 0]), history[history[-1]["best_epoch"] - 1]
    leads = (2 * y - 1) * (x @ w + float(net.output.bias[0]))
    survive = leads > np.array([[0.1 * np.abs(w).sum()], [0.2 * np.linalg.norm(w)]])
    assert 0 < survive.all(axis=0).mean() < np.mean(leads > 0)
    expected = {
        "accuracy": np.mean(leads > 0),
        "loss": np.logaddexp(0, -leads).mean(),
        "robust_accuracy_1": survive[0].mean(),
        "robust_accuracy_2": survive[1].mean(),
        "robust_accuracy": survive.all(axis=0).mean(),
        "interval_accuracy": survive.all(axis=0).mean(),
    }
    assert {name: record[f"validation_{name}"] for name in expected} == pytest.approx(
        expected, 1e-5
    )


def test_the_best_epoch_is_returned_and_saved_and_patience_stops(tmp_path):
    nets, path = {}, tmp_path / "run"
    options = RUN | {"epochs": 30, "patience": 3, "checkpoint": path, "resume": True}
    options["on_epoch"] = lambda epoch, _, net: nets.update({epoch: net})
    for _ in range(2):  # A run that has stopped stays stopped.
        net, history = jrb.train(custom(), X, Y, ROBUST, **options), load_history(path)
        scores = [record["validation_robust_accuracy"] for record in history]
        best = history[-1]["best_epoch"]
        assert scores[best - 1] == max(scores) > scores[-1]
        assert len(history) == len(nets) == best + 3
        chex.assert_trees_all_equal(*map(weights, (net, nets[best], jrb.load_net(path, custom()))))
    legend = jrb.report.training_curves(history).axes[1].get_legend_handles_labels()
    lines = dict(zip(*legend[::-1], strict=True))
    assert list(lines["under attack, validation"].get_ydata()) == scores
    assert lines[f"kept: epoch {best}"].get_xdata()[0] == best


def test_patience_waits_for_the_ramp():
    history, options = [], RUN | {"epochs": 30, "patience": 1, "ramp_epochs": 6}
    jrb.train(custom(), X, Y, ROBUST, **options, log=history.append)
    assert len(history) == 7


@pytest.mark.parametrize(
    ("owner", "method", "calls"),
    [(Trainer, "step", 2), (Trainer, "step", 4), (Trainer, "step", 11), (Validator, "measure", 1)],
)
@pytest.mark.parametrize("death", [KeyboardInterrupt, SystemExit])
def test_a_stopped_run_resumes_to_the_same_file(tmp_path, monkeypatch, owner, method, calls, death):
    """The file holds the weights, the average, the best network and the history."""
    unbroken = jrb.train(custom(), X, Y, ROBUST, **RUN, checkpoint=tmp_path / "whole")
    assert load_history(tmp_path / "whole")[-1]["best_epoch"] < 3
    options = RUN | {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0, "resume": True}
    original, left = getattr(owner, method), iter(range(calls))

    def dying(*arguments, **named):
        if next(left, None) is None:
            raise death
        return original(*arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, dying)
        with pytest.raises(death):
            jrb.train(custom(), X, Y, ROBUST, **options)
    resumed = jrb.train(custom(), X, Y, ROBUST, **options)
    chex.assert_trees_all_equal(weights(resumed), weights(unbroken))
    assert (tmp_path / "run").read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_version_3_run_resumes_to_what_it_would_have_reached(tmp_path):
    """The stored run was stopped in its third epoch. Never regenerate it."""
    path = shutil.copy(STORED / "version3.safetensors", tmp_path)
    stored = load_history(path)
    resumed = jrb.train(logistic(), X, Y, ROBUST, **RUN, checkpoint=path, resume=True)
    history = []
    unbroken = jrb.train(logistic(), X, Y, ROBUST, **RUN, log=history.append)
    chex.assert_trees_all_close(weights(resumed), weights(unbroken), atol=1e-5)
    assert load_history(path)[:2] == stored
    for found, expected in zip(load_history(path), history, strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-3)


def test_a_run_validated_against_fewer_threats_does_not_resume(tmp_path):
    options = {"epochs": 1, "checkpoint": tmp_path / "run", "resume": True}
    jrb.train(logistic(), X, Y, validation=MISLED, **options)
    with pytest.raises(jrb.InputError, match=r"validation_threat\.count = 0"):
        jrb.train(logistic(), X, Y, validation=Validation(*MISLED, jrb.L2(0.1)), **options)


def test_files_with_no_history():
    assert load_history(STORED / "version2.safetensors") == []
    with pytest.raises(jrb.InputError, match="no training run"):
        load_history(STORED / "version1-start.safetensors")


class Trap(nnx.Module):
    """Once `depth` has grown it is wrong halfway along every step, and right at both ends."""

    def __init__(self):
        self.depth = nnx.Param(jnp.float32(0))

    def __call__(self, x):
        return jnp.c_[self.depth[...] / (1 + ((x - 0.55) / 0.03) ** 2) - 2, -jnp.ones_like(x)]


@pytest.mark.parametrize(("stop", "epochs"), [(True, 3), (False, 5)])
def test_a_collapse_is_caught(stop, epochs):
    x, y, history = np.full((20, 1), 0.5), np.ones(20, int), []
    deepen = optax.stateless(lambda gradients, _: {"depth": jnp.float32(0.4)})
    options = {"optimizer": deepen, "epochs": 5, "log": history.append}
    options["validation"] = Validation(x, y, stop_on_collapse=stop)
    one_step = training.SaddlePoint(jrb.Linf(0.1), jrb.attacks.FGSM())
    with pytest.warns(UserWarning, match="collapsed.*100.0%.*0.0%.*that of epoch 1"):
        net = jrb.train(Trap(), x, y, one_step, **options)
    assert [record["collapsed"] for record in history] == [False, False, *[True] * (epochs - 2)]
    assert net.depth[...] == pytest.approx(0.4)


def test_a_network_that_hides_its_gradients_is_not_called_robust():
    class Hidden(nnx.Linear):
        def __call__(self, x):
            return super().__call__(jnp.where(x > 0.5, 1.0, 0.0) + 0 * jnp.sin(x))

    history, validation = [], Validation(X, Y, jrb.Linf(0.5))
    net = Hidden(6, 2, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="no gradient"):
        jrb.train(net, X, Y, epochs=1, validation=validation, log=history.append)
    assert history[0]["validation_robust_accuracy"] == 0


def test_an_eps_for_each_training_example_is_not_used_to_validate():
    objective = training.SaddlePoint(jrb.Linf(np.linspace(0, 0.1, len(X))))
    with pytest.raises(jrb.InputError, match="validation needs its own"):
        jrb.train(logistic(), X, Y, objective, validation=(X, Y))


def test_later_epochs_compile_nothing(compilations):
    counts, objective = [], training.MixedBound(jrb.Linf(0.05))
    with compilations() as seen:
        jrb.train(custom(), X, Y, objective, **RUN, log=lambda _: counts.append(len(seen)))
    assert counts[0] == counts[-1]
