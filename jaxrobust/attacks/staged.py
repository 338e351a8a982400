"""Attacks made of several runs, each needed only by the examples that the earlier ones left."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Attack, Problem
from jaxrobust.core.rows import where_rows
from jaxrobust.core.shapes import Counts, Inputs, Scalar
from jaxrobust.threats import Threat


class Stage(NamedTuple):
    """`attack`, run `runs` times with `Problem.run` counting from 0."""

    name: str
    attack: Attack
    runs: int = 1


class _Outcome(NamedTuple):
    x: Array
    done: Array
    queries: Array


class StagedAttack(Attack):
    """An attack of several runs, which defines `stages` in place of `search`.

    `run_attack` gathers the survivors between runs, so that broken examples cost nothing.
    """

    @abstractmethod
    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        """The stages, in order, for a model with that many classes."""

    def candidates(self, threat: Threat, classes: int, *, targeted: bool) -> int:
        return sum(stage.runs for stage in self.stages(threat, classes, targeted=targeted))

    def search(self, problem: Problem) -> tuple[Inputs, Counts]:
        """Under jit rows cannot be gathered, so the ones that are done are masked instead."""
        x, logits = problem.x, problem.model(problem.x)

        def run(attack: Attack, index: Array, so_far: _Outcome) -> _Outcome:
            candidate, spent = attack.search(replace(problem, run=index))
            candidate = problem.feasible(candidate)
            done = problem.holds_at(candidate)
            outcome = _Outcome(candidate, done, so_far.queries + spent)
            return where_rows(so_far.done, so_far, outcome)

        outcome = _Outcome(x, problem.holds_at(x), jnp.zeros(len(x), jnp.int32))
        targeted = problem.target is not None
        for stage in self.stages(problem.threat, logits.shape[1], targeted=targeted):
            outcome = lax.fori_loop(0, stage.runs, partial(run, stage.attack), outcome)
        return outcome.x, outcome.queries


def likely_rival(problem: Problem, targets: int, place: Scalar | int) -> Array:
    """A wrong class to aim for: place 0 has the highest clean logit, and so on round `targets`."""
    others = losses.split_logits(problem.model(problem.x), problem.y)[1]
    return jax.lax.top_k(others, targets)[1][:, place % targets]
