"""Standard and robust training of NNX modules."""

from jaxrobust.training.distillation import Distillation, LogitMatching, distill_step
from jaxrobust.training.interval import IntervalBound
from jaxrobust.training.loop import train
from jaxrobust.training.objectives import (
    TRADES,
    FastAdversarial,
    Objective,
    RobustLogistic,
    SaddlePoint,
    Standard,
)
from jaxrobust.training.step import Recipe, TrainState, train_step

__all__ = [
    "TRADES",
    "Distillation",
    "FastAdversarial",
    "IntervalBound",
    "LogitMatching",
    "Objective",
    "Recipe",
    "RobustLogistic",
    "SaddlePoint",
    "Standard",
    "TrainState",
    "distill_step",
    "train",
    "train_step",
]
