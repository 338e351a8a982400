"""Which example gets the next gradients, against which rival and in which style. This is NumPy.

Work comes in rounds. A round gives each of its examples one trial, and is planned from the earlier
rounds alone, so the plan does not depend on batches, devices or time.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxrobust.attacks.climb import ANY_RIVAL, Style
from jaxrobust.core.rows import round_up


class Move(NamedTuple):
    style: Style
    from_best: bool = False
    """Whether it starts from the example's best point so far, rather than from the input."""


# The first three have fixed places in the plan. None of the others is best on most networks.
MOVES = (
    Move(Style()),
    Move(Style(noise=1, step=2)),
    Move(Style(step=2)),
    Move(Style(blur=0.5, momentum=0.5), from_best=True),
    Move(Style(noise=100)),
    Move(Style(noise=1.5), from_best=True),
    Move(Style(patch=2), from_best=True),
    Move(Style(blur=3, momentum=0.5)),
    Move(Style(noise=1, widening=1.5, momentum=0.5)),
)
_STAY, _OPEN, _SCREEN, *_VARIED = range(len(MOVES))

STAGES = "measure", "open", "screen", "try", "probe", "query", "try"

# Each costs a few gradients, and a class that is not among them is seldom the first to win.
_RIVALS = 16
_OPENING_STEPS, _SCREENING_STEPS, _TRIAL_STEPS = 10, 5, 20
# A rival is screened unless the lead over it is this many times the most that has been removed.
_WORTH_SCREENING = 2.0
# A round of trials is for this share of the survivors, in multiples that fill batches.
_ROUND_SHARE, _ROUND_MULTIPLE = 0.15, 8
# However few the survivors, a round of patience is worth this many trials, or one for each.
_FEWEST_TRIALS = 5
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

MOST_QUERIES, _QUERIES_PER_ROUND, _MOST_PROBES = 5000, 50, 16
# Whenever queries bring an example's lead down to this share, they go on for as long again.
_QUERY_GOAL = 0.92
# Queries that remove this share of what gradients did are a reason to probe every example.
_SUSPICIOUS_GAIN = 0.25
# Where they remove more than gradients did they get this many rounds; all, if that is this common.
_ROUNDS_IF_MISLED, _COMMON = 8, 0.2


class Round(NamedTuple):
    rows: np.ndarray
    steps: int
    moves: np.ndarray | int = _STAY
    slots: np.ndarray | int = ANY_RIVAL
    """Each is a column of `Knowledge.rivals`."""


class Knowledge:
    """All that the search has learnt. A lead is the label's logit less a rival's."""

    def __init__(self, count: int, classes: int) -> None:
        # For each example and each of its rivals, the likeliest first.
        pairs = count, min(_RIVALS, classes - 1)
        self.rivals, self.spent = np.zeros((2, *pairs), np.int32)
        self.clean_lead, self.lead = np.full((2, *pairs), np.inf, np.float32)
        # For each example. Gains are shares of the lead that had been removed before them.
        self.best_lead = np.full(count, np.inf, np.float32)
        self.is_flat = np.ones(count, bool)
        self.fell_after = np.full(count, -1, np.int32)
        self.removed_by_queries = np.zeros(count, np.float32)
        self.largest_gain = np.zeros((count, 2), np.float32)  # On a first trial, and on a repeat.
        self.gains, self.tries = np.zeros((2, count, len(MOVES)), np.float32)
        self.query_goal = np.full(count, np.nan, np.float32)
        self.query_rounds = np.zeros(count, np.int32)
        # The round under way.
        self.pending = np.zeros(count, bool)
        self.move, self.slot = np.zeros((2, count), np.int32)
        self.stage, self.steps, self.trial_rounds = (np.zeros((), np.int32) for _ in range(3))
        self.round = np.full((), -1, np.int32)

    def removed(self, rows: np.ndarray) -> np.ndarray:
        """The most of any lead that gradient steps have removed."""
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self.clean_lead[rows] - self.lead[rows]).max(axis=1)

    def shortfall(self, rows: np.ndarray) -> np.ndarray:
        """For each pair: the lead that is left, over the most that has been removed."""
        removed = self.removed(rows)[:, None]
        # Nothing was aimed at a rival that was not screened, so it is taken to gain as others did.
        left = np.where(self.spent[rows] > 0, np.inf, self.clean_lead[rows] - removed)
        return _ratio(np.maximum(np.minimum(left, self.lead[rows]), 0), removed)


