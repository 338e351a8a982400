"""Hidden gradients and coarse arithmetic must not make a model look robust."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from toys import labels_of, mlp, uniform

import jaxrobust as jrb
from jaxrobust import attacks
from jaxrobust.compiler import jaxprs
from jaxrobust.models.searchable import has_steps, searchable

pytestmark = pytest.mark.usefixtures("compile_quickly")

NET, X, THREAT = mlp([30, 16, 3], seed=1), uniform(20, 30), jrb.Linf(0.1)
Y = labels_of(NET, X)


@jax.custom_vjp
def zero_derivative(x):
    return x


zero_derivative.defvjp(lambda x: (x, None), lambda _, gradient: (0 * gradient,))


def on_the_host(fn, x, shape=None):
    return jax.pure_callback(fn, jax.ShapeDtypeStruct(shape or x.shape, x.dtype), x)


LEVELS = np.float32(np.arange(64) / 64)
STEPS = {
    "round": lambda x: jnp.round(x * 255) / 255,
    "floor division": lambda x: x // (1 / 64) / 64,
    "remainder": lambda x: x - x % (1 / 64),
    "bytes": lambda x: (x * 255).astype(jnp.uint8) / 255,
    "fewer bits": lambda x: (((x * 255).astype(jnp.uint8) >> 2) << 2) / 255,
    "thermometer": lambda x: (x[..., None] > LEVELS).astype(x.dtype).mean(axis=-1),
    "thermometer by where": lambda x: jnp.where(x[..., None] < LEVELS, 0.0, 1.0).mean(axis=-1),
    "count of levels": lambda x: (x[..., None] > LEVELS).sum(axis=-1) / 64,
    "half the features": lambda x: jnp.c_[jnp.floor(x[:, :15] * 64) / 64, x[:, 15:]],
    "table": lambda x: jnp.arange(66.0)[(x * 64 + 1).astype(int)] / 64,
    "in a loop": lambda x: lax.map(lambda one: jnp.round(one, 2), x),
    "less its fraction": lambda x: (64 * x - (64 * x - jnp.floor(64 * x))) / 64,
    "stopped": lax.stop_gradient,
    "zero derivative": zero_derivative,
    "jitted and checkpointed": jax.jit(jax.checkpoint(lambda x: jnp.ceil(x * 64) / 64)),
    "on the host": lambda x: on_the_host(lambda x: np.round(x, 2), x),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_step_keeps_its_values_and_gets_a_gradient(step):
    model = jrb.as_model(lambda x: step(x) @ np.eye(30, dtype=np.float32))
    values, pull_back = jax.vjp(searchable(model), X)
    np.testing.assert_array_equal(values, jax.jit(model)(X))
    assert (pull_back(jnp.ones_like(values))[0] > 0.9).all()


@pytest.mark.parametrize("name", ["round", "bytes", "thermometer", "zero derivative"])
def test_run_attack_sees_through_it(name):
    honest = jrb.run_attack(NET, X, Y, THREAT.with_eps(0.08)).robust_accuracy
    assert (
        jrb.run_attack(lambda x: NET(STEPS[name](x)), X, Y, THREAT).robust_accuracy <= honest < 0.4
    )


@pytest.mark.parametrize(
    "smooth",
    [
        lambda x: x * (x > 0.5),
        lambda x: x - jnp.floor(3 * x),
        lambda x: x + lax.stop_gradient(jnp.round(x) - x),
        lambda x: jnp.sign(x - 0.5) * jnp.sqrt(jnp.abs(x - 0.5)),
        lambda x: jnp.where(x > 0.5, x, 0.1 * x),
        lambda x: jax.nn.softmax(x) * jax.nn.logsumexp(x, 1, keepdims=True),
    ],
)
def test_a_gradient_that_is_right_is_left_alone(smooth):
    assert not has_steps(jrb.as_model(lambda x: NET(smooth(x))), X)


BLIND = {
    "on the host": lambda x: on_the_host(lambda x: x[:, :3] * 2, x, (len(x), 3)),
    "nearest level": lambda x: NET(jnp.asarray(LEVELS)[abs(x[..., None] - LEVELS).argmin(axis=-1)]),
    "steep": lambda x: NET(jnp.clip(1e9 * (x - 0.5), 0, 1)),
}


@pytest.mark.parametrize("fn", BLIND.values(), ids=BLIND)
def test_no_gradient_is_an_error_that_names_the_way_forward(fn):
    model = jrb.as_model(fn)
    y = labels_of(model, X)
    with pytest.raises(jrb.NoGradient, match=r"audit, attacks\.Square or model_mimic"):
        jrb.run_attack(model, X, y, THREAT, attacks.FGSM())
    with pytest.raises(jrb.NoGradient):
        attacks.FGSM()(model, X, y, THREAT)
    assert jrb.run_attack(model, X, y, THREAT, attacks.Square(200)).robust_accuracy < 0.8


def test_under_jit_rows_without_a_gradient_never_pass_as_robust():
    model = jrb.as_model(BLIND["steep"])
    y = labels_of(model, X)
    result = jax.jit(lambda x: attacks.FGSM()(model, x, y, THREAT))(X)
    assert result.success.all()
    assert np.isnan(result.distance).all()


def test_audit_goes_on_without_gradients_and_says_so():
    model = jrb.as_model(BLIND["on the host"])
    result = jrb.audit(model, X[:8], labels_of(model, X[:8]), jrb.Linf(0.5))
    assert result.broken.all()
    assert "gradient is zero" in str(result)
    assert "Accuracy against eps" not in jrb.report.audit_report(model, X[:8], result).html


@pytest.mark.parametrize("norm", [jrb.Linf(0.05), jrb.L2(0.5)])
def test_square_is_the_same_in_either_layout(norm):
    net, last = mlp([192, 8, 3]), uniform(6, 8, 8, 3)
    y, square = labels_of(net, last), attacks.Square(30)
    expected = jrb.run_attack(net, last, y, norm, square)
    first = jrb.run_attack(
        lambda x: net(jnp.moveaxis(x, 1, -1)), np.moveaxis(last, -1, 1), y, norm, square
    )
    np.testing.assert_allclose(np.moveaxis(first.x_adv, 1, -1), expected.x_adv, atol=1e-5)


def on_an_accelerator(net, mantissa_bits):
    """Products round their operands unless they ask for the highest precision."""

    def rounded(params, types):
        def product(*operands):
            coarse = (lax.reduce_precision(operand, 8, mantissa_bits) for operand in operands)
            return lax.dot_general_p.bind(*coarse, **params)

        return None if params["precision"] == (lax.Precision.HIGHEST,) * 2 else jax.jit(product)

    return jrb.as_model(jaxprs.rewritten(net, {"dot_general": rounded}))


@pytest.mark.parametrize(
    ("attack", "bits"),
    [
        (attacks.FMN(30), 10),
        (attacks.FirstSuccess(), 7),
        (attacks.APGD(10), 7),
        (attacks.FAB(10), 10),
    ],
)
def test_no_success_is_lost_to_tf32_or_bfloat16(attack, bits):
    coarse = on_an_accelerator(NET, bits)
    assert 1e-4 < np.abs(coarse(X) - NET(X)).max() < 0.1
    exact = jrb.run_attack(NET, X, Y, THREAT, attack)
    found = jrb.run_attack(coarse, X, Y, THREAT, attack)
    assert exact.success.sum() > 10
    np.testing.assert_array_equal(found.success, exact.success)


def test_the_callers_settings_reach_the_workers():
    seen = set()

    def model(x):
        seen.add((jax.numpy_rank_promotion.value, jax.default_prng_impl.value))
        return x[:, :3]

    with jax.numpy_rank_promotion("warn"), jax.default_prng_impl("rbg"):
        jrb.predict(model, X)
    assert seen == {("warn", "rbg")}
