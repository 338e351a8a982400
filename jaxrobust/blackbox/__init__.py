"""Attacks on a teacher that can only be queried: any function from a NumPy batch to outputs."""

from jaxrobust.blackbox.baselines import square_attack, transfer_attack
from jaxrobust.blackbox.mimic import model_mimic
from jaxrobust.blackbox.published import Published
from jaxrobust.blackbox.results import Diagnostics, QueryResult, TeacherError
from jaxrobust.blackbox.shared import Shared
from jaxrobust.errors import Interrupted

__all__ = [
    "Diagnostics",
    "Interrupted",
    "Published",
    "QueryResult",
    "Shared",
    "TeacherError",
    "model_mimic",
    "square_attack",
    "transfer_attack",
]
