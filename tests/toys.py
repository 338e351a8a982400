"""Small models with known answers, and brute-force references."""

import contextlib
import struct
from pathlib import Path

import jax
import numpy as np
from scipy import optimize

import jaxrobust as jrb

STORED = Path(__file__).parent / "data"
NORMS = [jrb.Linf, jrb.L2, jrb.L1]
SMALL = {
    "certifiable": {"channels": (2, 3), "strides": (1, 2), "hidden": (4,), "sharpness": 5.0},
    "preact-resnet": {"depth": 10, "width": 1, "activation": "silu"},
    "wide-resnet": {"depth": 10, "width": 1},
}
"""Options for the built-in networks that are large by default."""


@contextlib.contextmanager
def without_optimizations():
    """For models so tiny that compilation is nearly all of the time."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def affine(params, x):
    return x.reshape(len(x), -1) @ params[0] + params[1]


def linear(w, b):
    return jrb.as_model(affine, (np.float32(w), np.float32(b)))


def layers(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(affine(layer, x))
    return affine(params[-1], x)


def mlp_params(sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (np.float32(rng.normal(size=(a, b)) * 2 / a**0.5), np.float32(rng.normal(size=b) * 0.1))
        for a, b in zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
    ]


def mlp(sizes, seed=0):
    return jrb.as_model(layers, mlp_params(sizes, seed))


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def labels_of(model, x):
    return np.asarray(model(x)).argmax(axis=1)


def lengths(threat, delta):
    if isinstance(threat, jrb.L0):
        return np.count_nonzero(np.reshape(delta, (len(delta), -1)), axis=1)
    if isinstance(threat, jrb.Patch):
        planes = np.reshape(delta, (len(delta), *(np.shape(delta)[2:4] or (1, -1))))
        spans = ([np.ptp(at) + 1 if len(at) else 0 for at in plane.nonzero()] for plane in planes)
        return np.divide(list(spans), threat.size).max(axis=1)
    return np.linalg.norm(np.float64(delta).reshape(len(delta), -1), threat.order, axis=1)


def best_gain(threat, g, x):
    """max g . delta over the ball and the box for one flat example, by a general solver."""
    g, eps = np.float64(g), float(threat.eps)
    room = np.minimum(np.where(g > 0, threat.upper - x, x - threat.lower), eps).astype(float)
    if threat.order == np.inf:
        return np.abs(g) @ room
    bounds = [(0, r) for r in room]
    if threat.order == 1:
        return -optimize.linprog(-np.abs(g), [np.ones_like(g)], [eps], bounds=bounds).fun
    ball = {"type": "ineq", "fun": lambda m: eps**2 - m @ m, "jac": lambda m: -2 * m}
    return -optimize.minimize(
        lambda m: -np.abs(g) @ m, 0 * g, bounds=bounds, constraints=ball, method="SLSQP", tol=1e-12
    ).fun


def reference_network(weights, x):
    for name in ("conv1", "conv2"):
        x = jax.lax.conv_general_dilated(
            x, weights[f"{name}.kernel"], (2, 2), [(1, 1)] * 2, None, None, ("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + weights[f"{name}.bias"])
    dense = [(weights[f"{name}.kernel"], weights[f"{name}.bias"]) for name in ("dense1", "dense2")]
    return layers(dense, x)


def idx_bytes(array):
    code = {"u1": 0x08, "i4": 0x0C, "f4": 0x0D}[array.dtype.str[1:]]
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx_folder(folder, x, y):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        pixels = np.uint8(np.rint(x[..., 0] * 255))
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(pixels))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(np.uint8(y)))
    return folder
