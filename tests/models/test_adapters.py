import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from toys import mlp, uniform

import jaxrobust as jrb

pytestmark = pytest.mark.usefixtures("compile_quickly")

X, KEY = uniform(6, 4), jax.random.key(0)


def attack(model):
    return jrb.run_attack(model, X, np.zeros(6, int), jrb.Linf(0.1), jrb.attacks.FGSM())


def test_nnx_module_is_evaluated_and_left_unchanged():
    rngs = nnx.Rngs(0)
    dense, norm = nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
    net = nnx.Sequential(dense, norm, nnx.Dropout(0.5, rngs=rngs))
    model, expected = jrb.as_model(net), dense(X) / np.sqrt(1 + 1e-5)
    attack(model)
    assert not net.layers[2].deterministic
    assert not norm.use_running_average
    assert not norm.mean[...].any()
    dense.kernel[...] *= 2
    np.testing.assert_allclose(jax.jit(model)(X), expected, atol=1e-6)


class WithFlag(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(3)(x))
        return linen.Dropout(0.5)(x, deterministic=not train)


class StuckInTraining(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False)(linen.Dense(3)(x))
        return linen.Dropout(0.5, deterministic=False)(x)


@pytest.mark.parametrize("module", [WithFlag(), StuckInTraining()])
def test_linen_module_is_evaluated(module):
    variables = WithFlag().init(KEY, X, train=False)
    model = jrb.as_model(module, variables)
    attack(model)
    np.testing.assert_allclose(model(X), WithFlag().apply(variables, X, train=False), atol=1e-6)


def test_a_linen_module_that_cannot_be_hashed_is_attacked():
    module = linen.Sequential([linen.Dense(3), linen.relu])
    assert attack(jrb.as_model(module, module.init(KEY, X))).success.any()


def test_equinox_module_is_batched_and_evaluated():
    body = eqx.nn.MLP(4, 3, 8, 1, key=KEY)
    model = jrb.as_model(eqx.nn.Sequential([eqx.nn.Lambda(body), eqx.nn.Dropout(0.5)]))
    attack(model)
    np.testing.assert_allclose(model(X), jax.vmap(body)(X), atol=1e-6)


def test_equinox_state_is_passed():
    net, state = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [eqx.nn.Linear(4, 3, key=KEY), eqx.nn.BatchNorm(3, "batch", mode="ema")]
    )
    expected = eqx.nn.inference_mode(net)(X[2], state)[0]
    np.testing.assert_allclose(jrb.as_model(net, state)(X)[2], expected, rtol=1e-4)


def test_a_closure_is_read_again_on_each_call():
    weights = {"bias": np.float32([9, 0])}

    def net(x):
        return x[:, :2] + weights["bias"]

    assert not attack(net).success.any()
    weights["bias"] = np.float32([0, 9])
    assert attack(net).success.all()


def test_a_function_that_varies_is_refused():
    inner, rng = mlp([4, 3]), np.random.default_rng(0)
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    for net, cause in [
        (lambda x: inner(x) + rng.normal(size=3), "varies"),
        (lambda x: inner(x + jax.random.normal(KEY, x.shape)), "varies"),
        (lambda x: inner(x - x.mean(axis=0)), "varies"),
        (lambda x: inner(dropout(x)), "changes a module's state"),
        (lambda x: inner(np.asarray(x)), "not a JAX function"),
        (lambda x: (inner(x), x), "which holds the logits"),
        (lambda x: inner(x).argsort(axis=1), "must return logits"),
        (lambda x: inner(x) * jnp.nan, "NaN"),
        (mlp([5, 3]), r"fails on examples of shape \(4,\)"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            attack(net)


def test_linen_attention_is_evaluated_without_its_dropout():
    class Attends(linen.Module):
        deterministic: bool | None

        @linen.compact
        def __call__(self, x):
            layer = linen.MultiHeadAttention(1, dropout_rate=0.5, deterministic=self.deterministic)
            return layer(x.reshape(len(x), 2, 2)).mean(axis=1)

    expected, variables = Attends(True).init_with_output(KEY, X)
    for flag in None, False:
        np.testing.assert_allclose(jrb.as_model(Attends(flag), variables)(X), expected, atol=1e-6)
