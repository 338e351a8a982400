"""A small task for tests of training."""

import numpy as np
import optax
from flax import nnx
from toys import uniform

import jaxrobust as jrb

X = uniform(50, 6)
Y = (X[:, 0] > X[:, 1]).astype(np.int32)
SGD, ADAM = optax.sgd(0.5), optax.adam(1e-2)
ROBUST = jrb.training.SaddlePoint(jrb.Linf(0.05))


def logistic(seed=0):
    return jrb.nets.LogisticRegression((6,), 2, rngs=nnx.Rngs(seed))


def custom():
    rngs = nnx.Rngs(0)
    hidden = nnx.Linear(6, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.9, rngs=rngs), nnx.relu
    return nnx.Sequential(*hidden, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 2, rngs=rngs))


def weights(net):
    return nnx.to_pure_dict(nnx.state(net, nnx.Not(nnx.RngState)))
