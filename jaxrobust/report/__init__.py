"""Figures and pages for people to look at."""

from jaxrobust.report.page import Report, audit_report
from jaxrobust.report.pictures import example_figure, save_figure

__all__ = ["Report", "audit_report", "example_figure", "save_figure"]