class Schedule:
    def __init__(
        self, y: np.ndarray, classes: int, seed: int, may_query: np.ndarray, cost: int
    ) -> None:
        """`cost` is the model's multiplications for one example."""
        self.known = Knowledge(len(y), classes)
        self._y, self._seed, self._may_query, self._cost = y, seed, may_query, cost

    @property
    def stage(self) -> str:
        return STAGES[self.known.stage]

    def next_round(self, rows: np.ndarray, patience: int) -> tuple[int, int, Round] | None:
        """For these survivors: its stage, its number there, and the round; or None at the end."""
        known = self.known
        for stage in range(known.stage, len(STAGES) if len(rows) else 0):
            index = int(known.round) + 1 if stage == known.stage else 0
            planned = getattr(self, f"_{STAGES[stage]}")(rows, index, patience)
            if planned is not None and len(planned.rows):
                return stage, index, planned
        return None

    def begin(self, stage: int, index: int, planned: Round) -> None:
        known, rows = self.known, planned.rows
        known.stage[...], known.round[...], known.steps[...] = stage, index, planned.steps
        known.pending[rows], known.move[rows], known.slot[rows] = True, planned.moves, planned.slots
        known.trial_rounds += self.stage == "try"

    def learn_from_gradients(self, rows: np.ndarray, leads: np.ndarray, flat: np.ndarray) -> None:
        """`leads` has the least that was seen over each class."""
        known = self.known
        if self.stage == "measure":
            others = np.where(np.arange(leads.shape[1]) == self._y[rows, None], np.nan, leads)
            known.rivals[rows] = np.argsort(others, kind="stable")[:, : known.rivals.shape[1]]
            known.clean_lead[rows] = np.take_along_axis(leads, known.rivals[rows], 1)
        aimed = rows[known.slot[rows] != ANY_RIVAL]
        pairs, moves = (aimed, known.slot[aimed]), (aimed, known.move[aimed])
        before, removed = known.lead[pairs], known.removed(aimed)
        seen = np.take_along_axis(leads, known.rivals[rows], 1)
        known.lead[rows] = np.minimum(known.lead[rows], seen)
        known.is_flat[rows] &= flat
        if self.stage == "try":
            gain = np.minimum(_ratio(before - known.lead[pairs], removed), 1)
            # Any move gains on a pair's first trial, which so says little of the move.
            is_repeat = known.spent[pairs] >= _TRIAL_STEPS
            np.maximum.at(known.largest_gain, (aimed, is_repeat.astype(int)), gain)
            known.gains[moves] += gain * is_repeat
            known.tries[moves] += is_repeat
        known.spent[pairs] += known.steps

    def learn_from_queries(self, rows: np.ndarray, lead: np.ndarray) -> None:
        known = self.known
        gain = np.nan_to_num(known.best_lead[rows] - lead)
        known.removed_by_queries[rows] += gain
        fresh = np.isnan(known.query_goal[rows])
        known.query_goal[rows[fresh]] = _QUERY_GOAL * known.best_lead[rows[fresh]]
        met = lead < known.query_goal[rows]
        known.query_goal[rows[met]] = _QUERY_GOAL * lead[met]
        known.query_rounds[rows[met]] = 2 * (known.round + 2)

    def finish(self, rows: np.ndarray, lead: np.ndarray, broken: np.ndarray) -> None:
        """End these rows' trials. `lead` is at the best point that each has had."""
        known = self.known
        known.pending[rows], known.best_lead[rows] = False, lead
        known.fell_after[rows[broken]] = known.trial_rounds

    def share_done(self, survivors: int, patience: int) -> float:
        """Roughly, in steps. A find moves the end away, and so does a sign of masking."""
        known, size = self.known, _round_size(survivors)
        screening = known.rivals.shape[1] * _SCREENING_STEPS * survivors
        end = self._last_round(max(survivors, 1), patience)
        left = known.pending.sum() * known.steps
        if self.stage in ("probe", "query"):
            rounds = self._query_rounds(np.flatnonzero(known.fell_after < 0)) - known.round - 1
            left += np.maximum(rounds, 0).sum() * _QUERIES_PER_ROUND
        elif self.stage != "try":
            left += max(screening - known.spent.sum(), 0)
        left += max(end - int(known.trial_rounds), 0) * size * _TRIAL_STEPS
        done = known.spent.sum() + (known.stage > 0) * _OPENING_STEPS * len(self._y)
        return float(done / max(done + left, 1))

    def _measure(self, rows: np.ndarray, index: int, patience: int) -> Round | None:
        return None if index else Round(rows, 1)

    def _open(self, rows: np.ndarray, index: int, patience: int) -> Round | None:
        return None if index else Round(rows, _OPENING_STEPS, _OPEN)

    def _screen(self, rows: np.ndarray, slot: int, patience: int) -> Round | None:
        known = self.known
        if slot == known.rivals.shape[1]:
            return None
        is_near = known.clean_lead[rows, slot] <= _WORTH_SCREENING * known.removed(rows)
        return Round(rows[is_near], _SCREENING_STEPS, _SCREEN, slot)

    def _try(self, rows: np.ndarray, index: int, patience: int) -> Round | None:
        known, rounds = self.known, int(self.known.trial_rounds)
        if rounds >= self._last_round(len(rows), patience):
            return None
        trials, shortfall = known.spent[rows] / _TRIAL_STEPS, known.shortfall(rows)
        ranks = shortfall * np.maximum(trials, _SCREENING_STEPS / _TRIAL_STEPS) ** _WEARINESS
        size = min(_round_size(len(rows)), len(rows))
        if rounds * size * _TRIAL_STEPS * self._cost > _FREE_WORK:
            first, repeat = known.largest_gain.max(axis=0)
            reach = _LEAST_REACH + _REACH_PER_GAIN * repeat + first * (trials < 1)
            ranks[np.maximum(ranks, shortfall) > reach] = np.inf
        rank, slots = ranks.min(axis=1), ranks.argmin(axis=1)
        chosen = np.argsort(rank, kind="stable")[:size]
        chosen = chosen[np.isfinite(rank[chosen])]
        moves = self._varied_moves(rounds)[rows[chosen]]
        return Round(rows[chosen], _TRIAL_STEPS, moves, slots[chosen])

    def _last_round(self, survivors: int, patience: int) -> int:
        """When trials will end, unless they find more. One stray find among many does not count."""
        size, trials = _round_size(survivors), max(_ROUND_SHARE * survivors, _FEWEST_TRIALS)
        wait = math.ceil(patience * min(trials / min(size, survivors), 1))
        finds = np.sort(self.known.fell_after[self.known.fell_after > 0])[::-1]
        last_find = finds[int(_STRAY_SHARE * survivors) :].max(initial=0)
        return min(int(last_find) + wait, _MOST_PATIENCE * patience)

    def _varied_moves(self, rounds: int) -> np.ndarray:
        """A move for each example, likelier the more that it has gained on this model."""
        gains, tries = (a[:, _VARIED].sum(axis=0) for a in (self.known.gains, self.known.tries))
        # Each starts with one trial's worth of the mean, so that none is dropped untried.
        mean = (gains + gains.sum() / max(tries.sum(), 1) + 1e-9) / (tries + 1)
        chances = _EVEN_SHARE / len(_VARIED) + (1 - _EVEN_SHARE) * mean / mean.sum()
        draws = np.random.default_rng([self._seed, rounds])
        return draws.choice(_VARIED, len(self._y), p=chances / chances.sum())

    def _probe(self, rows: np.ndarray, index: int, patience: int) -> Round | None:
        """From the example that is nearest to falling to the one that gradients moved least."""
        rows = rows[self._may_query[rows]]
        ranked = rows[np.argsort(self.known.shortfall(rows).min(axis=1), kind="stable")]
        free = _FREE_WORK // (_QUERIES_PER_ROUND * self._cost)
        count = min(max(free, _round_size(len(rows)) // 4), _MOST_PROBES, len(rows))
        places = np.linspace(0, 1, int(count)) * (len(rows) - 1)
        return None if index else Round(ranked[places.round().astype(int)], _QUERIES_PER_ROUND)

    def _query(self, rows: np.ndarray, index: int, patience: int) -> Round | None:
        return Round(rows[self._query_rounds(rows) > index], _QUERIES_PER_ROUND)

    def _query_rounds(self, rows: np.ndarray) -> np.ndarray:
        """Where gradients are of no use, queries get all that AutoAttack would give them."""
        known, most = self.known, MOST_QUERIES // _QUERIES_PER_ROUND
        gain = _ratio(known.removed_by_queries, known.removed(np.arange(len(self._y))))
        has_broken = known.query_rounds[known.fell_after >= 0].any()
        is_suspect = has_broken or (gain > _SUSPICIOUS_GAIN).any()
        is_common = (gain > 1).sum() > _COMMON * np.isfinite(known.query_goal).sum()
        least = np.where(gain[rows] > 1, most if is_common else _ROUNDS_IF_MISLED, is_suspect)
        rounds = np.where(known.is_flat[rows], most, np.clip(known.query_rounds[rows], least, most))
        return rounds * self._may_query[rows]


def _round_size(survivors: int) -> int:
    wanted = math.ceil(_ROUND_SHARE * survivors)
    return round_up(wanted, _ROUND_MULTIPLE * (1 if wanted <= _ROUND_MULTIPLE else 2))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Nothing out of nothing is 0, and anything else out of nothing is huge."""
    with np.errstate(all="ignore"):
        return np.minimum(np.nan_to_num(part / whole), 1e30)
