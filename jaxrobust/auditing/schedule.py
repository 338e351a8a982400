"""Which example gets the next gradients, against which rival and in which style. This is NumPy.

Work comes in rounds. A round gives each of its examples one trial, and is planned from the earlier
rounds alone, so the plan does not depend on batches, devices or time.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxrobust.attacks.climb import ALL_RIVALS, ANY_RIVAL, Style
from jaxrobust.auditing.knowledge import (
    LIKELIEST,
    NEAR_MISS,
    SCREENING_STEPS,
    TRIAL_STEPS,
    Knowledge,
    ratio,
)
from jaxrobust.core.rows import round_up


class Move(NamedTuple):
    style: Style
    from_best: bool = False
    """Whether it starts from the example's best point so far, rather than from the input."""


MOVES = (
    Move(Style(step=2)),
    Move(Style(noise=1, step=2)),
    # These stay put and look around. Only the near look suits a kink, and the far one rounding.
    Move(Style(noise=0.5, blur=0.02, step=0)),
    Move(Style(noise=0.5, blur=0.5, step=0)),
    # None of the rest is best on most networks.
    Move(Style(blur=0.5, momentum=0.5), from_best=True),
    Move(Style(blur=0.1, momentum=0.5, step=0.2), from_best=True),
    Move(Style(noise=100)),
    Move(Style(noise=1.5), from_best=True),
    Move(Style(patch=2), from_best=True),
    Move(Style(blur=3, momentum=0.5)),
    Move(Style(noise=1, widening=1.5, momentum=0.5)),
    # Not for a box. In other threats a few features can move much further than all can at once.
    Move(Style(blur=8, momentum=0.5)),
)
_FROM_INPUT, _FROM_NOISE, _LOOK_NEAR, _LOOK_FAR, *_VARIED = range(len(MOVES))

STAGES = "measure", "spread", "open", "screen", "try", "check", "probe", "query", "try", "end"

_SPREADING_STEPS, _OPENING_STEPS, _GLANCING_STEPS, _CHECKING_STEPS = 3, 10, 2, 8
# A rival gets a glance at most if the lead over it is this many times the most that was removed.
_WORTH_SCREENING = 2.0
# A round of trials is for this share of the survivors, in multiples that fill batches.
_ROUND_SHARE, _ROUND_MULTIPLE = 0.08, 8
# However few the survivors, a round of patience is worth this many trials, or one for each.
_FEWEST_TRIALS = 2.5
# A pair's rank is its shortfall times this power of its trials, so work moves on from failures.
_WEARINESS = 0.5
# A pair is given up past this rank, plus this many of the largest gain of any repeated trial.
_LEAST_REACH, _REACH_PER_GAIN = 0.25, 4.0
# But none is in the first round, or until trials have taken this many multiplications: a second.
_FREE_WORK = 3e10
# Finds prolong the search, to at most this many times its patience, unless they are this rare.
_MOST_PATIENCE, _STRAY_SHARE = 10, 0.002
# This share of the trials goes to all moves alike, and the rest by what each has gained.
_EVEN_SHARE = 0.4

# A gradient is false if it fails to explain the model's changes in each of these.
CHECKS = *[_LOOK_NEAR] * 5, _LOOK_FAR
MOST_QUERIES, _QUERIES_PER_ROUND, _MOST_PROBES = 5000, 50, 16
# Queries that remove this share of what gradients did are a reason to probe every example.
_SUSPICIOUS_GAIN = 0.25
# Where they remove more than gradients did they get this many rounds; all, if that is this common.
_ROUNDS_IF_MISLED, _COMMON = 8, 0.2


class Round(NamedTuple):
    rows: np.ndarray
    steps: int
    moves: np.ndarray | int = _FROM_INPUT
    slots: np.ndarray | int = ANY_RIVAL
    """Each is a column of `Knowledge.rivals`, `ANY_RIVAL` or `ALL_RIVALS`."""


class Position:
    """The round under way. Like `Knowledge` it has only arrays, which change in place."""

    def __init__(self, count: int) -> None:
        self.pending = np.zeros(count, bool)
        self.move, self.slot = np.zeros((2, count), np.int32)
        self.stage, self.steps, self.trial_rounds = (np.zeros((), np.int32) for _ in range(3))
        self.round = np.full((), -1, np.int32)


