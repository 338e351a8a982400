"""Random programs, and a search for a point below the margin that bounds prove for them.

`python tests/programs.py FIRST LAST` checks those seeds. Each program runs three ways: compiled
by XLA, in float64, and in float32 with every sum taken one term at a time from its bias.
"""

import sys
from types import SimpleNamespace

import curves
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from toys import NORMS

import jaxrobust as jrb

WEIGHT_TYPES = "f4", "f4", "f2", ml_dtypes.bfloat16, "i1", "u1", "i2", "i4", bool
TINY, LARGE = np.float32([1e-20, 1e12])


def conv_in_jax(x, kernel, stride, gap):
    layout = "NWC", "WIO", "NWC"
    kernel = jnp.float32(kernel)
    return jax.lax.conv_general_dilated(x, kernel, [stride], [(1, 1)], None, [gap], layout)


def in_numpy(dtype, dense):
    def conv(x, kernel, stride, gap):
        x, span = np.pad(x, [(0, 0), (1, 1), (0, 0)]), (len(kernel) - 1) * gap + 1
        starts = range(0, x.shape[1] - span + 1, stride)
        patches = [x[:, start : start + span : gap].reshape(len(x), -1) for start in starts]
        weights = kernel.reshape(-1, kernel.shape[-1])
        return np.stack([dense(patch, weights, dtype(0)) for patch in patches], axis=1)

    return SimpleNamespace(
        xp=np,
        cast=lambda weights: np.asarray(weights).astype(dtype),
        dense=dense,
        conv=conv,
        take=lambda x, index: x[:, np.clip(index + x.shape[1] * (index < 0), 0, x.shape[1] - 1)],
        pool=lambda x: np.maximum(x[:, :-1], x[:, 1:]),
        curves=curves.IN_NUMPY,
    )


def one_term_at_a_time(x, weights, bias):
    columns = []
    for column, start in zip(
        np.float32(weights).T, np.broadcast_to(bias, weights.shape[1]), strict=True
    ):
        terms = np.c_[np.full(len(x), start, np.float32), x * column]
        columns.append(terms.cumsum(axis=1, dtype=np.float32)[:, -1])
    return np.stack(columns, axis=1)


XLA = SimpleNamespace(
    xp=jnp,
    cast=jnp.asarray,
    dense=lambda x, weights, bias: x @ weights + bias,
    conv=conv_in_jax,
    take=lambda x, index: x[:, jnp.asarray(index) + 0],
    pool=lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2), (1, 1), "VALID"),
    curves=curves.IN_JAX,
)
EXACT = in_numpy(np.float64, lambda x, weights, bias: x @ np.float64(weights) + bias)
SEQUENTIAL = in_numpy(np.float32, one_term_at_a_time)


def random_weights(rng, shape):
    """Of a random type, and the float32 factor that brings their sums near 1."""
    dtype = np.dtype(WEIGHT_TYPES[rng.integers(len(WEIGHT_TYPES))])
    values = rng.choice(
        [rng.normal(size=shape), rng.random(shape), np.full(shape, -0.7)], p=[0.5, 0.3, 0.2]
    )
    if dtype.kind in "iu":
        values = np.clip(values / 3, -(dtype.kind == "i"), 1) * (
            np.iinfo(dtype).max - 200 * (dtype == "i4")
        )
    elif dtype.kind == "b":
        values = values > 0.4
    else:
        values = values * 10.0 ** rng.choice([0, 0, -4, 3])
    weights = values.astype(dtype)
    size = np.linalg.norm(np.float64(weights)) / shape[-1] ** 0.5
    return weights, np.float32(1 / size if size else 1)


def dense(rng, width, outputs=None):
    outputs = outputs or int(rng.integers(2, 9))
    weights, factor = random_weights(rng, (width, outputs))
    bias = np.float32(rng.normal(size=outputs) * 0.3 / factor)
    return lambda ops, w, x: ops.dense(x, w[0], w[1]) * factor, (weights, bias), outputs


def dequantised(rng, width):
    weights, factor = random_weights(rng, (width, 5))
    scales = np.float32(factor * rng.uniform(0.5, 2, 5))
    return lambda ops, w, x: ops.dense(x, ops.cast(w[0]) * ops.cast(w[1]), 0), (weights, scales), 5


