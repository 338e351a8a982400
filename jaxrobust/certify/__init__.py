"""Certificates: claims of robustness that hold, either always or with a stated confidence."""

from jaxrobust.certify import cc_cert, statistics
from jaxrobust.certify.deterministic import BoundCertificate, bounds
from jaxrobust.certify.fixed_sample import RiskCertificate, monte_carlo
from jaxrobust.certify.grid import empirical_robust_accuracy
from jaxrobust.certify.sequential_test import SequentialCertificate, sequential
from jaxrobust.certify.smoothed import SmoothingCertificate, smoothed_predict, smoothing

__all__ = [
    "BoundCertificate",
    "RiskCertificate",
    "SequentialCertificate",
    "SmoothingCertificate",
    "bounds",
    "cc_cert",
    "empirical_robust_accuracy",
    "monte_carlo",
    "sequential",
    "smoothed_predict",
    "smoothing",
    "statistics",
]
