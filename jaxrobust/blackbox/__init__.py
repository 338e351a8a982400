"""Attacks on a teacher that can only be queried: any function from a NumPy batch to outputs."""

from jaxrobust.blackbox.decision import decision_attack
from jaxrobust.blackbox.log import LoggedQueries, read_log
from jaxrobust.blackbox.mimic import model_mimic, transfer_attack
from jaxrobust.blackbox.published import Published
from jaxrobust.blackbox.results import DecisionResult, Diagnostics, QueryResult, TeacherError
from jaxrobust.blackbox.shared import Shared
from jaxrobust.blackbox.square import square_attack
from jaxrobust.blackbox.transfer import Transfer
from jaxrobust.errors import Interrupted

__all__ = [
    "DecisionResult",
    "Diagnostics",
    "Interrupted",
    "LoggedQueries",
    "Published",
    "QueryResult",
    "Shared",
    "TeacherError",
    "Transfer",
    "decision_attack",
    "model_mimic",
    "read_log",
    "square_attack",
    "transfer_attack",
]
