"""Attacks. Each is called as `attack(model, x, y, threat, key=key, target=None)`."""

from jaxrobust.attacks.base import Attack, AttackResult, Problem
from jaxrobust.attacks.pgd import FGSM, PGD, FastGradient, IterativeSign

__all__ = ["FGSM", "PGD", "Attack", "AttackResult", "FastGradient", "IterativeSign", "Problem"]
