"""Figures and pages for people to look at."""

from jaxrobust.report.comparison import compare
from jaxrobust.report.curves import training_curves
from jaxrobust.report.page import audit_report
from jaxrobust.report.pictures import example_figure, save_figure
from jaxrobust.report.rendering import Report

__all__ = ["Report", "audit_report", "compare", "example_figure", "save_figure", "training_curves"]
