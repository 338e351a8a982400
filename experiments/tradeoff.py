"""What does robustness cost in accuracy as eps grows, with PGD, TRADES and fast training?"""

import numpy as np
from matplotlib.figure import Figure
from study import Study, run, spread

import jaxrobust as jrb
from jaxrobust.training import TRADES, FastAdversarial, SaddlePoint

METHODS = {"PGD": SaddlePoint, "TRADES": TRADES, "fast": FastAdversarial}
FIGURES = {"clean": "clean accuracy (%)", "robust": "accuracy under PGD-50 at that eps (%)"}


def measure(study: Study, method: str, eps: float, seed: int):
    plain, threat = study.network("fc", seed=seed), jrb.Linf(eps)
    name, objective = f"fc {method} {eps} {seed}", METHODS[method](threat)
    net = study.train(name, plain, objective, epochs=2, ramp_epochs=0.5, seed=seed)
    x, y = (part[:2000] for part in study.test_set)
    attacked = jrb.run_attack(net, x, y, threat, jrb.attacks.PGD(study.pick(5, 50)))
    return {"clean": jrb.accuracy(net, x, y), "robust": attacked.robust_accuracy}


def draw(results, radii) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axis, (name, label) in zip(figure.subplots(1, 2), FIGURES.items(), strict=True):
        for (method, points), marker in zip(results.items(), "os^", strict=True):
            mean, low, high = 100 * np.array([list(points[eps][name].values()) for eps in radii]).T
            axis.plot(radii, mean, marker=marker, label=method)
            axis.fill_between(radii, low, high, alpha=0.2)
        axis.set(xlabel="L-infinity eps in training", ylabel=label, xticks=radii)
    axis.legend(title="band: range of seeds")
    return figure


def experiment(study: Study):
    def point(method, eps):
        runs = [
            study.step(f"tradeoff {method} {eps} {seed}", measure, study, method, eps, seed)
            for seed in study.seeds("fc")
        ]
        return {name: spread([run[name] for run in runs]) for name in FIGURES}

    radii = study.pick((0.05, 0.1), (0.05, 0.1, 0.2, 0.3))
    results = {method: {eps: point(method, eps) for eps in radii} for method in METHODS}
    study.save("tradeoff", results, draw(results, radii))


if __name__ == "__main__":
    run(experiment)
