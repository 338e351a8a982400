"""`jaxrobust certify`."""

from typing import Any

import numpy as np

from jaxrobust import certify
from jaxrobust.auditing import audit
from jaxrobust.cli import common, inputs, options
from jaxrobust.errors import InputError, check_positive
from jaxrobust.models import by_position, smoothed
from jaxrobust.runtime import predict, run_attack
from jaxrobust.threats import L2


def run(command: options.Certify) -> None:
    transform: Any = common.parse_transform(command.transform)
    if (transform is None) == (command.sigma is None):
        raise InputError("give either --transform, such as rotation=10, or --sigma for smoothing")
    if transform is None and (command.risk is not None or command.sequential):
        raise InputError("--risk and --sequential do not apply to smoothing")
    if command.worst_case and transform is None:
        raise InputError("--worst-case needs --transform; for smoothing, give --radius")
    if command.radius is not None and command.sigma is None:
        raise InputError("--radius needs --sigma")
    if command.radius is not None:
        check_positive("--radius", command.radius)
    if command.worst_case:
        transform.dimensions()  # It refuses before any work, if it has no parameters.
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
    rows, caveat = common.arrays_of(result) | known, result.promise
    if command.worst_case:
        worst = run_attack(by_position(model), x, y, transform, seed=command.seed)
        figures["worst_case_accuracy"] = worst.robust_accuracy
        rows |= {"broken": worst.success, "worst_parameters": worst.parameters}
        caveat += " The worst case was searched for apart, and its accuracy is an upper bound."
    if command.radius is not None:
        noisy = smoothed(by_position(model), result.sigma, alpha=result.input_alpha)
        ball = L2(command.radius, None)  # The certificate's ball has no box either.
        attacked = audit(noisy, x, y, ball, command.seed, prove=False)
        figures |= {"radius": command.radius, "unbroken_accuracy": attacked.bracket[1]}
        figures["certified_accuracy"] = result.certified_accuracy(y, command.radius)
        rows["broken"] = ~attacked.undecided
        caveat += " Unbroken accuracy is from attacks on it, and is an upper bound."
    summary = {"examples": len(x), "accuracy": float(np.mean(result.prediction == y)), **figures}
    summary |= {"distribution": result.distribution, "alpha": result.alpha}
    summary["simultaneous"] = result.simultaneous
    common.finish_evaluation(command, summary, rows, caveat, labelled)
