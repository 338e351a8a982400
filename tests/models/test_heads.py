import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toys import labels_of, mlp, uniform

import jaxrobust as jrb
from jaxrobust.bounds.through_head import Known, keeps_the_label
from jaxrobust.models import heads
from jaxrobust.models.searchable import searchable

pytestmark = pytest.mark.usefixtures("compile_quickly")

NET, X = mlp([6, 16, 4], seed=1), uniform(24, 6)
Y, THREAT = labels_of(NET, X), jrb.Linf(0.06)


def by_hand(z):
    return jnp.exp(z) / jnp.exp(z).sum(axis=1, keepdims=True)


HEADS = {
    "softmax": jax.nn.softmax,
    "log of softmax": lambda z: jnp.log(jax.nn.softmax(z)),
    "nudged log of softmax": lambda z: jnp.log(jax.nn.softmax(z) + 1e-12),
    "percent": lambda z: 100 * jax.nn.softmax(z),
    "as Keras clips": lambda z: (p := jax.nn.softmax(z).clip(1e-7, 1 - 1e-7)) / p.sum(1)[:, None],
    "log_softmax": jax.nn.log_softmax,
    "exp of log_softmax": lambda z: jnp.exp(jax.nn.log_softmax(z)),
    "exp less logsumexp": lambda z: jnp.exp(z - jax.nn.logsumexp(z, axis=1, keepdims=True)),
    "softmax by hand": by_hand,
    "softmax of each row, jitted": jax.jit(jax.vmap(jax.nn.softmax)),
    "softmax in float16": lambda z: jax.nn.softmax(z).astype(jnp.float16),
    "bytes": lambda z: jnp.float32((20 * z).astype(jnp.int8)),
    "rounded softmax": lambda z: jnp.round(jax.nn.softmax(z), 2),
    "sigmoid": jax.nn.sigmoid,
    "sigmoid by hand": lambda z: 1 / (1 + jnp.exp(-z)),
    "tanh": lambda z: 5 * jnp.tanh(z / 5),
    "clipped sigmoid": lambda z: jax.nn.sigmoid(z).clip(0.1, 0.9),
    "one-hot": lambda z: jax.nn.one_hot(z.argmax(axis=1), 4),
    "row of a table": lambda z: jnp.eye(4)[z.argmax(axis=1)],
    "equal to the maximum": lambda z: jnp.where(z == z.max(axis=1, keepdims=True), 1.0, 0.0),
    "label": lambda z: z.argmax(axis=1),
    "label as a float": lambda z: jnp.float32(z.argmax(axis=1, keepdims=True)),
}

# From a score to an output, and the output above which that means class 1.
SINGLE = {
    "sigmoid": (jax.nn.sigmoid, 0.5),
    "hard sigmoid": (jax.nn.hard_sigmoid, 0.5),
    "clipped sigmoid": (lambda s: jax.nn.sigmoid(s).clip(1e-7, 1 - 1e-7), 0.5),
    "by hand": (lambda s: 1 / (1 + jnp.exp(-s)), 0.5),
    "of the other class": (lambda s: 1 - jax.nn.sigmoid(-s), 0.5),
    "tanh": (lambda s: (1 + jnp.tanh(s)) / 2, 0.5),
    "step": (lambda s: s > 0, 0.5),
    "softmax column": (lambda s: jax.nn.softmax(jnp.c_[-s, s])[:, 1], 0.5),
    "first column, capped": (
        lambda s: jax.nn.softmax(30 * jnp.tanh(jnp.c_[s, -s] / 30))[:, 0],
        0.5,
    ),
    "logarithm": (lambda s: jnp.log(jax.nn.sigmoid(s) + 1e-12), np.log(np.float32(0.5))),
    "centred": (lambda s: jax.nn.sigmoid(s) - 0.5, 0),
    "two columns": (lambda s: jnp.c_[1 - (p := jax.nn.sigmoid(s)), p], None),
}


def predictions(output, threshold=None):
    output = np.asarray(output).reshape(len(output), -1)
    if threshold is not None:
        return output[:, 0] > threshold
    return output[:, 0] if output.shape[1] == 1 else output.argmax(axis=1)


