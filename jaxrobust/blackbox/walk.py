"""A walk along the decision boundary, in which every label turns the direction a little.

Each probe tilts the direction at random, at a radius where either answer is as likely. If it fools
the teacher, the direction turns towards the tilt and the radius shrinks; if not, both go the other
way. HopSkipJump (Chen et al., arXiv:1904.02144) estimates the boundary's normal from such signs
too, but in batches, and spends further queries on returning to the boundary after each.
"""

from collections.abc import Sequence

import numpy as np

from jaxrobust.blackbox.groups import Group
from jaxrobust.blackbox.guides import boundary_slopes
from jaxrobust.blackbox.ledger import Reply
from jaxrobust.blackbox.lines import Probe
from jaxrobust.blackbox.prior import Prior, unit
from jaxrobust.blackbox.rays import NearestLedger
from jaxrobust.models import Model

OVERSHOOT = 5.0
"""Probes aim this many times past their radius, so that the box and the ball shape them."""

# The tangent of the angle between a probe and the direction.
_TILT = 0.4
# Past this many times the nearest find, tilts keep missing a narrow region, and are halved.
_ASTRAY = 1.6
# Step t turns by _TURN / sqrt(t + _HEAD_START), and faster still once t passes the dimension.
_TURN, _HEAD_START = 1.0, 30
# The radius changes by this share of the turn, and by up to this many times more in a streak.
_RADIUS_STEP, _HURRY, _STREAK_MEMORY = 0.06, 8, 0.8
# A guide's slope has this weight in a tilt, and more as tilts towards it prove to fool the teacher.
_LEAST_TRUST, _TRUST_GAIN, _TRUST_MEMORY, _SLOPES_EVERY = 0.1, 2.0, 0.9, 4
# Tilts favour places that the perturbation already uses, by this power of its blurred energy.
_FOCUS, _FOCUS_BLUR, _FOCUS_FLOOR, _FOCUS_EVERY = 0.3, 1 / 20, 0.1, 16
# The prior learns this often, at this rate, and then the evidence fades by this factor.
_LESSON_EVERY, _LESSON_RATE, _LESSON_MEMORY = 50, 1.0, 0.5


class Walk:
    """For targets that each have a find. Its arrays have a row for each."""

    def __init__(
        self,
        ledger: NearestLedger,
        group: Group,
        starts: dict[int, Probe],
        prior: Prior,
        guides: int,
    ) -> None:
        self.ledger, self.group, self.prior, self.steps = ledger, group, prior, 0
        self.rows, count = np.array(list(starts)), len(starts)
        directions, radii = map(np.array, zip(*starts.values(), strict=True))
        self.directions, self.radii = unit(directions), radii * np.hypot(1, _TILT)
        self.points = ledger.points(self.rows, directions, radii)
        # The Euclidean length of a change, for each unit of its size in the threat's norm.
        self.stretch = np.linalg.norm(ledger.directions_to(self.rows, self.points), axis=1) / radii
        self.free = ledger.flat_weights(self.rows) > 0
        self.focus, self.streaks = self.free.astype(np.float32), np.zeros(count)
        self.angles = np.full((count, 1), _TILT, np.float32)
        # The teacher's latest classes on the near and the far side of the boundary.
        self.classes = np.tile(ledger.goal[self.rows, None], 2)
        self.trust = np.zeros((count, guides))
        self.slopes = np.zeros((count, guides, directions.shape[1]), np.float32)
        # The sum of tilts by their answers, and by random signs.
        self.evidence = np.zeros((2, *directions.shape), np.float32)

    def heading(self, place: int) -> np.ndarray:
        """The direction as it stands, with no tilt."""
        length = OVERSHOOT * self.stretch[place] * self.radii[place]
        return np.float32(length) * self.directions[place]

    def step(self, places: np.ndarray, guides: Sequence[Model]) -> Reply:
        self._recall_strays(places)
        self._look_round(places, guides)
        rows, directions, random = self.rows[places], self.directions[places], self.prior.random
        sides = random.choice([-1, 1], self.trust[places].shape)
        leaning = sides * (_LEAST_TRUST + _TRUST_GAIN * np.maximum(self.trust[places], 0) ** 2)
        noise = unit(self.focus[places] * self.prior.draw(len(places)))
        tilts = noise + np.einsum("ng,ngd->nd", np.float32(leaning), self.slopes[places])
        tilts = _across(tilts, directions)
        lengths = (OVERSHOOT * self.stretch * self.radii)[places, None].astype(np.float32)
        tilted = directions + self.angles[places] * tilts
        reply = self.ledger.probe(rows, lengths * tilted, self.radii[places])

        fooled = self.ledger.fooled(rows, reply.predicted)
        self.classes[places, fooled.astype(int)], signs = reply.predicted, 2.0 * fooled - 1
        # One more of the same answer says that the radius is wrong, and little of the tilt.
        news = (signs - self.streaks[places])[:, None].astype(np.float32)
        self.streaks[places] += (1 - _STREAK_MEMORY) * news[:, 0]
        self.trust[places] += (1 - _TRUST_MEMORY) * (news * sides - self.trust[places])
        self.steps += 1
        turn = _TURN / np.sqrt((self.steps + _HEAD_START) * (1 + self.steps / directions.shape[1]))
        hurry = 1 + _HURRY * self.streaks[places] ** 4
        self.radii[places] *= np.exp(-_RADIUS_STEP * turn * hurry * signs)
        turns = np.minimum(np.float32(turn), self.angles[places] / 2)
        self.directions[places] = unit(directions + turns * news * tilts)
        self.points[places] = reply.x
        self.evidence[0, places] += news * noise
        self.evidence[1, places] += news * np.float32(random.choice([-1, 1], news.shape)) * noise
        return reply

    def _recall_strays(self, places: np.ndarray) -> None:
        ledger = self.ledger
        strays = places[self.radii[places] > _ASTRAY * ledger.nearest[self.rows[places]]]
        if len(rows := self.rows[strays]):
            self.directions[strays] = unit(ledger.directions_to(rows, ledger.nearest_x[rows]))
            self.radii[strays], self.streaks[strays] = ledger.nearest[rows], 0
            self.angles[strays] /= 2

    def _look_round(self, places: np.ndarray, guides: Sequence[Model]) -> None:
        rows = self.rows[places]
        if self.steps % _SLOPES_EVERY == 0:
            slopes = boundary_slopes(guides, self.group, self.points[places], self.classes[places])
            slopes = slopes * self.ledger.flat_weights(rows)[:, None]
            self.slopes[places] = _across(unit(slopes), self.directions[places, None])
        if self.steps % _FOCUS_EVERY == 0 and not self.prior.is_table:
            changes = unit(self.ledger.directions_to(rows, self.points[places]))
            energy = self.prior.energy_round(changes, _FOCUS_BLUR) * changes.shape[1]
            self.focus[places] = self.free[places] * (energy + _FOCUS_FLOOR) ** _FOCUS
        if self.steps and self.steps % _LESSON_EVERY == 0:
            found, by_chance = self.evidence[:, places, None]
            self.prior.learn(found, by_chance, _LESSON_RATE)
            self.evidence *= _LESSON_MEMORY


def _across(vectors: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Of length 1, at right angles to `directions`."""
    return unit(vectors - directions * (vectors * directions).sum(axis=-1, keepdims=True))
