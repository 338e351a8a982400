"""Models that a careless reading certifies, though a point in the ball changes their prediction."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toys import labels_of, mlp, uniform, without_optimizations

import jaxrobust as jrb
from jaxrobust.bounds import graph, matrices, products
from jaxrobust.compiler import tracing
from jaxrobust.models.predictions import achieved

HALVES, THREAT = np.full((1, 2), 0.5, np.float32), jrb.Linf(0.1)


def margin(model, x=HALVES, y=(1,), threat=THREAT, method="ibp"):
    return jrb.certify.bounds(model, x, y, threat, method, stop_early=False).margin


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float16, jnp.bfloat16])
def test_integer_and_half_precision_weights_are_proved_rightly(dtype):
    model = jrb.as_model(lambda w, x: 0.05 - jax.nn.relu(x @ w), np.array([[1], [-1]], dtype))
    found = margin(model, HALVES[[0, 0]], [1, 1], jrb.Linf([[0.1], [0.02]]), "crown")
    np.testing.assert_allclose(found, [-0.15, 0.01], atol=1e-5)


def test_no_image_that_pgd_breaks_is_certified_with_int8_weights(digit_net, digits):
    def quantised(layer):
        scale = np.abs(layer.kernel[...]).max() / 128
        return (
            np.int8(np.clip(np.rint(layer.kernel[...] / scale), -128, 127)),
            scale,
            layer.bias[...],
        )

    def net(layers, x):
        (w, scale, b), (v, other_scale, c) = layers
        return jax.nn.relu(x.reshape(len(x), -1) @ w * scale + b) @ v * other_scale + c

    model = jrb.as_model(net, [quantised(layer) for layer in (*digit_net.hidden, digit_net.output)])
    x, y, threat = digits[0][:40], digits[1][:40], jrb.Linf(np.repeat([0.01, 0.1], 20))
    certified = margin(model, x, y, threat, "crown") > 0
    assert not (certified & jrb.run_attack(model, x, y, threat).success).any()
    assert certified[:20].sum() >= 15


def test_squares_of_half_precision_weights_do_not_underflow():
    w, x = np.full((784, 1), 1.5e-4, np.float16), np.full((1, 784), 0.5)
    found = margin(lambda x: 1 - 1000 * jax.nn.relu((x - 0.5) @ w), x, threat=jrb.L2(1))
    assert found[0] == pytest.approx(1 - 1000 * 28 * float(w[0, 0]), abs=0.01)


def test_an_index_out_of_range_is_clamped_as_the_model_does():
    found = margin(lambda x: 0.55 - x[:, jnp.arange(2) + 1][:, 1:])
    assert found[0] == pytest.approx(-0.05, abs=1e-5)


def test_mutable_arrays_and_callbacks_are_refused_by_name():
    def accumulates(x):
        total = jax.new_ref(jnp.zeros((len(x), 1)))
        total[...] += x[:, :1]
        return 0.55 - total[...]

    def asks_the_host(x):
        def step(total, _):
            return total + jax.pure_callback(lambda: np.float32(1), total), None

        return jax.lax.scan(step, jnp.float32(0), length=2)[0] - x[:, 0]

    for model, name in (accumulates, "new_ref"), (asks_the_host, "scan"):
        with pytest.raises(jrb.UnsupportedOperation, match=name):
            margin(model)
    assert jrb.run_attack(accumulates, HALVES, [1], THREAT).success.all()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: (0.55 if len(x) > 1 else 5) - x[:, 0], "a branch"),
        (lambda x: 0.55 - x[:, int(len(x) > 1)], "a branch"),
        (lambda x: 0.55 - x[:, int(len(x) > 4)], "a branch"),
        # These agree except in a narrow band, which no point that is tried falls in.
        (lambda x: 0.1 - (len(x) > 1) * jax.nn.relu(1 - 1e3 * abs(x[:, 0] - 0.53)), "a branch"),
    ],
)
def test_a_branch_on_the_batch_size_is_refused(model, cause):
    with pytest.raises(jrb.InputError, match=cause):
        margin(model, np.float32([[0.5, 0.3]] * 8), [1] * 8)


def mean(x):
    """From -1 to 1 over THREAT round a hundred halves, and near 0 at a random corner."""
    return 10 * (x.mean(axis=1) - 0.5)


def ramp(m):
    """Rises from 0 to 1, but is flat wherever the graph is compared with the model."""
    return jnp.clip(4 * (m - 0.3), 0, 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda m: jax.nn.softmax(jnp.tanh(jnp.c_[6 + 5.5 * m, 8 + 5.5 * m]))[:, 1],
        lambda m: jax.nn.softmax(jnp.clip(jnp.c_[m, m + 1], -1, 1))[:, 1] - 0.6,
        lambda m: jnp.float32(jnp.c_[100 + 50 * m, 110 + 50 * m].astype(jnp.int8)),
        lambda m: jnp.c_[-300 + 200 * m, 100 + 0 * m].astype(jnp.float8_e4m3fn),
        lambda m: jnp.sqrt(0.5 + m) < 2,
        lambda m: jax.nn.one_hot(
            jnp.stack([jnp.c_[0 * m, 5 + m], jnp.c_[0 * m, 0.5 - m]]).argmax(2), 2
        ).sum(0),
        lambda m: jnp.c_[0 * m, jnp.round(1.5 - ramp(m))],
        lambda m: jnp.c_[1 - (p := jnp.bfloat16(jax.nn.sigmoid(1 - 0.999 * ramp(m)))), p].argmax(1),
        lambda m: jnp.c_[jnp.log(1 - (p := 0.7 + 0.5 * ramp(m))), jnp.log(p)].argmax(1),
        lambda m: 1 / -jnp.log(jax.nn.sigmoid(3 + 20 * ramp(m))) > 2,
    ],
)
def test_a_head_that_ties_or_fails_somewhere_in_the_ball_is_not_certified(fn):
    model, x = jrb.as_model(lambda x: fn(mean(x))), np.full((1, 100), 0.5, np.float32)
    assert achieved(jax.jit(model)(np.vstack([x + 0.099, x - 0.099])), 1).any()
    with contextlib.suppress(jrb.UnsupportedOperation):
        assert margin(model, x) <= 0


@pytest.mark.parametrize(
    "fn",
    [
        lambda m: (e := 2 * jnp.exp(jnp.c_[0 * m, 80 + 6.9 * ramp(m)])) / e.sum(1, keepdims=True),
        lambda m: jnp.exp(jnp.c_[0 * m, 70 + m]) * 1e-25 * 1e-15,
    ],
)
def test_a_head_that_some_compilers_flush_to_a_tie_is_not_certified(fn):
    """They multiply by the reciprocal, or fold the two factors, and either underflows."""
    model, x = jrb.as_model(lambda x: fn(mean(x))), np.full((1, 100), 0.5, np.float32)
    with contextlib.suppress(jrb.UnsupportedOperation):
        assert margin(model, x) <= 0


def folds_its_factors(_, b):
    return b - jax.nn.relu(jax.nn.relu(b * 1e14) * 1e-25 * 1e-15) * 1e26


def shares_a_sum(_, b, through):
    rounded = jax.nn.relu(b + 2.0**25) - 2.0**25
    return jax.nn.relu(b - ((through(rounded) + 1) - through(rounded)))


@pytest.mark.parametrize(
    ("drop", "weight"),
    [
        (folds_its_factors, 0),
        (partial(shares_a_sum, through=lambda s: s * 1.0), 0),
        (partial(shares_a_sum, through=lambda s: jnp.c_[s, s][:, 0]), 0),
        (lambda _, b: jax.lax.select_n(jnp.full(len(b), 3), 0 * b, 0 * b, b), 0),
        (lambda w, b: jnp.where(jnp.sqrt((w + 1e8) - 1e8) > 2.5, b, 0), 5),
        (lambda w, b: jnp.where(w != 0, b, 0), 1e-40),
        (lambda w, b: jnp.where(w.astype(bool), b, 0), 1e-40),
    ],
)
def test_a_drop_that_no_trial_point_shows_is_not_certified(drop, weight):
    """Each drop is 1 at the top of the ramp, in exact arithmetic or as float32 may be run."""
    model = jrb.as_model(lambda w, x: 0.5 - drop(w, ramp(mean(x))), np.float32([weight]))
    assert margin(model, np.full((1, 100), 0.5), method="crown") <= -0.5


@pytest.mark.parametrize(
    "drop",
    [lambda b: jnp.c_[0 * b, b][:, int(len(b) > 1)], lambda b: b * jnp.arange(len(b), dtype="f4")],
)
def test_a_dependence_on_the_batch_that_no_trial_point_shows_is_refused(drop):
    with pytest.raises(jrb.UnsupportedOperation, match="a branch"):
        margin(lambda x: 0.5 - drop(ramp(mean(x))), np.full((1, 100), 0.5))


@pytest.mark.parametrize(
    ("drop", "cause"),
    [
        (lambda b: jnp.c_[0 * b, b][:, int(len(b) > 4)], "a branch"),
        (lambda b: b[np.array([0, 1, 2, 3, 4, 7, 6, 7])[: len(b)] % len(b)], "another's input"),
    ],
)
def test_an_arrangement_that_only_the_batch_in_use_has_is_refused(drop, cause):
    with pytest.raises(jrb.UnsupportedOperation, match=cause):
        margin(lambda x: 0.5 - drop(ramp(mean(x))), np.full((8, 100), 0.5), [1] * 8)


@pytest.mark.parametrize("is_spared", [lambda x: jnp.arange(len(x)) == 0, lambda x: len(x) == 1])
def test_a_dependence_on_the_batch_inside_a_curve_is_refused(is_spared):
    def net(x):
        peak = 6 - 1000 * jnp.abs(x[:, 0] - 0.53)
        return 1 - jnp.where(peak > jnp.float32(jnp.int32(5) + 100 * is_spared(x)), peak, 0)

    with pytest.raises(jrb.UnsupportedOperation, match="a branch"):
        margin(net, HALVES[[0, 0]], [1, 1], method="crown")


def test_a_curves_input_may_round_differently_in_each_of_its_uses():
    """XLA can add the two constants first, and the test then fails."""

    def net(x):
        shifted, bump = x[:, 0] - 1000, jax.nn.relu(1 - 100 * jnp.abs(x[:, 1] - 0.53))
        lost = jnp.where(shifted + 2e-5 > shifted, 0, 1 + 0 * shifted)
        return 1 - 3 * jax.nn.relu(lost + bump - 1.2)

    found = jrb.certify.verify(net, np.float32([[1000, 0.5]]), [1], jrb.Linf(0.1, None), 2)
    assert found.margin[0] <= -1.4


def test_matrices_that_threads_share_are_never_changed_by_a_use():
    link = matrices.gather(np.array([[2, 0, 1]]), 3, np.array([[-1.0, 2, 3]]))
    before = link.matrix.indices.copy(), link.matrix.data.copy()
    assert link.absolute.forward(np.eye(3)).tolist() == [[2, 3, 1]]
    np.testing.assert_array_equal(before, (link.matrix.indices, link.matrix.data))


def test_an_index_that_gives_nan_is_refused():
    with pytest.raises(jrb.UnsupportedOperation, match="gives NaN"):
        margin(lambda x: x[:, :1] + jnp.take(x, np.array([0, 5]), axis=1)[:, :1])


def test_a_mask_of_pruned_weights_is_certain():
    model = jrb.as_model(lambda w, x: 1 - jnp.where(w == 0, 0, x).sum(axis=1), np.float32([1, 0]))
    assert margin(model)[0] == pytest.approx(0.4, abs=1e-5)


def test_an_output_that_depends_on_other_examples_is_refused():
    with pytest.raises(jrb.UnsupportedOperation, match="from another's input"):
        margin(lambda x: 0.2 - jax.nn.relu(jnp.roll(mean(x), 1) - 1.1))


def test_a_function_whose_globals_changed_is_read_again():
    shift = [5]

    def net(w, x):
        return w * mean(x) + shift[0]

    assert margin(jrb.as_model(net, 1.0)) > 0
    shift[0] = -5
    assert margin(jrb.as_model(net, 1.0)) < 0


def test_a_sum_may_round_differently_in_each_of_its_uses():
    """XLA can add the two constants first, and then returns -0.5."""

    def net(x):
        shifted = x[:, 0] - 2.0**25
        return ((shifted + 1) - shifted) - 0.5

    assert margin(net, np.float32([[2**25]]), threat=jrb.Linf(0, None)) <= -0.5


def test_a_margin_above_a_lead_that_was_seen_is_an_error(monkeypatch):
    monkeypatch.setattr(jrb.L2, "worst_drop", lambda _, slopes, x: 0 * slopes.sum())
    for run in jrb.certify.bounds, jrb.certify.verify, jrb.audit:
        with pytest.raises(jrb.InputError, match="was seen to have"):
            run(lambda x: 0.7 - x[:, 0], HALVES, [1], jrb.L2(0.1))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_graph_that_was_misread_is_an_error(monkeypatch, sign):
    monkeypatch.setattr(graph.layers, "maximum", lambda shape, a, b: a)
    with pytest.raises(jrb.InputError, match="differs from the graph"):
        margin(lambda x: sign * jax.nn.relu(x[:, 0] - 1) + 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_that_can_only_go_one_way_is_no_misreading(sign):
    """The graph rounds 0.4 to 0, the end of its range, and XLA cancels the constants instead."""

    def net(x):
        return 99 + sign * jax.nn.relu((x[:, 0] + 1e7) - 1e7)

    assert 0 < margin(net, np.float32([[0.4]]), threat=jrb.Linf(0.01)) <= 99 + min(0, sign * 0.41)


def test_underflow_hides_nothing():
    assert margin(lambda x: 0.55 - jax.nn.relu(x[:, :1] * 5e-38) * 2e37) <= -0.05
    # In exact arithmetic a denormal weight counts, though XLA takes it for zero.
    assert margin(lambda x: 0.05 - (x[:, :1] * 1e38) @ np.float32([[1e-39]])) <= -0.01


def test_the_allowance_follows_the_length_of_a_sum():
    count, eps = 150_528, 1 / 255
    x, w = np.full((2, count), 0.7, np.float32), np.full((count, 1), 0.1, np.float32)
    worst = count * float(w[0, 0]) * (float(x[0, 0]) - eps)

    def net(bias, x):
        return jnp.concatenate([x @ w, jnp.full((len(x), 1), bias)], axis=1)

    tight, wide = (
        margin(jrb.as_model(net, worst + gap), x, [0, 0], jrb.Linf(eps))[0] for gap in (0.5, -500)
    )
    assert tight <= -0.5
    one_at_a_time = np.cumsum((x[0] - np.float32(eps)) * w[:, 0], dtype=np.float32)[-1]
    assert 0 < wide <= one_at_a_time - (worst - 500)


def test_a_product_may_start_from_its_bias():
    """Added to 1 one at a time, none of the terms counts, so the score is -0.0001."""
    w = np.full((4000, 1), 5e-8, np.float32)
    assert margin(lambda x: x @ w + 1 - 1.0001, np.ones((1, 4000)), threat=jrb.Linf(0)) <= 0


@pytest.mark.parametrize(
    ("one", "weights"),
    [
        (lambda w: (w[0] + 1) - w[1], [1e8, 1e8]),
        (lambda w: jnp.sign(w[0]), [1e-40]),
        (lambda w: w[0] / 2e38 * 2, [1e38]),
    ],
)
def test_rounding_among_the_weights_is_allowed_for(one, weights):
    """Each is 1 in exact arithmetic, and may be 0 in float32."""
    model = jrb.as_model(lambda w, x: 0.5 - one(w) + 1e-9 * x[:, 0], np.float32(weights))
    assert margin(model) <= -0.5


@pytest.mark.parametrize(
    "prepare",
    [
        lambda w: w / jnp.sqrt((w**2).sum(axis=0)),
        lambda w: (w - w.mean()) * jax.lax.rsqrt(w.var() + 1e-5),
        lambda w: jnp.round(w / (s := jnp.abs(w).max() / 127.3)).astype(jnp.int8) * s,
        lambda w: jnp.where((w > 0) & (w < 0.4), jax.nn.softplus(w), 0) @ jnp.eye(3),
    ],
)
def test_weights_that_the_model_computes_cost_little(prepare):
    model, x = jrb.as_model(lambda w, x: x @ prepare(w), uniform(4, 3) - 0.5), uniform(3, 4, seed=1)
    y = labels_of(model, x)
    found, lead = margin(model, x, y, jrb.Linf(0)), -jrb.losses.margin(model(x), y)
    assert (found < lead).all()
    np.testing.assert_allclose(found, lead, atol=1e-3)


def test_a_mask_from_the_weights_counts_only_if_rounding_cannot_change_it():
    def net(w, x):
        return 1 - jnp.where(w * 3 > 0.3, x, 0).sum(axis=1)

    assert margin(jrb.as_model(net, np.float32([1, 0])))[0] == pytest.approx(0.4, abs=1e-5)
    assert margin(jrb.as_model(net, np.float32([1, 0.1]))) < 0


def test_a_barrier_does_not_mix_up_its_operands():
    def net(x):
        _, large = jax.lax.optimization_barrier((x, 100 * x))
        return 3 - jax.nn.relu((large - 50) @ np.ones((2, 1), np.float32))

    assert margin(net, threat=jrb.L2(0.1))[0] == pytest.approx(3 - 10 * 2**0.5, abs=0.01)


def test_a_product_that_asks_for_less_precision_is_refused():
    with pytest.raises(jrb.UnsupportedOperation, match="BF16_BF16_F32"):
        margin(lambda x: jnp.matmul(x, np.ones((2, 1), "f4"), precision="BF16_BF16_F32"))


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2, "padding": "SAME"},
        {"kernel_dilation": 2, "feature_group_count": 2, "padding": ((2, 0), (-1, 1))},
        {"input_dilation": 2, "strides": (1, 3), "padding": ((0, 0), (1, 1))},
    ],
)
def test_the_convolution_for_accelerators_is_the_same_function(options, monkeypatch):
    x, layer = uniform(2, 6, 7, 4), nnx.Conv(4, 6, (3, 2), rngs=nnx.Rngs(0), **options)
    nodes = tracing.in_order(tracing.trace(layer, x).outputs)
    (node,) = (node for node in nodes if node.operation == "conv_general_dilated")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision("highest"):
        expected = layer(x)
    np.testing.assert_allclose(products.direct(node)(x, layer.kernel[...]), expected, atol=1e-5)


@pytest.mark.parametrize("padding", [(-1, 2), (4, 3)])
def test_a_convolution_that_crops_or_pads_widely_has_the_exact_margin(padding):
    x, kernel = uniform(1, 6, 3), uniform(2, 3, 2, seed=1) - 0.5

    def net(x):
        y = jax.lax.conv_general_dilated(
            x, kernel, [1], [padding], None, [2], ("NWC", "WIO", "NWC")
        )
        return y.sum(axis=(1, 2)) + 9

    shifts = np.float32(np.eye(18).reshape(18, 6, 3))
    rows = np.pad(shifts, [(0, 0), (4, 4), (0, 0)])[:, 4 - padding[0] : 10 + padding[1]]
    slopes = (rows[:, :-2] @ kernel[0] + rows[:, 2:] @ kernel[1]).sum(axis=(1, 2))
    exact = 9 + slopes @ x.ravel() - 0.1 * np.abs(slopes).sum()
    assert margin(net, x, threat=jrb.Linf(0.1, None))[0] == pytest.approx(exact, abs=1e-3)


class TestOrdinaryModels:
    MODEL, X = mlp([4, 8, 3], seed=1), uniform(5, 4)

    def verdicts(self, model):
        y, threat = labels_of(self.MODEL, self.X), jrb.Linf([0.001, 0.002, 0.003, 1, 1])
        with without_optimizations():
            return jrb.audit(model, self.X, y, threat).verdicts.tolist()

    EXPECTED = ("certified",) * 3 + ("broken",) * 2

    def test_one_that_ends_in_squeeze(self):
        assert self.verdicts(lambda x: self.MODEL(x)[:, None].squeeze()) == [*self.EXPECTED]
        assert margin(lambda x: (0.7 - x[:, :1]).squeeze())[0] == pytest.approx(0.1, abs=1e-5)

    def test_one_in_float64(self):
        with jax.enable_x64():
            wide = jax.tree.map(lambda w: np.float64(w) * (1 + 1e-12), self.MODEL)
            assert self.verdicts(wide) == [*self.EXPECTED]

    def test_one_in_the_newer_forms_of_checkpoints_and_derivatives(self):
        flags = {"jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"} & jax.config.values.keys()
        before = {flag: jax.config.values[flag] for flag in flags}
        try:
            for flag in flags:
                jax.config.update(flag, True)
            same = jax.custom_vjp(lambda x: x)
            same.defvjp(lambda x: (x, None), lambda _, gradient: (gradient,))
            net = jax.checkpoint(lambda x: jax.nn.softmax(1000 * self.MODEL(same(x))))
            assert self.verdicts(net) == [*self.EXPECTED]
        finally:
            for flag, value in before.items():
                jax.config.update(flag, value)