def random_logits(rng, shape):
    """Large and small, with near ties."""
    scales = 10.0 ** rng.uniform(-8, 1.8, (shape[0], 1))
    return np.float32(
        rng.normal(size=shape) * scales + rng.choice([0, 0, 3, 17, -17], (shape[0], 1))
    )


@pytest.mark.parametrize("name", [*HEADS, *(f"one: {name}" for name in SINGLE)])
def test_logits_give_the_real_prediction_and_proofs_pass_only_leads_that_survive(name):
    fn, threshold = SINGLE[name[5:]] if name.startswith("one: ") else (HEADS[name], None)
    rng, width = np.random.default_rng(0), 1 if name.startswith("one: ") else 4
    z = random_logits(rng, (3000, width)).clip(-60, 60)
    model = jrb.as_model(lambda z: fn(z[:, 0] if width == 1 else z))
    real = predictions(jax.jit(lambda z: model.apply(None, z))(z), threshold)
    for view in model, searchable(model), searchable(jrb.as_model(lambda z: model(z))):
        np.testing.assert_array_equal(labels_of(jax.jit(view), z), real)
    gradient = jax.jit(jax.grad(lambda z: searchable(model)(z)[:, -1].sum()))(z)
    assert (gradient[:, -1] > 0).all()

    head = heads.read_head(model.apply, None, z)
    logits = np.float64(head.run(head.for_bounds, (None, z)).plain)
    alone = heads.read_head(model.apply, None, z[:1])
    assert [link.name for link in alone.links] == [link.name for link in head.links]
    y, slack = logits.argmax(axis=1), 1e-7 * np.abs(logits) + 1e-30
    lower, upper = logits - slack, logits + slack
    gap = np.where(
        y[:, None] == np.arange(head.classes), np.inf, lower.max(axis=1)[:, None] - upper
    )
    proved = keeps_the_label(head, Known(lower, upper, gap), y)
    assert (real == y)[proved].all()
    assert proved[
        (gap.min(axis=1) > (3 if name == "bytes" else 0.2)) & (np.abs(z).max(axis=1) < 2)
    ].all()


@pytest.mark.parametrize("name", ["softmax", "nudged log of softmax", "percent", "one-hot"])
@pytest.mark.slow
def test_a_head_changes_no_verdict_however_confident(name):
    model = jrb.as_model(lambda x: HEADS[name](100 * NET(x)))
    plain = jrb.run_attack(lambda x: 100 * NET(x), X, Y, THREAT)
    assert 0.2 < plain.robust_accuracy < 0.8
    np.testing.assert_array_equal(jrb.run_attack(model, X, Y, THREAT).success, plain.success)
    proved, expected = (jrb.certify.bounds(m, X, Y, THREAT, "ibp") for m in (model, NET))
    assert expected.certified.any()
    np.testing.assert_array_equal(proved.certified, expected.certified)


@pytest.mark.slow
def test_a_softmax_model_simply_works_everywhere():
    model = jrb.with_normalization(lambda x: jax.nn.softmax(NET(x)))
    np.testing.assert_allclose(jrb.predict(model, X), NET(X), atol=1e-5)
    result = jrb.audit(model, X[:4], Y[:4], jrb.Linf([1, 1, 0.001, 0.001]))
    assert result.verdicts.tolist() == ["broken", "broken", "certified", "certified"]
    assert not result.masking_signs + list(result.notes)
    pure = jax.jit(lambda x: jrb.attacks.PGD()(model, x, Y, THREAT))(X)
    np.testing.assert_array_equal(pure.success, jrb.attacks.PGD()(NET, X, Y, THREAT).success)

    body = nnx.Linear(6, 4, rngs=nnx.Rngs(0))
    with_head, without = (
        jrb.train(nnx.Sequential(body, *head), X, Y, jrb.training.SaddlePoint(THREAT), epochs=3)
        for head in ([nnx.softmax], [])
    )
    np.testing.assert_allclose(with_head(X), nnx.softmax(without(X)), atol=1e-5)


