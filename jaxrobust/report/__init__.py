"""Figures for people to look at."""

from jaxrobust.report.pictures import example_figure, save_figure

__all__ = ["example_figure", "save_figure"]
