"""Standard and robust training of NNX modules."""

from jaxrobust.training.loop import train
from jaxrobust.training.objectives import Objective, SaddlePoint, Standard
from jaxrobust.training.step import Recipe, TrainState, train_step

__all__ = ["Objective", "Recipe", "SaddlePoint", "Standard", "TrainState", "train", "train_step"]
