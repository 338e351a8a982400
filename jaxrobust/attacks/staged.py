"""Attacks made of several runs, each needed only by the examples that the earlier ones left."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.arrays import where_rows
from jaxrobust.attacks.base import Attack, Problem
from jaxrobust.threats import Threat


class Stage(NamedTuple):
    """`attack`, run `runs` times with `Problem.run` counting from 0."""

    name: str
    attack: Attack
    runs: int = 1


class StagedAttack(Attack):
    """`run_attack` gathers the survivors between runs, so that broken examples cost nothing."""

    @abstractmethod
    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]: ...

    def search(self, problem: Problem) -> tuple[Array, Array]:
        x, logits = problem.x, problem.model(problem.x)

        def run(attack: Attack, index: Array, state: tuple[Array, Array, Array]) -> tuple:
            _, done, queries = state
            candidate, spent = attack.search(replace(problem, run=index))
            candidate = problem.feasible(candidate)
            found = candidate, problem.achieved(problem.model(candidate)), queries + spent
            return where_rows(done, state, found)

        state = x, problem.achieved(logits), jnp.zeros(len(x), jnp.int32)
        for stage in self.stages(
            problem.threat, logits.shape[1], targeted=problem.target is not None
        ):
            state = lax.fori_loop(0, stage.runs, partial(run, stage.attack), state)
        return state[0], state[2]


def likely_rival(problem: Problem, targets: int) -> Array:
    """The wrong class that this run aims for: run 0 takes the highest clean logit, and so on."""
    others = losses.split_logits(problem.model(problem.x), problem.y)[1]
    return jax.lax.top_k(others, targets)[1][:, problem.run % targets]
