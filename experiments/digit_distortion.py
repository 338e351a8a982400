"""Claims B to E: which digits, networks and regularisers take the most distortion to fool?"""

from dataclasses import asdict

import numpy as np
from matplotlib.figure import Figure
from study import THREAT, VARIANTS, Study, run, spread

import jaxrobust as jrb

ARCHITECTURES, ALL_VARIANTS = ("fc", "cnn"), (*VARIANTS, "robust")
MEASURES = {"l1_per_pixel": "L1 / 784", "l2_per_pixel": "L2 / 784"}


def measure(study: Study, architecture: str, variant: str, seed: int):
    net, (x, y) = study.network(architecture, variant, seed), study.train_set
    per_digit = study.pick(1, 100 if architecture == "fc" else 50)
    rows = np.concatenate([np.flatnonzero(y == digit)[:per_digit] for digit in range(10)])
    nearest = jrb.run_attack(net, x[rows], y[rows], jrb.L2(), jrb.attacks.FirstSuccess())
    digits = jrb.metrics.class_distortion(x[rows], y[rows], nearest)
    # The two headline networks face the whole test split, and their variants its start.
    attacked = [a[: 10_000 if variant in ("plain", "robust") else 1000] for a in study.test_set]
    pgd = jrb.run_attack(net, *attacked, THREAT, jrb.attacks.PGD(study.pick(5, 50)))
    return {
        "digits": [asdict(summary) for summary in digits.values()],
        "train_accuracy": jrb.accuracy(net, x, y),
        "test_accuracy": jrb.accuracy(net, *study.test_set),
        "robust_accuracy": pgd.robust_accuracy,
        "attacked": len(pgd.success),
    }


def per_digit(runs, measure: str) -> np.ndarray:
    """Mean distortion, (seeds, digits); infinite where an attack failed."""
    means = np.array([[digit["mean"][measure] for digit in run["digits"]] for run in runs], float)
    return np.nan_to_num(means, nan=np.inf)


def summarise(runs):
    accuracies = "train_accuracy", "test_accuracy", "robust_accuracy"
    return {
        **{name: spread([run[name] for run in runs]) for name in accuracies},
        **{name: spread(per_digit(runs, name).mean(axis=1)) for name in ("l1", "l2")},
        "attacked": runs[0]["attacked"],
        "failures": sum(digit["failures"] for run in runs for digit in run["digits"]),
        "fragile_first": {m: per_digit(runs, m).mean(axis=0).argsort() for m in MEASURES},
    }


def judge(networks) -> dict[str, bool]:
    """Each claim, with the criterion that docs/study.md states."""

    def orders(variant):
        return [o for a in ARCHITECTURES for o in networks[a][variant]["fragile_first"].values()]

    def mean(architecture, variant, figure):
        return networks[architecture][variant][figure]["mean"]

    gains = [
        mean(architecture, variant, "l2") / mean(architecture, "plain", "l2")
        for architecture in ARCHITECTURES
        for variant in list(VARIANTS)[1:]
    ]
    return {
        "B, 1 and 9 fragile": all({1, 9} <= set(order[:3]) for order in orders("plain")),
        "B, 0 and 2 robust": all({0, 2} <= set(order[-3:]) for order in orders("plain")),
        "C": all(
            mean("cnn", "plain", f) > mean("fc", "plain", f) for f in ("l2", "robust_accuracy")
        ),
        "D, helps": all(gain > 1 for gain in gains),
        "D, but little": all(gain < 1.25 for gain in gains),
        "E, FC keeps 97.6%": mean("fc", "robust", "test_accuracy") >= 0.976,
        "E, CNN keeps 99.8%": mean("cnn", "robust", "test_accuracy") >= 0.998,
        "E, 9 stays easiest": all(order[0] == 9 for order in orders("robust")),
    }


def draw(runs) -> Figure:
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.subplots(2, 2, sharey="row")
    for row, (measure, label) in zip(axes, MEASURES.items(), strict=True):
        for axis, architecture in zip(row, ARCHITECTURES, strict=True):
            for index, variant in enumerate(ALL_VARIANTS):
                values = per_digit(runs[architecture][variant], measure)
                values[np.isinf(values)] = np.nan
                mean, position = values.mean(axis=0), np.arange(10) + 0.16 * (index - 2)
                extent = np.abs([mean - values.min(axis=0), values.max(axis=0) - mean])
                axis.bar(position, mean, 0.16, yerr=extent, label=variant)
            title = f"{architecture.upper()}, seeds: {len(values)}"
            axis.set(xticks=range(10), xlabel="digit", title=title)
        row[0].set_ylabel(f"mean distortion, {label}")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def experiment(study: Study):
    def all_seeds(*network):
        name = " ".join(("distortion", *network))
        return [
            study.step(f"{name} {s}", measure, study, *network, s) for s in study.seeds(network[0])
        ]

    runs = {a: {variant: all_seeds(a, variant) for variant in ALL_VARIANTS} for a in ARCHITECTURES}
    networks = {a: {variant: summarise(r) for variant, r in runs[a].items()} for a in runs}
    claims = judge(networks)
    study.save(
        "digit_distortion", {"claims": claims, "networks": networks, "runs": runs}, draw(runs)
    )
    return claims


if __name__ == "__main__":
    run(experiment)
