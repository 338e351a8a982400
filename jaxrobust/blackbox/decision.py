"""The nearest adversarial example of a teacher that gives only labels."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
from flax import nnx

from jaxrobust.blackbox.answers import Outputs, one_hot_logits
from jaxrobust.blackbox.groups import Group, groups
from jaxrobust.blackbox.guides import Surrogates, check_guides, gains_and_slopes
from jaxrobust.blackbox.ledger import Reply, Terms
from jaxrobust.blackbox.lines import LineSearch, Opening, Probe, closing, run_searches
from jaxrobust.blackbox.prior import Prior, unit
from jaxrobust.blackbox.rays import NearestLedger
from jaxrobust.blackbox.results import DecisionResult
from jaxrobust.blackbox.slopes import SharedStudent
from jaxrobust.blackbox.student import Start
from jaxrobust.blackbox.teacher import TeacherFunction
from jaxrobust.blackbox.walk import OVERSHOOT, Walk
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.core.shapes import HoldoutLike, InputsLike, LabelsLike, TargetLike
from jaxrobust.models import Model
from jaxrobust.runtime import PathLike
from jaxrobust.threats import Threat, check_inputs
from jaxrobust.training import LogitMatching

# The opening and the closing get these shares of the budget, up to these numbers of queries.
_OPENING, _MOST_OPENING, _CLOSING, _MOST_CLOSING = 0.25, 60, 0.08, 9
# The student learns before the first query, and after these steps of the walk.
_TRAIN_STEPS, _LESSONS_AT = 120, (0, 100)
# Blind directions take these lengths in turn, as multiples of the data's spread and of the threat.
_BLIND_LENGTHS = 0.5, 1, 2, 4, 16, 128, 4096
# Each target is compared with at most this many other inputs, so that time stays linear.
_MOST_COMPARED = 500
# A find this much farther out does not rest on the teacher's rounding.
_CLEARANCE = 1.0005


def decision_attack(
    teacher: TeacherFunction,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    max_queries: int = 1000,
    seed: int = 0,
    *,
    target: TargetLike | None = None,
    holdout: HoldoutLike | None = None,
    student: nnx.Module | None = None,
    surrogates: Surrogates | None = None,
    outputs: Outputs = "auto",
    num_classes: int | None = None,
    log: PathLike | None = None,
    resume: bool = False,
    batch_size: int = 256,
    progress: bool | None = None,
) -> DecisionResult:
    """Find the nearest input that fools a teacher, from its labels alone.

    It starts towards other inputs that the teacher labels as the attacker wants, and along a
    student's slopes. Then it walks along the decision boundary, and each label turns it a little.

    Args:
        teacher: From a float32 NumPy batch to labels. Of any other answer only the class is used.
        x: The inputs to attack.
        y: Their labels. With None the model's predictions stand in, which measures stability.
        threat: `L2()` or `Linf()`. An eps is only a cap on what counts as a success: queries may
            lie anywhere in the box.
        max_queries: The rows sent for each target, its clean input included.
        seed: For the student and the search.
        target: The class to aim for, or one for each example. It helps much if `x` or `holdout`
            has an input of that class.
        holdout: Unlabelled inputs, each sent once, as starts and for the student.

    The other arguments, and the errors, are those of `model_mimic`.

    Returns:
        The nearest examples, their distances, and how those fell as queries were spent.

    Examples:
        >>> import jaxrobust as jrb
        >>> teacher = lambda batch: (batch[:, 0] > 0.5).astype(int)
        >>> r = jrb.blackbox.decision_attack(teacher, [[0.8, 0.5]], [1], jrb.L2(), max_queries=200)
        >>> print(r.distance.round(2))
        [0.3]
    """
    models, classes = check_guides(student, surrogates, check_inputs(x, threat), num_classes)
    terms = Terms(max_queries, seed, outputs, batch_size, classes, log, resume)
    ledger = NearestLedger(teacher, x, y, threat, target, terms, holdout)
    with ledger.session("Decision attack", "decision_attack", progress):
        clean = _labels_only(ledger.ask_clean())
        if ledger.attacked.any():
            attack = _Attack(
                ledger, Start(student, models, clean, _labels_only(ledger.ask_holdout()))
            )
            for group in groups(ledger):
                attack.run(group)
    return ledger.result()


class _Attack:
    def __init__(self, ledger: NearestLedger, start: Start) -> None:
        self.ledger, self.surrogates = ledger, start.surrogates
        self.known = start.data()[0]
        self.labels = np.concatenate([start.holdout.predicted, start.clean.predicted])
        spread = self.known.reshape(len(self.known), -1).std(axis=0)
        self.spread = np.where(spread > 0, spread, spread.max() or np.abs(self.known).max() or 1)
        self.student = SharedStudent(
            ledger, start, LogitMatching(), max(_LESSONS_AT) + _MOST_OPENING
        )
        self.prior = Prior(ledger.x, self.student.random)
        self.closing = min(int(_CLOSING * ledger.budget), _MOST_CLOSING)
        self.student.learn(_TRAIN_STEPS)

    @property
    def guides(self) -> tuple[Model, ...]:
        return self.student.model, *self.surrogates

    def run(self, group: Group) -> None:
        ledger = self.ledger
        if not (starts := self._open(group)):
            return
        walk = Walk(ledger, group, starts, self.prior, len(self.guides))
        last = ledger.terms.max_queries - self.closing
        while len(places := np.flatnonzero(ledger.queries[walk.rows] < last)):
            if walk.steps in _LESSONS_AT:
                self.student.learn(_TRAIN_STEPS)
            reply = walk.step(places, self.guides)
            if walk.steps <= max(_LESSONS_AT):
                self._remember(walk.rows[places], reply)
        self._close(walk)

    def _open(self, group: Group) -> dict[int, Probe]:
        """A target that has no find yet goes on looking, to the end of its budget if need be."""
        ledger, rows = self.ledger, group.rows.tolist()
        budget = min(_OPENING * ledger.budget, _MOST_OPENING)
        slopes = gains_and_slopes(self.guides, group, group.rows, ledger.x[group.rows])[1]
        slopes = unit(slopes * ledger.flat_weights(group.rows)[:, None])
        openings = {row: Opening(partial(self._has_spent, row, budget)) for row in rows}
        searches = {
            row: openings[row].search(self._directions(row, own, openings[row]))
            for row, own in zip(rows, slopes, strict=True)
        }
        for asked, reply in run_searches(ledger, searches):
            if ledger.queries[asked].max() <= budget:
                self._remember(asked, reply)
        finds = {row: opening.best for row, opening in openings.items()}
        return {row: find for row, find in finds.items() if find is not None and find.radius > 0}

    def _directions(self, row: int, slopes: np.ndarray, opening: Opening) -> Iterator[np.ndarray]:
        """To the nearest input that will do, along the guides, to further inputs, then blind."""
        ledger, rows = self.ledger, np.array([row])
        nearest = (ledger.directions_to(rows, self.known[[i]])[0] for i in self._useful(row))
        yield from itertools.islice(nearest, 1)
        size = np.linalg.norm(self.spread if opening.best is None else opening.best.direction)
        yield from OVERSHOOT * np.float32(size) * slopes[::-1]
        yield from nearest
        scales = self.spread, self._reach(row)
        for length, scale in itertools.cycle(itertools.product(_BLIND_LENGTHS, scales)):
            noise = unit(self.prior.draw(1, varied=True)) * len(self.spread) ** 0.5
            change = (length * scale * noise).reshape(ledger.x[rows].shape)
            yield ledger.directions_to(rows, ledger.x[rows] + change.astype(np.float32))[0]

    def _reach(self, row: int) -> np.ndarray:
        """For each feature its eps, or else the box's width, or else at least its own size."""
        x = self.ledger.x[[row]]
        threat = self.ledger.threat.take(np.array([row]), self.ledger.x.shape)
        reach = np.minimum(np.asarray(threat.eps_for(x)), threat.upper - threat.lower)
        return np.where(np.isfinite(reach), reach, np.maximum(np.abs(x), 1)).ravel()

    def _useful(self, row: int) -> np.ndarray:
        """The known inputs whose labels would do for this target, nearest first."""
        useful = np.flatnonzero(self.ledger.fooled(np.full(len(self.known), row), self.labels))
        useful = useful[evenly_spaced(len(useful), _MOST_COMPARED)]
        towards = self.ledger.directions_to(np.array([row]), self.known[useful])
        return useful[np.argsort(np.linalg.norm(towards, axis=1))[:_MOST_OPENING]]

    def _close(self, walk: Walk) -> None:
        ledger, searches = self.ledger, dict[int, LineSearch]()
        for place, row in enumerate(walk.rows.tolist()):
            outer = Probe(walk.heading(place), float(ledger.nearest[row]))
            searches[row] = closing(outer, self.closing)
        for _ in run_searches(ledger, searches, spare=1):
            pass
        has_room = ledger.queries[walk.rows] < ledger.terms.max_queries
        if len(rows := walk.rows[ledger.success[walk.rows] & has_room]):
            farther = _CLEARANCE * ledger.directions_to(rows, ledger.best[rows])
            ledger.settle(rows, ledger.probe(rows, farther, _CLEARANCE * ledger.nearest[rows]))

    def _has_spent(self, row: int, budget: float) -> bool:
        return bool(self.ledger.queries[row] > budget)

    def _remember(self, rows: np.ndarray, reply: Reply) -> None:
        self.student.add_answers(rows, reply.x, _labels_only(reply).logits)


def _labels_only(reply: Reply) -> Reply:
    return reply._replace(logits=one_hot_logits(reply.predicted, reply.logits.shape[1]))
