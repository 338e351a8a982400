"""How does robust logistic regression differ from L1 and L2 weight decay, on 3 against 7?"""

import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from study import Study, run

import jaxrobust as jrb
from jaxrobust.training import RobustLogistic

THREATS = {"Linf 0.1": jrb.Linf(0.1, None), "L2 1": jrb.L2(1, None), "L1 5": jrb.L1(5, None)}
MODELS = {
    "plain": {},
    "L1 decay 0.01": {"l1_decay": 0.01},
    "L2 decay 0.05": {"weight_decay": 0.05},
    **{f"robust {name}": {"objective": RobustLogistic(t)} for name, t in THREATS.items()},
}


def three_or_seven(x, y):
    pair = (y == 3) | (y == 7)
    return x[pair], (y[pair] == 7).astype(int)


def measure(study: Study, name: str):
    start = jrb.nets.LogisticRegression(num_classes=2, rngs=nnx.Rngs(0))
    data, (x, y) = three_or_seven(*study.train_set), three_or_seven(*study.test_set)
    net = study.train(
        f"logistic {name}", start, epochs=30, data=data, learning_rate=0.01, **MODELS[name]
    )
    w = np.asarray(net.output.kernel[...]).reshape(28, 28)
    accuracy = {"clean": jrb.accuracy(net, x, y)}
    for label, threat in THREATS.items():
        accuracy[label] = jrb.accuracy(net, jrb.linear.worst_case(w, x, y, threat), y)
    return {"accuracy": accuracy, "near_zero": np.mean(abs(w) < 0.01 * abs(w).max()), "weights": w}


def draw(results) -> Figure:
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    above, below = figure.subfigures(2, 1, height_ratios=(2, 3))
    images, bars = above.subplots(1, len(results)), below.subplots()
    for index, (axis, (name, result)) in enumerate(zip(images, results.items(), strict=True)):
        weights = np.array(result["weights"])
        drawn = axis.imshow(weights / abs(weights).max(), cmap="RdBu_r", vmin=-1, vmax=1)
        axis.set(title=name, xticks=[], yticks=[], xlabel=f"largest: {abs(weights).max():.2f}")
        heights = 100 * np.array(list(result["accuracy"].values()))
        drawn_bars = bars.bar(np.arange(4) + 0.14 * (index - 2.5), heights, 0.14, label=name)
        bars.bar_label(drawn_bars, fmt="%.0f", fontsize=8)
    above.colorbar(drawn, ax=images, label="weight / largest\n(red: a 7)", pad=0.01, shrink=0.8)
    bars.set_xticks(range(4), result["accuracy"])
    bars.set(xlabel="exact worst case, without a box", ylabel="test accuracy (%)", ylim=(0, 108))
    bars.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def experiment(study: Study):
    results = {name: study.step(f"logistic {name}", measure, study, name) for name in MODELS}
    study.save("robust_logistic", results, draw(results))


if __name__ == "__main__":
    run(experiment)
