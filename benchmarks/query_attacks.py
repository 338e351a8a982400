"""Model Mimic, with its defaults, against Square on the best of four schedules."""

import time
from pathlib import Path

import numpy as np
import tyro
from networks import NETWORKS, images_for
from sklearn.ensemble import RandomForestClassifier
from teachers import Teacher, targets

import jaxrobust as jrb

CASES = {
    "resnet": ("cifar_resnet20", jrb.Linf(4 / 255)),
    "cnn": ("cnn", jrb.Linf(0.15)),
    "fc": ("fc", jrb.Linf(0.1)),
    "cifar_adv": ("cifar_cnn_a_adv", jrb.Linf(8 / 255)),
    "cifar_mix": ("cifar_cnn_a_mix", jrb.Linf(8 / 255)),
    "sigmoid": ("cifar_sigmoid", jrb.Linf(8 / 255)),
    "mnist_adv": ("mnist_cnn_a_adv", jrb.Linf(0.35)),
    "trades": ("mnist_trades", jrb.Linf(0.35)),
    "mlp": ("mnist_mlp_5x100", jrb.Linf(0.08)),
    "cifar_mix_l2": ("cifar_cnn_a_mix", jrb.L2(1)),
    "mlp_l2": ("mnist_mlp_5x100", jrb.L2(1.5)),
    "forest": ("forest", jrb.Linf(0.01)),
}
SEEDS, SHARES = range(3), (0.8, 0.3, 0.1, 0.03)


def load(name, folder, study):
    """The model, images to take targets from, and hold-out images."""
    if name.startswith("cifar"):
        x, y = jrb.load_data(folder / "zoo" / "cifar200.npz")
        return jrb.load_model(folder / "zoo" / f"{name}.onnx"), x[:100], y[:100], x[100:]
    train_x, train_y = jrb.load_data("mnist-sample", "train")
    if name in NETWORKS:
        model = jrb.load_model(folder / "zoo" / f"{name}.onnx")
        return model, *images_for(name, folder), train_x[:300]
    if name == "forest":
        model = RandomForestClassifier(50, random_state=0)
        model.fit(train_x[300:].reshape(-1, 784), train_y[300:])
    else:
        model = jrb.as_model(jrb.load_net(study / f"{name}-plain-0.safetensors"))
    return model, *jrb.load_data("mnist-sample"), train_x[:300]


def fooled(results, queries):
    """For each seed. The start of a long run is the run that a smaller budget would give."""
    return np.array([np.mean(r.success & (r.queries <= queries)) for r in results])


def mimic(model, x, y, threat, holdout, budgets):
    results, seconds = [], []
    for seed in SEEDS:
        teacher, start = Teacher(model), time.perf_counter()
        results.append(jrb.model_mimic(teacher, x, y, threat, holdout, max(budgets), seed))
        seconds.append(round(time.perf_counter() - start - teacher.seconds))
        assert results[-1].total_queries == teacher.rows
    for budget in budgets:
        yield f"{budget} queries: {fooled(results, budget).mean():.1%} {fooled(results, budget)}"
    yield f"seconds, without the teacher's: {seconds}"


def square(model, x, y, threat, holdout, budgets):
    extra = len(holdout) // len(x)
    problem = Teacher(model), x, y, threat, max(budgets) + extra
    results = {
        share: [jrb.blackbox.square_attack(*problem, seed, initial_share=share) for seed in SEEDS]
        for share in SHARES
    }
    for budget in budgets:
        rates = {share: fooled(runs, budget + extra).mean() for share, runs in results.items()}
        best = max(rates, key=rates.get)
        yield f"{budget} queries: {rates[best]:.1%}, from a share of {best}"


def pgd(model, x, y, threat, holdout, budgets):
    if isinstance(model, jrb.Model):
        yield f"{jrb.run_attack(model, x, y, threat).success.mean():.0%}"


CONTENDERS = {"mimic": mimic, "square": square, "pgd": pgd}


def main(
    folder: tyro.conf.Positional[Path],
    study: Path = Path("runs/full/models"),
    cases: tuple[str, ...] = tuple(CASES),
    contenders: tuple[str, ...] = tuple(CONTENDERS),
    queries: tuple[int, ...] = (100, 1000),
):
    """`folder` is laid out as for zoo.py, and `study` holds the MNIST study's networks."""
    for case in cases:
        name, threat = CASES[case]
        model, x, y, holdout = load(name, folder, study)
        problem = model, *targets(model, x, y), threat, holdout, queries
        for contender in contenders:
            for line in CONTENDERS[contender](*problem):
                print(f"{case}, {contender}: {line}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
