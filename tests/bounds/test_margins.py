import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from toys import NORMS, labels_of, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust import certify, losses
from jaxrobust.bounds.intervals import interval_margins

pytestmark = pytest.mark.usefixtures("compile_quickly")

METHODS = "ibp", "crown", "alpha-crown"


def margins(model, x, y, threat, method="alpha-crown", **options):
    return certify.bounds(model, x, y, threat, method, stop_early=False, **options).margin


def attacked_margin(model, x, y, threat):
    """The least lead that PGD reaches, without stopping at success."""

    def objective(x_adv):
        return losses.margin(model(x_adv), y), jnp.zeros(len(x), bool)

    keys, attack = jax.random.split(jax.random.key(0), len(x)), jrb.attacks.PGD(30, restarts=3)
    return -np.asarray(
        jax.jit(lambda threat: attack.maximise(objective, x, threat, keys).value)(threat)
    )


@pytest.mark.parametrize("norm", NORMS)
def test_exact_on_a_linear_model_with_many_classes(norm):
    w, x = np.random.default_rng(0).normal(size=(5, 70)), uniform(4, 5)
    model, threat = linear(w, np.zeros(70)), norm([0, 0.01, 0.1, 1], None)
    y, logits = labels_of(model, x), x @ w
    slopes = np.linalg.norm(w.T[y][:, :, None] - w, threat.dual_order, axis=1)
    leads = logits.max(axis=1, keepdims=True) - logits - threat.eps[:, None] * slopes
    exact = np.where(slopes > 0, leads, np.inf).min(axis=1)
    found = margins(model, x, y, threat)
    assert (found < exact).all()
    np.testing.assert_allclose(found, exact, atol=5e-4)


@pytest.mark.parametrize(
    "norm", [jrb.Linf, *(pytest.param(ball, marks=pytest.mark.slow) for ball in NORMS[1:])]
)
@pytest.mark.slow
def test_no_point_of_a_dense_grid_is_below_a_bound_on_random_networks(norm):
    threat, x = norm(np.geomspace(0.003, 0.5, 12)), uniform(12, 2).round(1)
    grid = np.float32(list(itertools.product(np.linspace(-1, 1, 61), repeat=2)))
    grid = grid[np.linalg.norm(grid, threat.order, axis=1) <= 1]
    points = (x[:, None] + threat.eps[:, None, None] * grid).clip(0, 1).reshape(-1, 2)
    gains = []
    for seed in range(25):
        model = mlp([2, 12, 12, 12, 4], seed)
        y = labels_of(model, x)
        least = -np.max(losses.margin(model(points), y.repeat(len(grid))).reshape(12, -1), axis=1)
        found = np.array([margins(model, x, y, threat, method) for method in METHODS])
        assert (found <= least).all()
        assert (np.diff(found, axis=0) >= -1e-5).all()
        gains.append([*np.diff(found, axis=0).mean(axis=1), np.abs(least - found[2])[0]])
    crown_gain, slope_gain, gap_at_small_eps = np.median(gains, axis=0)
    assert crown_gain > 0.1
    assert slope_gain > 0.005
    assert gap_at_small_eps < 0.005


