"""The search of `Shared`: each query follows what the guides and a target's own answers say."""

from collections.abc import Sequence
from contextlib import suppress

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.attacks import PGD, Problem, Square
from jaxrobust.blackbox import answers
from jaxrobust.blackbox.belief import WINDOW, Belief, trust_in_guides
from jaxrobust.blackbox.groups import Group
from jaxrobust.blackbox.guides import ensemble, gains_and_slopes, gains_at
from jaxrobust.blackbox.ledger import Reply
from jaxrobust.blackbox.prior import Prior, unit
from jaxrobust.blackbox.square import redrawn, square_for
from jaxrobust.core.rows import flat_rows, padded, per_row
from jaxrobust.errors import InputError
from jaxrobust.models import Model

# The weights of the slope and of noise, against 1 for the best point so far. Noise that falls over
# time gains nothing on networks, and leaves a search on a forest at its first local optimum.
_SLOPE, _NOISE = 3.0, 1.5
# Plain search gets its share of a target's recent progress, within these limits, after a while.
_PLAIN_SHARES, _PLAIN_AFTER, _MEMORY = (0.05, 0.8), 20, 0.9
# Each round, the record of the guides fades by this factor, since the student has changed.
_FADING = 0.7
# Each round the prior gets this many lessons at this rate, once targets have this many answers.
_LESSONS, _LESSON_RATE, _LESSON_AFTER = 2, 2.0, 4
# The prior learns from the logits of this many of a target's likeliest classes.
_CLASSES_WATCHED = 10
_GUIDED, _PLAIN = 0, 1


