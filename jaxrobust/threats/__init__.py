"""Threat models: where an attacker may move an input."""

from jaxrobust.threats.base import Threat
from jaxrobust.threats.checks import check_finite_eps, check_inputs
from jaxrobust.threats.lp import L1, L2, NORMS, Linf

__all__ = ["L1", "L2", "NORMS", "Linf", "Threat", "check_finite_eps", "check_inputs"]
