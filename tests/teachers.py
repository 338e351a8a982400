"""A small teacher in NumPy, which keeps every row that it is sent."""

import numpy as np
from scipy import special
from toys import mlp_params, uniform

import jaxrobust as jrb

PARAMS = mlp_params([6, 16, 3], seed=3)
X, HOLDOUT, THREAT = uniform(12, 6), uniform(40, 6, seed=1), jrb.Linf(0.2)


def logits_of(x):
    (w1, b1), (w2, b2) = PARAMS
    return np.maximum(x @ w1 + b1, 0) @ w2 + b2


Y = logits_of(X).argmax(axis=1)


class Counting:
    """It also ruins its argument."""

    def __init__(self, form=special.softmax, fail_at=None, failure=None):
        self.form, self.fail_at, self.failure, self.batches = form, fail_at, failure, []

    def __call__(self, x):
        assert type(x) is np.ndarray
        self.batches.append(x.copy())
        answer = self.form(logits_of(x), axis=1)
        x[:] = np.nan
        return self.failure(answer) if len(self.batches) == self.fail_at else answer

    @property
    def rows(self):
        return np.concatenate([X[:0], *self.batches])


def raising(error):
    def fail(answer):
        raise error

    return fail


def top(count):
    """The form of a teacher that gives its likeliest few classes, with their probabilities."""

    def form(logits, axis):
        rows = special.softmax(logits, axis=axis)
        return [{int(k): row[k] for k in np.argsort(-row)[:count]} for row in rows]

    return form