class Search:
    """For one group of targets. Its arrays have a row for each, and `rows` are the ledger's."""

    def __init__(self, group: Group, clean: Reply, guides: Sequence[Model], prior: Prior) -> None:
        self.group, self.ledger, self.guides, self.prior = group, group.ledger, guides, prior
        ledger, rows, count = group.ledger, group.rows, len(group.rows)
        x, threat = ledger.x[rows], ledger.threat.take(rows, ledger.x.shape)
        self.eps = np.broadcast_to(threat.eps_for(x), x.shape).reshape(count, -1)
        self.best, self.slopes = x, np.zeros((count, len(guides), x[0].size), np.float32)
        self.watched = np.argsort(-clean.logits[rows], axis=1, kind="stable")[:, :_CLASSES_WATCHED]
        size = min(WINDOW, ledger.terms.max_queries + 1)
        self.beliefs = [Belief(prior, size, len(guides), self.watched.shape[1]) for _ in rows]
        self.progress = np.zeros((count, 2))
        self.moves, self.seen = np.zeros(count, int), [set[int]() for _ in rows]
        self.square: Square | None = None
        with suppress(InputError):  # A threat of the user's has no form of Square.
            self.square = square_for(ledger)
        # A feature at the edge of the box can move only one way, so its middle is not the input.
        ends = [self._extreme(rows, np.full_like(self.eps, sign)) for sign in (-1, 1)]
        self.middle = self._steps(np.arange(count), (ends[0] + ends[1]) / 2)
        self.record(rows, Reply(*(part[rows] for part in clean)))

    def refresh(self, rows: np.ndarray, guides: Sequence[Model]) -> None:
        """At the start of a round, with a newly trained student as the first guide."""
        places, self.guides = self._places(rows), guides
        beliefs = [self.beliefs[place] for place in places]
        for row, place, belief in zip(rows, places, beliefs, strict=True):
            changes = belief.steps[: belief.count] * self.eps[place]
            x = self.ledger.x[row] + changes.reshape(belief.count, *self.ledger.x.shape[1:])
            same = np.full(belief.count, row)
            belief.gains[: belief.count, 1] = gains_at(guides[0], self.ledger, same, x)
            belief.surprises *= _FADING
            belief.solve()
        self.slopes[places] = gains_and_slopes(guides, self.group, rows, self.best[places])[1]
        for _ in range(_LESSONS if beliefs[0].count > _LESSON_AFTER else 0):
            self._teach_prior(beliefs)

    def attack_guides(self, rows: np.ndarray, attack: PGD) -> np.ndarray:
        """A white-box attack on all that is believed of the teacher."""
        places = self._places(rows)
        trust, slopes = self._beyond_guides(places)
        weights = trust + np.finfo(np.float32).eps
        total = weights.sum(axis=1)
        model = ensemble(self.guides, padded(weights / total[:, None], self.group.size))
        slopes = (slopes / total[:, None]).reshape(self.best[places].shape)
        self.moves[places] = _GUIDED
        x = self.group.propose(_attack, rows, model, attack, each=[slopes])
        return self._unseen(rows, x)

    def step(self, rows: np.ndarray) -> np.ndarray:
        """From the best point along the believed slope, with noise; or else a plain change."""
        places = self._places(rows)
        trust, slopes = self._beyond_guides(places)
        slopes += np.einsum("ng,ngd->nd", trust, self.slopes[places]) * self.eps[places]
        best = self._steps(places, self.best[places]) - self.middle[places]
        draws = self.prior.draw(len(rows), varied=True) * (self.eps[places] > 0)
        heading = unit(best) + _SLOPE * unit(slopes) + _NOISE * unit(draws)
        x = self._extreme(rows, heading)
        self.moves[places] = np.where(self._turns_plain(places), _PLAIN, _GUIDED)
        return self._unseen(rows, x)

    def record(self, rows: np.ndarray, reply: Reply) -> None:
        places, targeted = self._places(rows), self.ledger.target is not None
        logits, steps = answers.floored(reply.logits), self._steps(places, reply.x)
        own = answers.gains(logits, self.ledger.goal[rows], targeted)
        guided, slopes = gains_and_slopes(self.guides, self.group, rows, reply.x)
        gains = np.column_stack([own, np.nan_to_num(guided)])
        weighted = self.prior.covariance_times(steps)
        for i, place in enumerate(places):
            belief = self.beliefs[place]
            if belief.count > 1:
                change, move = own[i] - belief.best_gain, self.moves[place]
                self.progress[place, move] = _MEMORY * self.progress[place, move] + max(change, 0)
            belief.add(steps[i], weighted[i], gains[i], logits[i, self.watched[place]])
            belief.solve()
            belief.note_surprise()
            self.seen[place].add(hash(reply.x[i].tobytes()))
            if belief.best == belief.count - 1:
                self.best[place], self.slopes[place] = reply.x[i], slopes[i]
        if self.beliefs[places[0]].count == WINDOW:
            for place, slope in zip(places, self._beyond_guides(places)[1], strict=True):
                self.beliefs[place].start_window(slope)

    def _beyond_guides(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The trust in each guide, and the slope that the targets' own answers add to theirs."""
        beliefs = [self.beliefs[place] for place in places]
        trust = trust_in_guides(beliefs).astype(np.float32)
        missed = np.array(list(map(Belief.unexplained, beliefs, trust)))
        earlier = trust[:, -1:] * np.array([belief.earlier for belief in beliefs])
        slopes = self.prior.covariance_times(missed) + earlier
        return trust[:, :-1], slopes * (self.eps[places] > 0)

    def _teach_prior(self, beliefs: list[Belief]) -> None:
        evidence = [pair for b in beliefs if (pair := b.evidence(self.prior.random)) is not None]
        if evidence:
            found, by_chance = map(self.prior.covariance_times, np.stack(evidence, axis=1))
            self.prior.learn(found, by_chance, _LESSON_RATE)
            for belief in beliefs:
                belief.reweigh()

    def _turns_plain(self, places: np.ndarray) -> np.ndarray:
        progress = self.progress[places] + np.finfo(np.float32).tiny
        shares = np.clip(progress[:, _PLAIN] / progress.sum(axis=1), *_PLAIN_SHARES)
        is_due = self.ledger.queries[self.group.rows[places]] > _PLAIN_AFTER
        return is_due & (self.prior.random.random(len(places)) < shares)

    def _unseen(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Plain changes where those are due, and nothing that has been paid for already."""
        places, x = self._places(rows), x.copy()

        def is_seen() -> np.ndarray:
            return np.array(
                [hash(a.tobytes()) in self.seen[p] for a, p in zip(x, places, strict=True)]
            )

        guided, plain = x.copy(), (self.moves[places] == _PLAIN) | is_seen()
        if plain.any() and self.square is not None:
            x[plain] = redrawn(self.group, rows[plain], self.square, self.best[places[plain]])
            self.moves[places[plain]] = _PLAIN
            if (repeated := is_seen()).any():
                x[repeated], self.moves[places[repeated]] = guided[repeated], _GUIDED
        if (repeated := is_seen()).any():
            x[repeated] = self.group.propose(_anywhere, rows[repeated], None)
        return x

    def _extreme(self, rows: np.ndarray, headings: np.ndarray) -> np.ndarray:
        headings = headings.astype(np.float32).reshape(len(rows), *self.best.shape[1:])
        return self.group.propose(_extreme, rows, None, each=[headings])

    def _steps(self, places: np.ndarray, x: np.ndarray) -> np.ndarray:
        changes = (x - self.ledger.x[self.group.rows[places]]).reshape(len(x), -1)
        eps = self.eps[places]
        return np.divide(changes, eps, np.zeros_like(changes), where=eps > 0)

    def _places(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.group.rows, rows)


def _extreme(problem: Problem, best: Array, headings: Array) -> Array:
    return problem.threat.extreme(headings, problem.x)


def _anywhere(problem: Problem, best: Array) -> Array:
    return problem.threat.sample(problem.keys, problem.x)


def _attack(problem: Problem, best: Array, attack: PGD, slopes: Array) -> Array:
    x, guided = problem.x, problem.objective(attack.loss)
    slopes = slopes / per_row(jnp.maximum(problem.threat.radius(x), 1e-20), x)

    def score(x_adv: Array) -> tuple[Array, Array]:
        gain = guided(x_adv)[0] + flat_rows(slopes * (x_adv - x)).sum(axis=1)
        # That the guides are fooled is no reason to prefer a point.
        return gain, jnp.zeros(len(x), bool)

    return attack.maximise(score, x, problem.threat, problem.keys).x
