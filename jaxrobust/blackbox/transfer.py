"""One query for each target: an example made on other models, in a way that carries over."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks import Problem
from jaxrobust.attacks.base import value_and_gradient
from jaxrobust.attacks.square import channel_axis
from jaxrobust.blackbox.groups import Group, groups
from jaxrobust.blackbox.guides import ensemble
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.slopes import SharedStudent
from jaxrobust.blackbox.student import Start, expected
from jaxrobust.core.rows import fold_keys
from jaxrobust.errors import InputError, check_count, check_positive
from jaxrobust.models import Model
from jaxrobust.threats import L2
from jaxrobust.training import LogitMatching

_TRAIN_STEPS = 500
# All steps together are this many times eps long, so that the early ones can be undone.
_PATH = 4.0


@jax.tree_util.register_static
@dataclass(frozen=True)
class Transfer:
    """Attack the mean logits of the surrogates, and send the result.

    Steps follow a running sum of gradients (Dong et al., arXiv:1710.06081), and each gradient is
    taken on a randomly varied input (Xie et al., arXiv:1803.06978). Both keep an example from
    resting on what only the surrogate has. A student is distilled first, and joins them, if there
    are hold-out inputs or no surrogates.

    Args:
        steps: Gradient steps.
        momentum: The factor by which earlier gradients fade at each step.
        variation: An image is scaled and shifted by up to this share of its size. Other inputs get
            noise of this many times the perturbation.
    """

    steps: int = 30
    momentum: float = 0.9
    variation: float = 0.05

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_positive("momentum", self.momentum, zero=True)
        check_positive("variation", self.variation, zero=True)
        if self.momentum > 1 or self.variation >= 1:
            raise InputError("momentum must be at most 1, and variation below 1")

    def run(self, ledger: Ledger, start: Start) -> None:
        """Called by `model_mimic`."""
        models = start.surrogates
        if len(start.holdout.x) or start.net is not None or not models:
            student = SharedStudent(ledger, start, LogitMatching(), 0)
            student.learn(_TRAIN_STEPS)
            models = (student.model, *models)
        for group in groups(ledger):
            x = self.candidates(group, group.rows, models)
            ledger.ask(group.rows, x, partial(expected, ensemble(models), ledger))

    def candidates(self, group: Group, rows: np.ndarray, models: Sequence[Model]) -> np.ndarray:
        """Also the first queries of `Shared`, if there are surrogates."""
        return group.propose(_climb, rows, ensemble(models), self)


def _climb(problem: Problem, best: Array, settings: Transfer) -> Array:
    x, threat, score = problem.x, problem.threat, problem.objective(losses.log_odds)

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x_adv, heading = state
        vary = partial(_varied, problem, fold_keys(problem.keys, index), settings.variation)
        gradient = value_and_gradient(lambda point: score(vary(point)), x_adv)[2]
        heading = settings.momentum * heading + L2().unit(gradient)
        length = threat.eps * min(_PATH / settings.steps, 1.0)
        return threat.ascend(x_adv, x, heading, length), heading

    return lax.fori_loop(0, settings.steps, step, (x, jnp.zeros_like(x)))[0]


def _varied(problem: Problem, keys: Array, variation: float, x: Array) -> Array:
    if x.ndim == 2:
        noise = problem.threat.sample(keys, problem.x) - problem.x
        return problem.threat.clip(x + variation * noise)
    channels = [channel_axis(x) % x.ndim - 1] if x.ndim > 3 else []
    axes = [axis for axis in range(x.ndim - 1) if axis not in channels]
    sides = jnp.array([x.shape[axis + 1] for axis in axes])

    def move(key: Array, image: Array) -> Array:
        growth, shift = variation * jax.random.uniform(key, (2, len(axes)), minval=-1.0)
        offset = (shift - growth) * sides / 2
        return jax.image.scale_and_translate(image, image.shape, axes, 1 + growth, offset, "linear")

    return problem.threat.clip(jax.vmap(move)(keys, x))
