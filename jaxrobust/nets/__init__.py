"""Flax NNX classifiers. The defaults are those of the MNIST study."""

from jaxrobust.nets.classifiers import ARCHITECTURES, CNN, FC, Classifier, LogisticRegression

__all__ = ["ARCHITECTURES", "CNN", "FC", "Classifier", "LogisticRegression"]
