"""Narrow the intervals of branches, by checked bounds.

Only points whose lead is under some ceiling matter, so two of these also drop the others.
"""

import numpy as np

from jaxrobust.bounds.activations import Relu
from jaxrobust.bounds.ascent import Schedule, Splits
from jaxrobust.bounds.check import Checked
from jaxrobust.bounds.problem import Block, Domain, Problem, Rows
from jaxrobust.bounds.solver import INNER, ONE_PASS, Solver, columns, domain_columns

# Against the rounding of a quotient.
_OUTWARDS = 2.0**-40


def shrunk_box(domain: Domain, checked: Checked, ceiling: float) -> Domain:
    """Round the part of the box where the linear bound is under the ceiling."""
    (lower, upper), slopes = domain[:2], checked.on_input
    room = np.maximum(ceiling - checked.in_box, 0) / np.abs(slopes) + _OUTWARDS
    return domain._replace(
        input_lower=np.where(slopes < 0, np.fmax(lower, upper - room), lower),
        input_upper=np.where(slopes > 0, np.fmin(upper, lower + room), upper),
    )


def every_block(solver: Solver, domain: Domain) -> np.ndarray:
    """For each branch's own box, in place. Returns which branches are empty."""
    problem = solver.problem
    is_empty = problem.region.misses(domain.input_lower, domain.input_upper)
    blocks = zip(solver.before_each_block, problem.blocks, problem.weights.blocks, strict=True)
    for earlier, block, (own, *_) in blocks:
        ends = [end[: own.start] for end in domain[2:]] if own.start else earlier.problem.whole[2:]
        known = Domain(domain.input_lower, domain.input_upper, *ends)
        is_empty |= _block(earlier, block, domain.lower[own], domain.upper[own], known, ONE_PASS)
    return is_empty


def last_block(solver: Solver, leads: Rows, domain: Domain, ceiling: float) -> None:
    """In place, for a branch for each of the `leads` (Kotha et al., arXiv:2302.01404).

    Each lead becomes one more neuron, which its own branch splits at the ceiling.
    """
    problem, last, count = solver.problem, solver.problem.blocks[-1], len(leads.offset)
    lower, upper = np.add(problem.region.ends(leads.on_input), leads.offset)
    lower, upper, unused = lower - leads.slack, upper + leads.slack, np.zeros((3, count, 1))
    wider = Problem(problem.region, (*problem.blocks, Block(leads, Relu(*unused), lower, upper)))
    lowers, uppers = (end[:, None].repeat(count, axis=1) for end in (lower, upper))
    np.fill_diagonal(uppers, np.clip(ceiling, lower, upper))
    known = domain._replace(
        lower=np.vstack([domain.lower, lowers]), upper=np.vstack([domain.upper, uppers])
    )
    ones = np.ones((1, count), np.float32)
    splits = Splits(problem.neurons + np.arange(count)[None], -ones, np.float32(ceiling) * ones)
    ends = (end[-len(last.lower) :] for end in domain[2:])
    _block(Solver(wider, solver.allowance), last, next(ends), next(ends), known, INNER, splits)


def _block(
    solver: Solver,
    block: Block,
    lower: np.ndarray,
    upper: np.ndarray,
    known: Domain,
    schedule: Schedule,
    splits: Splits | None = None,
) -> np.ndarray:
    """Narrow its open intervals in place, by what is `known`. Returns which branches are empty."""
    neurons, branches = np.nonzero(block.activation.is_open(lower, upper))
    for start in range(0, len(neurons), count := solver.width // 2):
        place = neurons[start : start + count], branches[start : start + count]
        rows, owners = np.tile(place, 2)
        signs = np.repeat([1.0, -1.0], len(place[0]))
        own = domain_columns(known, owners), splits and columns(splits, owners)
        least, negated = solver.lowest(block.rows, rows, signs, schedule, *own).reshape(2, -1)
        lower[place] = np.maximum(lower[place], least)
        upper[place] = np.minimum(upper[place], -negated)
    is_empty = np.asarray((lower > upper).any(axis=0))
    # An empty branch may have any intervals, so long as they stay inside the problem's own.
    np.minimum(lower, block.upper[:, None], out=lower)
    np.maximum(upper, lower, out=upper)
    return is_empty
