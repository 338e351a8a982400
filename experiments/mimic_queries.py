"""What queries buy: targets fooled given scores, and distance given only labels."""

import numpy as np
from matplotlib.figure import Figure
from scipy import special
from study import Study, run

import jaxrobust as jrb

# Each teacher's eps and surrogate. Sturdier teachers get a larger eps, so that curves can rise.
TEACHERS = {
    "plain FC": (0.1, "plain CNN"),
    "plain CNN": (0.15, "plain FC"),
    "robust FC": (0.2, "robust CNN"),
    "robust CNN": (0.25, "robust FC"),
}
FROM_THE_ZOO = {
    "cifar_resnet20": (4 / 255, "cifar_cnn_a_adv"),
    "cifar_cnn_a_mix": (8 / 255, "cifar_cnn_a_adv"),
}
WITH_SCORES = "Mimic", "Mimic, with a surrogate", "Mimic, top 3 to two decimals", "Square"
ONE_SHOT, WITH_LABELS = "Transfer from the surrogate", ("Decision attack", "With a surrogate")


def network(study: Study, name: str):
    if name.startswith("cifar"):
        return jrb.load_model(study.zoo / f"{name}.onnx")
    variant, architecture = name.split()
    return jrb.as_model(study.network(architecture.lower(), variant))


def images(study: Study, name: str):
    """Targets, their labels, and hold-out inputs."""
    count = study.pick(4, 50)
    if name.startswith("cifar"):
        x, y = jrb.load_data(study.zoo / "cifar200.npz")
        return x[:count], y[:count], x[-2 * count :]
    return *(part[:count] for part in study.test_set), study.train_set[0][: 6 * count]


def as_a_service(model):
    def answer(x):
        rows = special.softmax(jrb.predict(model, x), axis=1)
        return [{k: round(row[k], 2) for k in np.argsort(-row)[:3]} for row in rows]

    return answer


def success(study: Study, name: str, method: str, eps: float, surrogate: str):
    (x, y, holdout), teacher = images(study, name), network(study, name)
    problem, budget = (x, y, jrb.Linf(eps)), study.pick(4, 200)
    surrogates = network(study, surrogate) if "surrogate" in method else None
    if method == "Square":
        result = jrb.blackbox.square_attack(teacher, *problem, budget + len(holdout) // len(x))
    elif method == ONE_SHOT:
        result = jrb.blackbox.transfer_attack(teacher, *problem, surrogates=surrogates)
    else:
        teacher = as_a_service(teacher) if "top 3" in method else teacher
        quick = study.pick(jrb.blackbox.Shared(train_steps=2), None)
        options = {"surrogates": surrogates, "method": quick, "num_classes": 10}
        result = jrb.model_mimic(teacher, *problem, holdout, budget, **options)
    spent = np.where(result.success, result.queries, np.inf)[result.attacked]
    queries = np.arange(2, max(result.queries.max(), 2) + 1)
    return {
        "queries": queries + result.holdout_queries / len(x),
        "values": [100 * np.mean(spent <= limit) for limit in queries],
    }


def distance(study: Study, name: str, method: str, eps: float, surrogate: str):
    (x, y, _), budget = images(study, name), study.pick(12, 1000)
    surrogates = network(study, surrogate) if "surrogate" in method else None
    teacher = network(study, name)
    result = jrb.blackbox.decision_attack(teacher, x, y, jrb.L2(), budget, surrogates=surrogates)
    queries = np.unique(np.geomspace(10, budget, 40).round().astype(int))
    medians = [np.median(result.distance_after(limit)[result.attacked]) for limit in queries]
    return {"queries": queries, "values": medians}


def draw(results, label: str, top: float | None) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    axes = figure.subplots(2, -(-len(results) // 2), sharex=True, squeeze=False)
    for axis, (title, curves) in zip(axes.flat, results.items(), strict=False):
        for method, curve in curves.items():
            style = "D" if method == ONE_SHOT else "-"
            axis.plot(curve["queries"], np.array(curve["values"], float), style, label=method)
        axis.set(title=title, xscale="log", ylim=(0, top))
    figure.supxlabel("queries per target, its share of any hold-out queries included")
    figure.supylabel(label)
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def experiment(study: Study):
    teachers = dict(list(TEACHERS.items())[: study.pick(2, None)])
    teachers |= FROM_THE_ZOO if study.zoo else {}

    def curves(measure, name, methods):
        return {
            method: study.step(f"{name} {method}", measure, study, name, method, *teachers[name])
            for method in methods
        }

    fooled = {
        f"{name}, eps {eps:.3g}": curves(success, name, (*WITH_SCORES, ONE_SHOT))
        for name, (eps, _) in teachers.items()
    }
    study.save("mimic_queries", fooled, draw(fooled, "correct targets fooled (%)", 100))
    nearest = {name: curves(distance, name, WITH_LABELS) for name in teachers}
    study.save("decision_queries", nearest, draw(nearest, "median L2 distance", None))


if __name__ == "__main__":
    run(experiment)
