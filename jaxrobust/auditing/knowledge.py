"""What the search has learnt of each example. A lead is the label's logit less a rival's."""

import numpy as np

# Each rival costs a few gradients. The first are those that AutoAttack aims at.
RIVALS, LIKELIEST = 16, 9
SCREENING_STEPS, TRIAL_STEPS = 5, 20
# Shortfalls under this are all alike, or one pair in a dead end would get all the work.
NEAR_MISS = 0.1
# A lead that steps were aimed at may yet fall by this many times what they removed.
_HEADROOM = 2.0
# Whenever queries bring an example's lead down to this share, they go on for as long again.
_QUERY_GOAL = 0.92


class Knowledge:
    """Its arrays are all that it has, and change only in place, so that they can be saved."""

    def __init__(self, count: int, classes: int, moves: int) -> None:
        # For each example and each of its rivals.
        pairs = count, min(RIVALS, classes - 1)
        self.rivals, self.spent = np.zeros((2, *pairs), np.int32)
        self.clean_lead, self.lead = np.full((2, *pairs), np.inf, np.float32)
        # For each example. Gains are shares of the lead that had been removed before them.
        self.best_lead = np.full(count, np.inf, np.float32)
        self.is_flat = np.ones(count, bool)
        self.failed_checks = np.zeros(count, np.int32)
        self.fell_after = np.full(count, -1, np.int32)
        self.largest_gain = np.zeros((count, 2), np.float32)  # On a first trial, and on a repeat.
        self.gains, self.tries = np.zeros((2, count, moves), np.float32)
        self.removed_by_queries = np.zeros(count, np.float32)
        self.query_goal = np.full(count, np.nan, np.float32)
        self.query_rounds = np.zeros(count, np.int32)

    def removed(self, rows: np.ndarray) -> np.ndarray:
        """The most of any lead that gradient steps have removed."""
        return _difference(self.clean_lead[rows], self.lead[rows]).max(axis=1)

    def shortfall(self, rows: np.ndarray) -> np.ndarray:
        """For each pair: the lead that is left, over what has been removed."""
        clean, lead, most = self.clean_lead[rows], self.lead[rows], self.removed(rows)[:, None]
        own = ratio(np.maximum(lead, 0), np.minimum(most, _HEADROOM * _difference(clean, lead)))
        # A rival that was not screened is taken to gain as much as any other did.
        hoped = ratio(np.maximum(np.minimum(clean - most, lead), 0), most)
        return np.where(self.spent[rows] < SCREENING_STEPS, hoped, own)

    def choose_rivals(
        self, rows: np.ndarray, y: np.ndarray, clean: np.ndarray, leads: np.ndarray
    ) -> None:
        """The likeliest classes, and then those whose leads fell by the largest share."""
        is_label = np.arange(clean.shape[1]) == y[:, None]
        places = np.where(is_label, np.nan, clean).argsort(kind="stable").argsort()
        left = np.maximum(ratio(leads, _difference(clean, leads)), 0)
        order = np.where(is_label, np.nan, np.where(places < LIKELIEST, places - LIKELIEST, left))
        self.rivals[rows] = order.argsort(kind="stable")[:, : self.rivals.shape[1]]
        self.clean_lead[rows] = np.take_along_axis(clean, self.rivals[rows], 1)

    def see(self, rows: np.ndarray, leads: np.ndarray) -> None:
        """`leads` has the least that was seen over each class."""
        seen = np.take_along_axis(leads, self.rivals[rows], 1)
        self.lead[rows] = np.minimum(self.lead[rows], seen)

    def credit(
        self, rows: np.ndarray, slots: np.ndarray, moves: np.ndarray, leads: np.ndarray
    ) -> None:
        """Note what these trials gained, before their leads are seen."""
        after = leads[np.arange(len(rows)), self.rivals[rows, slots]]
        gain = np.clip(ratio(_difference(self.lead[rows, slots], after), self.removed(rows)), 0, 1)
        # Any move gains on a pair's first trial, which so says little of the move.
        is_repeat = self.spent[rows, slots] >= TRIAL_STEPS
        np.maximum.at(self.largest_gain, (rows, is_repeat.astype(int)), gain)
        left = ratio(np.maximum(after, 0), self.removed(rows))
        self.gains[rows, moves] += is_repeat * gain / (gain + left + NEAR_MISS)
        self.tries[rows, moves] += is_repeat

    def credit_queries(self, rows: np.ndarray, lead: np.ndarray, rounds: int) -> None:
        """Note where queries have brought these leads, in so many rounds."""
        before = self.best_lead[rows]
        self.removed_by_queries[rows] += _difference(before, lead)
        goal = np.where(
            np.isnan(self.query_goal[rows]), _QUERY_GOAL * before, self.query_goal[rows]
        )
        self.query_goal[rows] = np.where(lead < goal, _QUERY_GOAL * lead, goal)
        self.query_rounds[rows[lead < goal]] = 2 * (rounds + 1)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Nothing out of nothing is 0, and anything else out of nothing is huge."""
    with np.errstate(all="ignore"):
        return np.minimum(np.nan_to_num(part / whole), 1e30)


def _difference(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """0 where neither is known."""
    with np.errstate(invalid="ignore"):
        return np.clip(np.nan_to_num(before - after), 0, 1e30)