class Residual(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = (
            nnx.Conv(2, 3, (3, 3), 2, rngs=rngs),
            nnx.Conv(3, 3, (3, 3), rngs=rngs),
        )
        self.norm, self.output = nnx.BatchNorm(3, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)
        self.norm.mean[...], self.norm.scale[...] = (
            jnp.array([0.1, -0.2, 0]),
            jnp.array([1.5, -1, 0.5]),
        )

    def __call__(self, x):
        x = nnx.relu(self.norm(self.first((x - np.float32([0.4, 0.5])) / np.float32([0.2, -0.3]))))
        x = nnx.max_pool(x + nnx.relu(self.second(x)), (3, 3), (1, 1), "SAME")
        x = nnx.avg_pool(x, (2, 2), padding="SAME")
        return self.output(jnp.concatenate([x.mean(axis=(1, 2)), x.max(axis=(1, 2))], axis=1))


def linen_mlp():
    module = linen.Sequential(
        [lambda x: x.reshape(len(x), -1), linen.Dense(8), linen.relu6, linen.Dense(1)]
    )
    return jrb.as_model(module, module.init(jax.random.key(0), uniform(1, 6, 6, 2)))


def equinox_cnn():
    a, b = jax.random.split(jax.random.key(0))
    layers = eqx.nn.Conv2d(6, 4, 1, groups=2, key=a), eqx.nn.MaxPool2d(2, 2), eqx.nn.Lambda(jnp.abs)
    return jrb.as_model(
        eqx.nn.Sequential([*layers, eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(12, 3, key=b)])
    )


NETWORKS = {
    "residual": lambda: jrb.as_model(Residual(nnx.Rngs(0))),
    "cnn": lambda: jrb.as_model(
        jrb.nets.CNN((6, 6, 2), 3, channels=(3, 4), hidden=8, rngs=nnx.Rngs(0))
    ),
    "logistic": lambda: jrb.as_model(jrb.nets.LogisticRegression((6, 6, 2), 2, rngs=nnx.Rngs(0))),
    "linen": linen_mlp,
    "equinox": equinox_cnn,
    "clip": lambda: jrb.as_model(
        lambda x: mlp([72, 3])(jnp.minimum(x[:, ::-1].clip(0.2, 0.7), 1 - x))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "norm"), [*((n, jrb.Linf) for n in NETWORKS), ("residual", jrb.L2)]
)
def test_users_layers_are_bounded_soundly_and_exactly_at_zero(name, norm):
    model, x = NETWORKS[name](), uniform(12, 6, 6, 2)
    y, threat = labels_of(model, x), norm(np.repeat([0, 0.002, 0.02, 0.2], 3))
    method = "alpha-crown" if name in ("cnn", "linen") else "crown"
    found = margins(model, x, y, threat, method, steps=10)
    reached = attacked_margin(model, x, y, threat)
    assert (found <= reached).all()
    np.testing.assert_allclose(found[:3], reached[:3], atol=3e-3)
    assert (found[3:6] > 0).any()


@pytest.mark.parametrize("norm", NORMS)
def test_training_sees_the_same_intervals_as_the_certifier(norm):
    model, x, threat = NETWORKS["cnn"](), uniform(5, 6, 6, 2), norm(np.linspace(0, 0.02, 5))
    y = labels_of(model, x)
    leads = jax.jit(interval_margins)(model, x, y, threat)
    gain = margins(model, x, y, threat, "ibp") - leads.min(axis=1)
    # The certifier's first layer knows the ball's own shape, and training's only an L2 ball.
    assert (gain > -1e-3).all()
    assert (gain < (1 if norm is jrb.L1 else 1e-3)).all()


def test_l1_bounds_on_a_relu_network_use_the_ball_and_not_the_box_round_it():
    """With positive last weights the rival's lead is convex, so it peaks at a vertex."""
    w, x, eps = np.float32(np.random.default_rng(0).normal(size=(20, 8))), uniform(6, 20), 0.3
    model = jrb.as_model(lambda x: 20 - jax.nn.relu((x - 0.5) @ w).sum(axis=1))
    vertices = x[:, None] + eps * np.vstack([np.eye(20), -np.eye(20)])
    exact = (20 - np.maximum((vertices - 0.5) @ w, 0).sum(axis=2)).min(axis=1)
    l1, linf = (margins(model, x, [1] * 6, norm(eps, None)) for norm in (jrb.L1, jrb.Linf))
    assert (l1 <= exact).all()
    assert (exact - l1 < 0.15 * (exact - linf)).all()


def test_tightening_more_neurons_gives_better_margins_until_all_are_tightened():
    model, x, threat = mlp([6, 24, 24, 24, 3]), uniform(12, 6), jrb.Linf(0.05)
    y = labels_of(model, x)
    one, some, every, spare = (
        margins(model, x, y, threat, "crown", neurons=count) for count in (1, 6, 24, 500)
    )
    assert one.mean() + 0.05 < some.mean() < every.mean() - 0.05
    np.testing.assert_allclose(every, spare, atol=1e-5)
    assert (np.max([one, some, every], axis=0) <= attacked_margin(model, x, y, threat)).all()
    with pytest.raises(jrb.InputError, match="neurons"):
        margins(model, x, y, threat, neurons=0)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (jnp.sin, "'sin', in test_margins.py:"),
        (lambda x: x - jnp.median(x, axis=1, keepdims=True), "in median.* at test_margins.py:"),
        (jnp.round, "round"),
        (lambda x: x @ jax.random.normal(jax.random.key(0), (3, 3)), "random_seed"),
        (lambda x: jax.lax.pad(x[:, :2], x[0, 0] * 0, [(0, 0, 0), (0, 1, 0)]), "pad with a value"),
        (lambda x: jnp.where(x[:, :1] > 0.5, x, 0), "a condition that depends on the input"),
        (lambda x: x.astype(jnp.bfloat16), "conversion to bfloat16"),
        (lambda x: jax.lax.fori_loop(0, 2, lambda _, v: v + 1, x), "scan"),
    ],
)
def test_an_unsupported_operation_is_named(layer, name):
    with pytest.raises(jrb.UnsupportedOperation, match=name):
        certify.bounds(lambda x: mlp([3, 2])(layer(x)), uniform(2, 3), [0, 1], jrb.Linf(0.01))


def test_wrong_labels_ties_overflow_and_cancellation_never_certify():
    x, threat = uniform(2, 1), jrb.Linf(0)
    assert certify.bounds(linear([[0, 0]], [1, 0]), x, [0, 1], threat).certified.tolist() == [
        True,
        False,
    ]
    assert not certify.bounds(linear([[0, 0]], [1, 1]), x, [0, 1], threat).certified.any()
    assert certify.bounds(
        lambda x: jnp.ones((len(x), 1)), x, [1, 0], threat
    ).certified.tolist() == [1, 0]

    def overflows(x):
        huge = jax.nn.relu(x * 1e30) * 1e30
        return 1 - jax.nn.relu(huge - huge)

    assert (margins(overflows, 0 * x, [1, 1], jrb.Linf(0.5)) == -np.inf).all()

    # Exactly 0.25 in real numbers; in float32 the sum loses x, and the score is 0.25 - x.
    def cancels(big, x):
        return (x + big[0]) - big[1] - x + 0.25

    model = jrb.as_model(cancels, np.float32([1e8, 1e8]))
    assert not certify.bounds(model, 0 * x, [1, 1], jrb.Linf(0.5)).certified.any()


def test_interval_training_gives_a_certifiable_model(digit_net, digits):
    threat, (x, y) = jrb.Linf(0.05), (part[:200] for part in digits)
    objective, train_set = (
        jrb.training.IntervalBound(threat),
        jrb.load_data("mnist-sample", "train"),
    )
    net = jrb.train(digit_net, *train_set, objective, epochs=6, ramp_epochs=3, learning_rate=5e-3)
    assert certify.bounds(digit_net, x, y, threat, "ibp").certified_accuracy < 0.1
    assert certify.bounds(net, x, y, threat, "ibp").certified_accuracy > 0.7


def test_an_eps_whose_square_overflows_proves_nothing_and_is_no_error():
    assert margins(mlp([2, 4, 2]), uniform(1, 2), [0], jrb.L2(1e21, None)) == -np.inf
