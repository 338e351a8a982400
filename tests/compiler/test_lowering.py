"""The compiled programs can be lowered for accelerators, with none present."""

import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from toys import mlp, uniform

import jaxrobust as jrb
from jaxrobust import attacks, training
from jaxrobust.bounds import accelerator, solver
from jaxrobust.certify import prover
from jaxrobust.runtime.tasks import Task

NET = jrb.nets.CNN((6, 6, 1), 3, channels=(2, 2), hidden=4, rngs=nnx.Rngs(0))
MODEL = jrb.as_model(lambda inner, x: jax.nn.softmax(inner(x)), jrb.as_model(NET))
X, Y, THREAT = uniform(2, 6, 6, 1), np.int32([0, 1]), jrb.L2(0.1)


def lowered(fn, *arguments):
    traced = jax.jit(fn).trace(*arguments)
    return [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu")]


def assert_full_precision(code):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", code)
    assert products
    assert all("HIGHEST" in product for product in products)


@pytest.mark.parametrize(
    ("attack", "threat"),
    [
        (attacks.PGD(), jrb.Linf(X / 10)),
        (attacks.FMN(), jrb.L1()),
        (attacks.LBFGS(), THREAT),
        (attacks.FirstSuccess(), THREAT),
        (attacks.AutoAttack(), THREAT),
    ],
)
def test_attacks(attack, threat):
    for code in lowered(lambda model, x: attack(model, x, Y, threat), MODEL, X):
        assert_full_precision(code)


def test_the_comparison_that_bounds_make():
    batch = Task.of(MODEL, X, Y, THREAT).batch(np.arange(2))
    for code in lowered(prover._observe_batch.__wrapped__, MODEL, batch):
        assert_full_precision(code)


def test_the_search_for_multipliers(monkeypatch):
    class Lowered(Exception):
        pass

    def lower(*arguments):
        raise Lowered(*lowered(search, *arguments))

    search = accelerator._ascend
    monkeypatch.setattr(accelerator, "_ascend", lower)
    monkeypatch.setattr(solver.Solver, "_can_accelerate", True)
    monkeypatch.setattr(solver, "_FEWEST_COLUMNS", 0)
    with pytest.raises(Lowered) as found:
        jrb.certify.bounds(
            lambda x: jax.nn.gelu(mlp([36, 4, 3])(x)) @ np.eye(3), X, Y, jrb.Linf(0.5)
        )
    for code in found.value.args:
        assert_full_precision(code)


@pytest.mark.parametrize(
    ("objective", "bfloat16"),
    [(training.TRADES(THREAT), True), (training.IntervalBound(THREAT), False)],
)
def test_training_step(objective, bfloat16):
    state, recipe = (
        training.TrainState.create(NET, optax.adam(0.1)),
        training.Recipe(objective, bfloat16=bfloat16),
    )
    for code in lowered(training.train_step, state, recipe, X, Y, jax.random.key(0)):
        assert "stablehlo.convolution" in code
        assert ("bf16" in code) == bfloat16
