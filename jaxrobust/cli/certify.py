"""`jaxrobust certify`."""

from typing import Any

import numpy as np

from jaxrobust import certify
from jaxrobust.cli import common, inputs, options
from jaxrobust.errors import InputError
from jaxrobust.runtime import predict


def run(command: options.Certify) -> None:
    transform: Any = common.parse_transform(command.transform)
    if (transform is None) == (command.sigma is None):
        raise InputError("give either --transform, such as rotation=10, or --sigma for smoothing")
    if transform is None and (command.risk is not None or command.sequential):
        raise InputError("--risk and --sequential do not apply to smoothing")
    model = inputs.read_model(command)
    examples = inputs.read_examples(command, model)
    data, index = examples.data, examples.index
    x, labelled = data.x, data.y is not None
    y = predict(model, x).argmax(axis=1) if data.y is None else data.y
    settings = common.named(command, "alpha", "seed", "simultaneous")
    if command.samples is not None:
        settings["max_samples" if command.sequential else "samples"] = command.samples
    risk = 0.01 if command.risk is None else command.risk
    known = {"y": y, "index": index}
    result: Any
    with common.saving_finished_rows(command, known, labelled):
        if command.sigma is not None:
            result = certify.smoothing(model, x, command.sigma, **settings)
        elif command.sequential:
            result = certify.sequential(model, x, transform, risk, **settings)
        else:
            result = certify.monte_carlo(model, x, transform, risk=risk, **settings)
    if command.sigma is not None:
        figures = {
            "abstention_rate": float(np.mean(result.prediction < 0)),
            "median_radius": float(np.median(np.where(result.prediction == y, result.radius, 0))),
        }
    elif command.sequential:
        figures = {
            "risk": risk,
            "certified_accuracy": result.certified_accuracy(y),
            "refuted": int(result.refuted.sum()),
            "undecided": int(result.undecided.sum()),
            "mean_samples": float(result.samples.mean()),
        }
    else:
        figures = {"risk": risk, "certified_accuracy": result.certified_accuracy(y, risk)}
    summary = {"examples": len(x), "accuracy": float(np.mean(result.prediction == y)), **figures}
    summary |= {"distribution": result.distribution, "alpha": result.alpha}
    summary["simultaneous"] = result.simultaneous
    rows = common.arrays_of(result) | known
    common.finish_evaluation(command, summary, rows, result.promise, labelled)