class Schedule:
    """Each stage is a method from the survivors and a round's number to that round, or None."""

    def __init__(self, can_move: np.ndarray, classes: int, seed: int, cost: int) -> None:
        """`cost` is the model's multiplications for one example."""
        self.known, self.now = (
            Knowledge(len(can_move), classes, len(MOVES)),
            Position(len(can_move)),
        )
        self.may_check = self.may_query = self.is_box = True
        self.patience, self._can_move, self._seed, self._cost = 0, can_move, seed, cost

    @property
    def stage(self) -> str:
        return STAGES[self.now.stage]

    @property
    def has_false_gradient(self) -> np.ndarray:
        return self.known.failed_checks == len(CHECKS)

    def next_round(self, rows: np.ndarray) -> tuple[int, int, Round]:
        """For these survivors: its stage, its number there, and the round."""
        for stage in range(self.now.stage, len(STAGES) - 1 if len(rows) else 0):
            plan = getattr(self, f"_{STAGES[stage]}")
            for index in itertools.count(int(self.now.round) + 1 if stage == self.now.stage else 0):
                if (planned := plan(rows, index)) is None:
                    break
                if len(planned.rows):
                    return stage, index, planned
        return len(STAGES) - 1, 0, Round(rows[:0], 0)

    def begin(self, stage: int, index: int, planned: Round) -> None:
        now, rows = self.now, planned.rows
        now.stage[...], now.round[...], now.steps[...] = stage, index, planned.steps
        now.pending[rows], now.move[rows], now.slot[rows] = True, planned.moves, planned.slots
        now.trial_rounds += self.stage == "try"

    def finish(self, rows: np.ndarray, lead: np.ndarray, broken: np.ndarray) -> None:
        """End these rows' trials. `lead` is at the best point that each has had."""
        aimed = rows[self.now.slot[rows] >= 0]
        self.known.spent[aimed, self.now.slot[aimed]] += self.now.steps
        self.now.pending[rows], self.known.best_lead[rows] = False, lead
        self.known.fell_after[rows[broken]] = self.now.trial_rounds

    def share_done(self, rows: np.ndarray) -> float:
        """Roughly, in steps. A find moves the end away, and so does a sign of masking."""
        now, survivors, spent = self.now, max(len(rows), 1), self.known.spent.sum()
        rounds = max(self._last_round(survivors) - int(now.trial_rounds), 0)
        left = now.pending.sum() * now.steps + rounds * _round_size(survivors) * TRIAL_STEPS
        done = spent + (now.stage > 0) * _OPENING_STEPS * len(now.pending)
        if self.stage == "query":
            allowed = self._query_rounds(rows) * _QUERIES_PER_ROUND
            used = np.minimum(allowed, (now.round + 1) * _QUERIES_PER_ROUND)
            done, left = done + used.sum(), left + (allowed - used).sum()
        elif now.stage < STAGES.index("try"):
            left += max(self.known.spent[rows].size * SCREENING_STEPS - spent, 0)
        return float(done) / max(float(done + left), 1)

    def _measure(self, rows: np.ndarray, index: int) -> Round | None:
        return None if index else Round(rows, 1)

    def _spread(self, rows: np.ndarray, index: int) -> Round | None:
        """Cross-entropy sees only the likeliest rival, whose lead may be the hardest to move."""
        return None if index else Round(rows, _SPREADING_STEPS, slots=ALL_RIVALS)

    def _open(self, rows: np.ndarray, index: int) -> Round | None:
        return None if index else Round(rows, _OPENING_STEPS, _FROM_NOISE)

    def _screen(self, rows: np.ndarray, index: int) -> Round | None:
        """Each near rival in turn; then a glance at the far ones, in case one is far steeper."""
        known = self.known
        is_glance, slot = divmod(index, known.rivals.shape[1])
        if not is_glance:
            is_near = known.clean_lead[rows, slot] <= _WORTH_SCREENING * known.removed(rows)
            return Round(rows[is_near], SCREENING_STEPS, slots=slot)
        if is_glance > 1 or slot >= LIKELIEST:
            return None
        return Round(rows[known.spent[rows, slot] == 0], _GLANCING_STEPS, slots=slot)

    def _try(self, rows: np.ndarray, index: int) -> Round | None:
        known, rounds = self.known, int(self.now.trial_rounds)
        trials, shortfall = known.spent[rows] / TRIAL_STEPS, known.shortfall(rows)
        ranks = (shortfall + NEAR_MISS) * np.maximum(
            trials, SCREENING_STEPS / TRIAL_STEPS
        ) ** _WEARINESS
        size = min(_round_size(len(rows)), len(rows))
        if rounds * size * TRIAL_STEPS * self._cost > _FREE_WORK:
            first, repeat = known.largest_gain.max(axis=0)
            reach = _LEAST_REACH + _REACH_PER_GAIN * repeat + first * (trials < 1)
            ranks[shortfall * np.maximum(trials, 1) ** _WEARINESS > reach] = np.inf
        rank, slots = ranks.min(axis=1), ranks.argmin(axis=1)
        chosen = np.argsort(rank, kind="stable")[:size]
        chosen = chosen[np.isfinite(rank[chosen])]
        if rounds >= self._last_round(len(rows)) or not len(chosen):
            return None
        return Round(rows[chosen], TRIAL_STEPS, self._varied_moves()[rows[chosen]], slots[chosen])

    def _last_round(self, survivors: int) -> int:
        """When trials will end, unless they find more. One stray find among many does not count."""
        size, trials = _round_size(survivors), max(_ROUND_SHARE * survivors, _FEWEST_TRIALS)
        trials = max(self.patience * trials, _FREE_WORK / (TRIAL_STEPS * self._cost))
        wait = min(math.ceil(trials / min(size, survivors)), self.patience)
        finds = np.sort(self.known.fell_after[self.known.fell_after > 0])[::-1]
        last_find = finds[int(_STRAY_SHARE * survivors) :].max(initial=0)
        return min(int(last_find) + wait, _MOST_PATIENCE * self.patience)

    def _varied_moves(self) -> np.ndarray:
        """A move for each example, likelier the more that it has gained on this model."""
        varied = _VARIED[:-1] if self.is_box else _VARIED
        gains, tries = (a[:, varied].sum(axis=0) for a in (self.known.gains, self.known.tries))
        # Each starts with one trial's worth of the mean, so that none is dropped untried.
        mean = (gains + gains.sum() / max(tries.sum(), 1) + 1e-9) / (tries + 1)
        chances = _EVEN_SHARE / len(varied) + (1 - _EVEN_SHARE) * mean / mean.sum()
        draws = np.random.default_rng([self._seed, int(self.now.trial_rounds)])
        return draws.choice(varied, len(self._can_move), p=chances / chances.sum())

    def _check(self, rows: np.ndarray, index: int) -> Round | None:
        if index == len(CHECKS) or not self.may_check:
            return None
        return Round(rows[self.known.failed_checks[rows] == index], _CHECKING_STEPS, CHECKS[index])

    def _probe(self, rows: np.ndarray, index: int) -> Round | None:
        """From the example that is nearest to falling to the one that gradients moved least."""
        rows = rows[self._can_move[rows] & self.may_query]
        ranked = rows[np.argsort(self.known.shortfall(rows).min(axis=1), kind="stable")]
        free = _FREE_WORK // (_QUERIES_PER_ROUND * self._cost)
        count = min(max(free, _round_size(len(rows)) // 4), _MOST_PROBES, len(rows))
        places = np.linspace(0, 1, int(count)) * (len(rows) - 1)
        return None if index else Round(ranked[places.round().astype(int)], _QUERIES_PER_ROUND)

    def _query(self, rows: np.ndarray, index: int) -> Round | None:
        rows = rows[self._query_rounds(rows) > index]
        return Round(rows, _QUERIES_PER_ROUND) if len(rows) else None

    def _query_rounds(self, rows: np.ndarray) -> np.ndarray:
        """Where gradients are of no use, queries get all that AutoAttack would give them."""
        known, most = self.known, MOST_QUERIES // _QUERIES_PER_ROUND
        gain = ratio(known.removed_by_queries, known.removed(np.arange(len(self._can_move))))
        has_broken = known.query_rounds[known.fell_after >= 0].any()
        is_suspect = has_broken or (gain > _SUSPICIOUS_GAIN).any()
        is_common = (gain > 1).sum() > _COMMON * np.isfinite(known.query_goal).sum()
        least = np.where(gain[rows] > 1, most if is_common else _ROUNDS_IF_MISLED, is_suspect)
        is_false = self.has_false_gradient[rows]
        is_masked = known.is_flat[rows] | is_false | (is_false.sum() > _COMMON * len(rows))
        rounds = np.where(is_masked, most, np.clip(known.query_rounds[rows], least, most))
        return rounds * (self._can_move[rows] & self.may_query)


def _round_size(survivors: int) -> int:
    wanted = math.ceil(_ROUND_SHARE * survivors)
    return round_up(wanted, _ROUND_MULTIPLE * (1 if wanted <= _ROUND_MULTIPLE else 2))