@pytest.mark.parametrize("name", ["hard sigmoid", "clipped sigmoid", "softmax column"])
def test_one_probability_has_its_threshold_at_a_half(name):
    model = jrb.as_model(lambda x: SINGLE[name][0](20 * (x[:, 0] - 0.5)))
    x, y = np.float32([[0.1], [0.45], [0.45], [0.55], [0.9]]), [0, 0, 1, 1, 1]
    assert jrb.run_attack(model, x, y, jrb.Linf(0.1)).success.tolist() == [0, 1, 1, 1, 0]
    assert jrb.certify.bounds(model, x, y, jrb.Linf(0.1)).certified.tolist() == [1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda s: (jax.nn.sigmoid(s) + jax.nn.hard_sigmoid(3 * s)) / 2,
        lambda s: jax.nn.sigmoid(jnp.c_[s, 2 * s]) @ np.float32([0.5, 0.5]),
        lambda s: jnp.exp(s) / (1 + jnp.exp(s)),
        jax.nn.log_sigmoid,
        jax.scipy.stats.norm.cdf,
        jax.scipy.stats.norm.logcdf,
        lambda s: 0.5 + 0.5 * jax.nn.soft_sign(s),
        lambda s: 0.5 + 0.5 * (s / (1 + jnp.abs(s))),
        lambda s: jax.nn.sigmoid(s) ** 2,
        lambda s: 1 - (1 - jax.nn.sigmoid(jnp.c_[s, s])).prod(axis=1),
        lambda s: nnx.avg_pool(jax.nn.hard_sigmoid(jnp.c_[s, s])[..., None], (2,))[:, 0],
    ],
)
def test_a_probability_is_known_by_its_range(fn):
    assert labels_of(jrb.as_model(lambda x: fn(x[:, 0])), np.float32([[-1], [1]])).tolist() == [
        0,
        1,
    ]


def test_a_quotient_that_may_be_a_probability_is_refused():
    with pytest.raises(jrb.InputError, match="its division leaves open"):
        jrb.predict(lambda x: 0.5 + 0.5 * x[:, 0] / jnp.sqrt(1 + x[:, 0] ** 2), [[-1], [1]])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: 100 * jax.nn.hard_sigmoid(x[:, 0]), r"lies in \[0, 100\]"),
        (lambda x: jnp.exp(x[:, 0]), "threshold between its classes is unknown"),
        (
            jrb.as_model(lambda w, x: w * jax.nn.hard_sigmoid(x[:, 0]), 1.0),
            "use of weights leaves open",
        ),
        (lambda x: jax.lax.map(jax.nn.sigmoid, x[:, 0]), "scan leaves open"),
        (lambda x: jax.nn.softmax(NET(x))[:, :3], "select or weight classes before"),
        (lambda x: jnp.log(jax.nn.softmax(NET(x)) * np.arange(1, 5) + 1e-9), "probabilities"),
        (lambda x: (jax.nn.softmax(NET(x)) + jax.nn.softmax(-NET(x))) / 2, "probabilities"),
    ],
)
def test_an_output_that_cannot_be_read_is_refused(model, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.run_attack(model, X, 0 * Y, THREAT)


@pytest.mark.parametrize("squash", [jax.nn.sigmoid, lambda z: z.clip(-20, 20)])
def test_verdicts_are_about_the_prediction_where_a_head_saturates(squash):
    """The second logit is always the larger, but past 20 the first output ties with it and wins."""
    model = jrb.as_model(lambda x: squash(40 * x + np.float32([0, 5])))
    x, y = np.float32([[0.9], [0.9], [0.3], [0.02]]), [0, 1, 1, 1]
    threat = jrb.Linf([0.1, 0.1, 0.3, 0.02])
    assert jrb.run_attack(model, x, y, threat, jrb.attacks.PGD(restarts=9)).success[
        1:
    ].tolist() == [1, 1, 0]
    assert jrb.accuracy(model, x, y) == 0.75
    assert jrb.certify.bounds(model, x, y, threat).certified.tolist()[1:] == [0, 0, 1]


def test_outputs_that_are_already_logits_are_returned_as_they_are():
    for head in jax.nn.log_softmax, jax.nn.relu, jnp.tanh:
        model = jrb.as_model(lambda x, head=head: head(NET(x)))
        np.testing.assert_allclose(jrb.predict(model, X), head(NET(X)), atol=1e-5)
