"""Image transformations: pure functions, and distributions over their parameters."""

from jaxrobust.transforms.distributions import (
    BY_NAME,
    Blur,
    Brightness,
    Compose,
    Contrast,
    Gamma,
    GaussianNoise,
    Rotation,
    Scale,
    Transform,
    Translation,
    checked_transform,
)
from jaxrobust.transforms.images import blur, brightness, contrast, gamma, rotate, scale, translate

__all__ = [
    "BY_NAME",
    "Blur",
    "Brightness",
    "Compose",
    "Contrast",
    "Gamma",
    "GaussianNoise",
    "Rotation",
    "Scale",
    "Transform",
    "Translation",
    "blur",
    "brightness",
    "checked_transform",
    "contrast",
    "gamma",
    "rotate",
    "scale",
    "translate",
]