def conv(rng, width):
    (kernel, factor), stride, gap = random_weights(rng, (2, 1, 2)), *rng.integers(1, 3, 2).tolist()

    def layer(ops, w, x):
        return ops.conv(x[..., None], w[0], stride, gap).reshape(len(x), -1) * factor

    return layer, (kernel,), 2 * ((width + 1 - gap) // stride + 1)


def batch_norm(rng, width):
    def layer(ops, w, x):
        mean, variance, scale = map(ops.cast, w)
        return (x - mean) * (scale / ops.xp.sqrt(variance + np.float32(1e-5)))

    return (
        layer,
        tuple(np.float32([rng.normal(size=width), rng.random(width), rng.normal(size=width)])),
        width,
    )


def indexing(rng, width):
    index = rng.integers(-width - 2, width + 2, rng.integers(2, 9))
    return lambda ops, w, x: ops.take(x, index), (), len(index)


def activation(rng, width):
    low, high = np.float32(np.sort(rng.normal(size=2)))
    choices = [
        lambda xp, x: xp.maximum(x, 0),
        lambda xp, x: xp.maximum(x, 0),
        lambda xp, x: xp.abs(x),
        lambda xp, x: xp.clip(x, low, high),
        lambda xp, x: xp.maximum(x, low * x),
        lambda xp, x: xp.minimum(x, -x[:, ::-1]),
        lambda xp, x: x - xp.maximum(x, high),
        lambda xp, x: x - x.max(axis=1, keepdims=True),
    ]
    chosen = choices[rng.integers(len(choices))]
    return lambda ops, w, x: chosen(ops.xp, x), (), width


def curve(rng, width):
    name, scale = str(rng.choice(list(curves.IN_JAX))), np.float32(rng.choice([1, 1, 0.01, 6]))
    return lambda ops, w, x: ops.curves[name](x * scale).astype(x.dtype), (), width


def prelu(rng, width):
    def layer(ops, w, x):
        return ops.xp.where(x >= 0, x, ops.cast(w[0]) * x)

    return layer, (np.float32(rng.normal(size=width)),), width


def two_values(rng, width):
    def outer(xp, x):
        return (x[:, :, None] @ x[:, None, :2]).sum(axis=2)

    choices = [
        lambda xp, x: x * x[:, ::-1],
        lambda xp, x: x * xp.tanh(x.mean(axis=1, keepdims=True)),
        lambda xp, x: x / (1 + xp.abs(x[:, :1])),
        outer,
    ]
    chosen = choices[rng.integers(len(choices))]
    return lambda ops, w, x: chosen(ops.xp, x), (), width


def normalisation(rng, width):
    """LayerNorm, or GroupNorm with two groups, with either formula for the variance."""
    groups, is_fast = 1 + (width % 2 == 0 and rng.random() < 0.5), rng.random() < 0.5

    def layer(ops, w, x):
        parts = x.reshape(len(x), groups, -1)
        mean = parts.mean(axis=2, keepdims=True)
        variance = ((parts - mean) ** 2).mean(axis=2, keepdims=True)
        if is_fast:
            variance = ops.xp.maximum((parts * parts).mean(axis=2, keepdims=True) - mean * mean, 0)
        return ((parts - mean) / ops.xp.sqrt(variance + np.float32(1e-3))).reshape(x.shape)

    return layer, (), width


def pooling(rng, width):
    return lambda ops, w, x: ops.xp.concatenate([ops.pool(x), x.mean(1)[:, None]], 1), (), width


def there_and_back(rng, width):
    """The identity, or a ReLU, in exact arithmetic."""
    scale = np.float32(rng.choice([-1, 1]) * 10.0 ** rng.choice([-37.3, -30, -12, 12, 30, 37]))
    shift = np.float32(10.0 ** rng.integers(0, 8))

    def twice(shared, x):
        return x + (shared * 1 + np.float32(0.3)) - shared * 1

    choices = [
        lambda xp, x: xp.maximum(x * scale, 0) / scale,
        lambda xp, x: x / scale * scale,
        lambda xp, x: (x + shift) - shift,
        lambda xp, x: (x * shift + x) - x * shift,
        lambda xp, x: xp.maximum(xp.maximum(x * LARGE, 0) * TINY * TINY, 0) / TINY / (TINY * LARGE),
        lambda xp, x: twice(xp.maximum(x + shift, 0) - shift, x),
    ]
    chosen = choices[rng.integers(len(choices))]
    return lambda ops, w, x: chosen(ops.xp, x), (), width


LAYERS = dequantised, conv, batch_norm, indexing, pooling, *[dense, there_and_back] * 2
ACTIVATIONS = *[activation] * 4, curve, curve, prelu, two_values, normalisation


def random_program(rng, width):
    """`run(ops, weights, x)` and the weights."""
    makers = [dense] if width > 100 else []
    for _ in range(rng.integers(1, 4)):
        makers.append(LAYERS[rng.integers(len(LAYERS))])
        makers += [ACTIVATIONS[rng.integers(len(ACTIVATIONS))]] * (rng.random() < 0.7)
    layers, weights = [], []
    for make in [*makers, lambda rng, width: dense(rng, width, int(rng.integers(2, 5)))]:
        layer, own, width = make(rng, width)
        layers.append(layer)
        weights.append(own)

    def run(ops, weights, x):
        for layer, own in zip(layers, weights, strict=True):
            x = layer(ops, own, x)
        return x

    return run, weights


def random_threat(rng, x):
    eps = 10.0 ** (-5 * rng.random((len(x), 1)) ** 2) * (rng.random((len(x), 1)) < 0.85)
    if rng.random() < 0.3:
        eps = eps * rng.choice([0, 0.1, 1], (1, x.shape[1]))
    boxes = [(0, 1), None, (x - np.float32(rng.random(x.shape) * 0.1), 1)]
    return NORMS[rng.integers(3)](eps, boxes[rng.integers(3)])


def leads(logits, y):
    is_label = y[:, None] == np.arange(logits.shape[1])
    return np.float64(logits)[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)


def hard_points(rng, fn, x, y, threat):
    """The clean inputs, and every point of several climbs from random corners."""

    @jax.jit
    def climb(direction):
        def step(point, rate):
            gradient = jax.grad(lambda x: jrb.losses.margin(fn(x), y).sum())(point)
            corner = threat.extreme(jnp.nan_to_num(gradient), x)
            return threat.project(point + rate * (corner - point), x), point

        rates = jnp.float32([1, 1, 0.5, 0.3, 0.2, 0.1, 0.05, 0])
        return jax.lax.scan(step, threat.extreme(direction, x), rates)[1]

    return [
        x,
        *(p for _ in range(4) for p in np.asarray(climb(np.float32(rng.normal(size=x.shape))))),
    ]


def check(seed):
    """Fails on a point below a proved margin. Returns the margins, and the least leads seen."""
    rng = np.random.default_rng(seed)
    width = int(rng.choice([2, 3, 6, 20, 3000, 60_000], p=[0.25, 0.25, 0.2, 0.1, 0.12, 0.08]))
    run, weights = random_program(rng, width)
    x = np.float32(rng.random((rng.choice([1, 2, 3, 5, 9]), width)).round(rng.choice([1, 7])))
    # Equal terms round the same way, so a long sum of them drifts.
    x = np.full_like(x, 0.7) if rng.random() < (0.6 if width > 100 else 0.1) else x
    threat, fn = random_threat(rng, x), jax.jit(lambda x: run(XLA, weights, x))
    # Weights that a function closes over are constants that XLA can fold, and others are not.
    model = jrb.as_model(lambda w, x: run(XLA, w, x), weights) if rng.random() < 0.5 else fn
    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        if not np.isfinite(fn(x)).all():
            return np.zeros((2, 0))
        y, method = np.asarray(fn(x)).argmax(axis=1), rng.choice(["ibp", "crown", "alpha-crown"])
        options = {"steps": 8, "stop_early": bool(rng.random() < 0.3)}
        margin = jrb.certify.bounds(model, x, y, threat, str(method), **options).margin
        margin = np.maximum(margin, jrb.certify.verify(model, x, y, threat, seconds=0.3).margin)
        least = np.full(len(x), np.inf)
        for point in hard_points(rng, fn, x, y, threat):
            alone = np.concatenate([fn(row[None]) for row in point])
            others = run(EXACT, weights, np.float64(point)), run(SEQUENTIAL, weights, point)
            for logits in np.asarray(fn(point)), alone, *others:
                least = np.minimum(
                    least, np.nan_to_num(leads(logits, y), nan=-np.inf, neginf=-np.inf)
                )
    assert (margin <= least).all(), f"seed {seed}: proved {margin}, but saw {least}"
    return np.array([margin, least])


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        margin, least = check(seed)
        counts = (margin > 0).sum(), (least > 0).sum(), len(least)
        print("seed {}: {} certified, {} unbroken, {} in all".format(seed, *counts), flush=True)
        jax.clear_caches()
