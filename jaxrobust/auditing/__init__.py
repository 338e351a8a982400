"""Bracket true robust accuracy between the strongest attacks and sound certificates."""

from jaxrobust.auditing.pipeline import audit
from jaxrobust.auditing.result import VERDICTS, Audit, outwards
