"""How often is each verdict wrong, when the true risk is known?

Failures are drawn with that probability. A failure has Z = 1 and a pass Z = 0.01, with d = 0.5,
as on a confident model. Each verdict is tested at the true risk, where it is most often wrong.
"""

import numpy as np
from matplotlib.figure import Figure
from study import Study, run

from jaxrobust.certify import cc_cert, statistics

ALPHA, SAMPLES, RISKS = 1e-3, 6000, (1e-4, 1e-3, 1e-2, 0.1)


def simulate(risk: float, runs: int):
    rng = np.random.default_rng(0)
    bounds = statistics.clopper_pearson(rng.binomial(SAMPLES, risk, runs), SAMPLES, ALPHA)

    horizon = max(SAMPLES, 8 * statistics.sequential_samples_needed(risk, ALPHA))
    stride, failures, wrong = (
        max(16, horizon // 400),
        np.zeros(runs, int),
        np.zeros((2, runs), bool),
    )
    for samples in range(stride, horizon, stride):
        failures += rng.binomial(stride, risk, runs)
        evidence = statistics.sequential_evidence(np.arange(failures.max() + 1), samples, risk)
        wrong |= (np.array(evidence) >= -np.log(ALPHA))[:, failures] & ~wrong.any(axis=0)

    # The estimate depends only on the batch with the most failures.
    worst = rng.binomial(100, risk, (runs, 10)).max(axis=1)
    batches = np.where(np.arange(100) < np.arange(worst.max() + 1)[:, None], 1.0, 0.01)
    estimates = np.array([cc_cert.estimate([batch], 0.5) for batch in batches])[worst]
    return {
        "Clopper-Pearson too low": np.mean(bounds < risk),
        "sequential certifies": wrong[0].mean(),
        "sequential refutes": wrong[1].mean(),
        "CC-Cert estimate too low": np.mean(estimates < risk),
    }


def draw(results) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axis = figure.subplots()
    for index, name in enumerate(results[RISKS[0]]):
        axis.bar(
            np.arange(4) + 0.2 * (index - 1.5), [r[name] for r in results.values()], 0.2, label=name
        )
    axis.axhline(ALPHA, color="black", linestyle="--", label="alpha")
    axis.set_xticks(range(4), map(str, RISKS))
    axis.set(
        xlabel="true risk", ylabel="share of runs (no bar: none)", yscale="log", ylim=(1e-5, 1)
    )
    figure.legend(loc="outside right upper")
    return figure


def experiment(study: Study):
    runs = study.pick(1000, 200_000)
    results = {risk: study.step(f"errors {risk}", simulate, risk, runs) for risk in RISKS}
    study.save("certificate_errors", results, draw(results))


if __name__ == "__main__":
    run(experiment)
