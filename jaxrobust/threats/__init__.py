"""Threat models: where an attacker may move an input."""

from jaxrobust.threats.base import Threat
from jaxrobust.threats.checks import check_finite_eps, check_inputs, check_threat, is_in_box
from jaxrobust.threats.l0 import L0
from jaxrobust.threats.lp import L1, L2, NORMS, Linf
from jaxrobust.threats.patch import Patch
from jaxrobust.threats.sparse import SparseThreat
from jaxrobust.threats.units import Parameters, Units

BUILT_IN = *NORMS.values(), L0, Patch
"""Each is known to grow with eps, which a user's own need not."""
