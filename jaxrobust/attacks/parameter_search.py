"""A search of a few parameters, whose loss has too many peaks for gradients."""

import itertools
import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.stats import qmc

from jaxrobust import losses
from jaxrobust.attacks.base import Attack, Problem
from jaxrobust.attacks.pgd import Best
from jaxrobust.attacks.staged import Stage, StagedAttack
from jaxrobust.core.rows import fold_keys, where_rows
from jaxrobust.core.shapes import Counts, Inputs
from jaxrobust.errors import check_counts
from jaxrobust.threats import Threat

_SPREAD, _REFINING = 32, 16
# A refining step's length falls between these shares of the distance between a run's points.
_FIRST_STEP, _LAST_STEP = 0.7, 0.1
# With more parameters than this, the corners of their ranges would crowd out the rest.
_MOST_FOR_CORNERS = 6


@dataclass(frozen=True)
class ParameterSearch(StagedAttack):
    """For a transformation: try parameters all over their ranges, and refine the worst found.

    Gradients do badly here, since the loss has many peaks (Engstrom et al., arXiv:1712.02779). So
    each run tries 32 points, at first the ends of the ranges and then a Sobol sequence, and takes
    16 random steps from the best of them. It stops at success.

    Args:
        runs: With no attack named, `run_attack` takes 4 for one parameter, and twice as many for
            each further one, up to 32.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> r = jrb.run_attack(model, [[0.55], [0.9]], [1, 1], jrb.transforms.Brightness(0.1))
        >>> print(r.success, r.parameters[0])
        [ True False] [-0.1]
    """

    needs_gradients: ClassVar[bool] = False

    runs: int = 16

    def __post_init__(self) -> None:
        check_counts(runs=self.runs)

    def check(self, threat: Threat, *, targeted: bool) -> None:
        threat.variant("ParameterSearch", transformation=None)

    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        return [Stage("Parameter search", _Run(self.runs), self.runs)]


class _State(NamedTuple):
    step: Array
    best: Best
    queries: Array


@dataclass(frozen=True)
class _Run(Attack):
    needs_gradients: ClassVar[bool] = False

    runs: int

    def search(self, problem: Problem) -> tuple[Inputs, Counts]:
        """The problem is in shares of each range."""
        x, score = problem.x, problem.objective(losses.margin)
        points = jnp.asarray(_points(x.shape[1], self.runs))[problem.run]
        keys, spacing = fold_keys(problem.keys, problem.run), _SPREAD ** (-1 / x.shape[1])
        shape = _REFINING, x.shape[1]
        moves = jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32), out_axes=1)(keys)
        moves *= np.float32(spacing * np.geomspace(_FIRST_STEP, _LAST_STEP, _REFINING))[
            :, None, None
        ]

        def step(state: _State) -> _State:
            index, best, queries = state
            nearby = jnp.clip(best.x + moves[jnp.maximum(index - _SPREAD, 0)], 0, 1)
            trial = jnp.where(index < _SPREAD, points[jnp.minimum(index, _SPREAD - 1)], nearby)
            kept = where_rows(best.success, best, best.update(trial, *score(trial)))
            return _State(index + 1, kept, queries + ~best.success)

        def unfinished(state: _State) -> Array:
            return (state.step < _SPREAD + _REFINING) & ~state.best.success.all()

        start = _State(jnp.int32(0), Best.none(x), jnp.zeros(len(x), jnp.int32))
        end = lax.while_loop(unfinished, step, start)
        return end.best.x, end.queries


@cache
def _points(dimensions: int, runs: int) -> np.ndarray:
    ends = [(0.0, 1.0)] * dimensions
    corners = list(itertools.product(*ends)) if dimensions <= _MOST_FOR_CORNERS else []
    evenly = qmc.Sobol(dimensions, scramble=False).random_base2(
        math.ceil(math.log2(runs * _SPREAD))
    )
    # The sequence starts at a corner.
    points = np.array([*corners, *evenly[bool(corners) :]], np.float32)
    return points[: runs * _SPREAD].reshape(runs, _SPREAD, dimensions)
