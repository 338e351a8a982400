"""Foolbox's and ART's HopSkipJump, stopped at an exact number of queries for each image."""

import contextlib

import foolbox
import numpy as np
from art.attacks.evasion import HopSkipJump
from art.estimators.classification import BlackBoxClassifier

CLASSES = 10


class Spent(Exception):
    pass


class Meter:
    """Credits a peer with the nearest adversarial point that it asked about, returned or not."""

    def __init__(self, teacher, image, label, order, queries):
        self.teacher, self.image, self.label, self.order = teacher, image, label, order
        self.left, self.distance = queries, np.inf

    def __call__(self, batch):
        paid = np.float32(batch[: self.left])
        self.left -= len(paid)
        labels = self.teacher(paid)
        changes = (paid - self.image).reshape(len(paid), -1)[labels != self.label]
        self.distance = np.linalg.norm(changes, self.order, axis=1).min(initial=self.distance)
        if not self.left:
            raise Spent
        return np.eye(CLASSES, dtype=np.float32)[labels]


def _foolbox(meter, start, probes):
    constraint = "l2" if meter.order == 2 else "linf"
    attack = foolbox.attacks.HopSkipJumpAttack(
        steps=1000, initial_gradient_eval_steps=probes, constraint=constraint
    )
    model = foolbox.models.NumPyModel(meter, (0, 1))
    attack.run(model, meter.image[None], np.array([meter.label]), starting_points=start)


def _art(meter, start, probes):
    model = BlackBoxClassifier(meter, meter.image.shape, CLASSES, clip_values=(0, 1))
    attack = HopSkipJump(model, norm=meter.order, max_iter=1000, init_eval=probes, verbose=False)
    attack.generate(meter.image[None], np.array([meter.label]), x_adv_init=start)


PEERS = {"Foolbox": _foolbox, "ART": _art}


def distances(peer, teacher, x, y, order, queries, probes, from_nearest):
    """It starts at the nearest image of another class, or else at noise."""
    np.random.seed(0)  # noqa: NPY002, which is what both peers draw from
    found = []
    for image, label in zip(x, y, strict=True):
        others = x[y != label]
        nearest = others[
            [np.linalg.norm((others - image).reshape(len(others), -1), axis=1).argmin()]
        ]
        meter = Meter(teacher, image, label, order, queries)
        # Foolbox raises ValueError if it finds no start.
        with contextlib.suppress(Spent, ValueError):
            PEERS[peer](meter, nearest if from_nearest else None, probes)
        found.append(meter.distance)
    return np.array(found)
