"""Threat models: where an attacker may move an input."""

from jaxrobust.threats.base import Threat
from jaxrobust.threats.checks import check_finite_eps, check_inputs, check_threat, is_in_box
from jaxrobust.threats.lp import L1, L2, NORMS, Linf
from jaxrobust.threats.units import Units
