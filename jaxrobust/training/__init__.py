"""Standard and robust training of NNX modules."""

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
    "FastAdversarial",
    "Objective",
    "Recipe",
    "RobustLogistic",
    "SaddlePoint",
    "Standard",
    "TrainState",
    "train",
    "train_step",
]
