"""Certificates: claims of robustness that hold, with a stated chance of error."""

from jaxrobust.certify import cc_cert, statistics
from jaxrobust.certify.fixed_sample import RiskCertificate, monte_carlo
from jaxrobust.certify.grid import empirical_robust_accuracy
from jaxrobust.certify.sequential_test import SequentialCertificate, sequential
from jaxrobust.certify.smoothed import SmoothingCertificate, smoothed_predict, smoothing

__all__ = [
    "RiskCertificate",
    "SequentialCertificate",
    "SmoothingCertificate",
    "cc_cert",
    "empirical_robust_accuracy",
    "monte_carlo",
    "sequential",
    "smoothed_predict",
    "smoothing",
    "statistics",
]
