"""Networks as black boxes, and the targets that query attacks are measured on."""

import time

import jax
import numpy as np

TARGETS = 50


class Teacher:
    """Counts its rows and its own time. Few batch sizes are ever compiled."""

    def __init__(self, model):
        self.model, self.rows, self.seconds = model, 0, 0.0

    def __call__(self, x):
        start, size = time.perf_counter(), 1 if len(x) < 3 else 10
        if hasattr(self.model, "predict_proba"):
            answers = self.model.predict_proba(x.reshape(len(x), -1))
        else:
            batches = np.resize(x, (-(-len(x) // size), size, *x.shape[1:]))
            answers = np.concatenate([_logits(self.model, batch) for batch in batches])[: len(x)]
        self.rows, self.seconds = self.rows + len(x), self.seconds + time.perf_counter() - start
        return answers

    def labels(self, x):
        return self(x).argmax(axis=1)


_logits = jax.jit(lambda model, x: model(x))


def targets(model, x, y):
    """The first that the model gets right."""
    rows = np.flatnonzero(Teacher(model).labels(x) == y)[:TARGETS]
    return x[rows], y[rows]
