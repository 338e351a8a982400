"""Success against queries: Model Mimic with three students, Square, and a one-shot transfer."""

from functools import partial

import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from study import Study, run

import jaxrobust as jrb

# Sturdier teachers get a larger eps, so that every curve has room to rise.
TEACHERS = {
    ("fc", "plain"): 0.1,
    ("cnn", "plain"): 0.15,
    ("fc", "robust"): 0.2,
    ("cnn", "robust"): 0.25,
}
STUDENTS = {
    "Mimic, default student (dense 256-128)": lambda: None,
    "Mimic, dense 32": lambda: jrb.nets.FC(hidden=(32,), rngs=nnx.Rngs(0)),
    "Mimic, small CNN": lambda: jrb.nets.CNN(channels=(8, 8), hidden=32, rngs=nnx.Rngs(0)),
}
METHODS = *STUDENTS, "Square", "one-shot transfer"


def measure(study: Study, teacher_name: tuple[str, str], method: str):
    teacher = partial(jrb.predict, jrb.as_model(study.network(*teacher_name)))
    x, y = (part[: study.pick(4, 100)] for part in study.test_set)
    problem = teacher, x, y, jrb.Linf(TEACHERS[teacher_name])
    holdout, budget = study.train_set[0][: study.pick(12, 300)], study.pick(5, 300)
    if method == "Square":
        result = jrb.blackbox.square_attack(*problem, budget + len(holdout) // len(x))
    elif method in STUDENTS:
        quick = jrb.blackbox.Shared(train_steps=5)
        options = {"student": STUDENTS[method](), "method": study.pick(quick, None)}
        result = jrb.model_mimic(*problem, holdout, budget, **options)
    else:
        result = jrb.blackbox.transfer_attack(*problem, holdout)
    share = result.holdout_queries / len(x)
    spent = np.where(result.success, result.queries, np.inf)[result.attacked]
    queries = np.arange(2, result.queries.max() + 1)
    return {
        "fooled_rate": result.fooled_rate,
        "transferred_rate": result.transferred_rate,
        "median_queries": result.median_queries,
        "queries": queries + share,
        "fooled": [np.mean(spent <= limit) for limit in queries],
    }


def draw(results) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    axes = figure.subplots(2, 2, sharex=True, sharey=True)
    for axis, (title, curves) in zip(axes.flat, results.items(), strict=True):
        for method, curve in curves.items():
            style = "-" if len(curve["queries"]) > 1 else "D"
            axis.plot(curve["queries"], 100 * np.array(curve["fooled"]), style, label=method)
        axis.set(title=title, xscale="log", ylim=(0, 100))
    figure.supxlabel("queries per target, its share of the hold-out queries included")
    figure.supylabel("correctly classified targets fooled (%)")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def experiment(study: Study):
    results = {
        f"{teacher[1]} {teacher[0].upper()}, L-infinity {eps}": {
            method: study.step(
                f"mimic {' '.join(teacher)} {index}", measure, study, teacher, method
            )
            for index, method in enumerate(METHODS)
        }
        for teacher, eps in TEACHERS.items()
    }
    study.save("mimic_queries", results, draw(results))


if __name__ == "__main__":
    run(experiment)
