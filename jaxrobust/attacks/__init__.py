"""Attacks. Each is called as `attack(model, x, y, threat, key=key, target=None)`."""

from jaxrobust.attacks.apgd import APGD
from jaxrobust.attacks.autoattack import AutoAttack
from jaxrobust.attacks.base import Attack, AttackResult, Problem
from jaxrobust.attacks.boundary import MinimumNormAttack
from jaxrobust.attacks.fab import FAB
from jaxrobust.attacks.first_success import FirstSuccess
from jaxrobust.attacks.fmn import FMN
from jaxrobust.attacks.lbfgs import LBFGS
from jaxrobust.attacks.pgd import FGSM, PGD, FastGradient, IterativeSign
from jaxrobust.attacks.square import Square
from jaxrobust.attacks.staged import Stage, StagedAttack

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "FMN",
    "LBFGS",
    "PGD",
    "Attack",
    "AttackResult",
    "AutoAttack",
    "FastGradient",
    "FirstSuccess",
    "IterativeSign",
    "MinimumNormAttack",
    "Problem",
    "Square",
    "Stage",
    "StagedAttack",
]
