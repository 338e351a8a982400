"""Flax NNX classifiers, which a checkpoint can rebuild."""

from jaxrobust.nets.certifiable import CertifiableCNN
from jaxrobust.nets.classifiers import CNN, FC, Classifier, LogisticRegression
from jaxrobust.nets.residual import PreActResNet, WideResNet

ARCHITECTURES: dict[str, type[Classifier]] = {
    "logistic": LogisticRegression,
    "fc": FC,
    "cnn": CNN,
    "certifiable": CertifiableCNN,
    "preact-resnet": PreActResNet,
    "wide-resnet": WideResNet,
}

__all__ = [
    "ARCHITECTURES",
    "CNN",
    "FC",
    "CertifiableCNN",
    "Classifier",
    "LogisticRegression",
    "PreActResNet",
    "WideResNet",
]
