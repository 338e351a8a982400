"""Claim A: how little does it take to turn a 9 into a 0 on FC, and by which method?"""

import numpy as np
from matplotlib.figure import Figure
from study import Study, run, spread

import jaxrobust as jrb

ATTACKS = {
    "sign steps": jrb.attacks.FirstSuccess(direction="sign"),
    "L2 steps": jrb.attacks.FirstSuccess(),
    "L-BFGS": jrb.attacks.LBFGS(),
    "FMN": jrb.attacks.FMN(),
}
LECTURE = {"iterative": 0.039, "L-BFGS": 0.041}


def measure(study: Study, seed: int):
    net, (x, y) = study.network("fc", seed=seed), study.test_set
    x = x[(y == 9) & (jrb.predict(net, x).argmax(axis=1) == 9)][:200]
    found = {}
    for name, attack in ATTACKS.items():
        result = jrb.run_attack(net, x, np.full(len(x), 9), jrb.L2(), attack, target=0)
        rms = jrb.metrics.distortion(x, result)["rms"]
        found[name] = {"rms": rms, "first": result.x_adv[0, ..., 0]}
    return {"first": x[0, ..., 0], "attacks": found}


def draw(first_run, rms) -> Figure:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(3, 2))
    axes, clean = left.subplots(2, 5, subplot_kw={"xticks": [], "yticks": []}), first_run["first"]
    axes[0, 0].imshow(clean, cmap="gray", vmin=0, vmax=1)
    axes[0, 0].set_title("the first nine", fontsize=9)
    axes[1, 0].remove()
    axes[1, 1].set_ylabel("difference")
    for (name, found), (above, below) in zip(first_run["attacks"].items(), axes.T[1:], strict=True):
        above.imshow(found["first"], cmap="gray", vmin=0, vmax=1)
        above.set_title(f"{name}\nRMS {rms[name][0][0]:.3f}", fontsize=9)
        drawn = below.imshow(np.subtract(found["first"], clean), cmap="RdBu_r", vmin=-0.3, vmax=0.3)
    left.colorbar(drawn, ax=axes[1, 1:], location="bottom", label="change per pixel", aspect=50)
    axis, pooled = right.subplots(), [np.concatenate(runs) for runs in rms.values()]
    labels = [f"{name}\n{np.isinf(v).sum()} failed" for name, v in zip(rms, pooled, strict=True)]
    axis.boxplot([values[np.isfinite(values)] for values in pooled], tick_labels=labels)
    axis.axhspan(*LECTURE.values(), color="tab:blue", alpha=0.3, label="the lecture's one nine")
    axis.set(ylabel="RMS distortion to reach class 0", title=f"{len(pooled[0])} attacks on nines")
    axis.legend(loc="upper right")
    return figure


def experiment(study: Study):
    runs = [study.step(f"nines {seed}", measure, study, seed) for seed in study.seeds("fc")]
    rms = {
        name: [
            np.array([np.inf if v is None else v for v in r["attacks"][name]["rms"]]) for r in runs
        ]
        for name in ATTACKS
    }
    results = {
        name: {
            "median_rms": spread([np.median(values) for values in seeds]),
            "5th_and_95th_percentile": np.percentile(
                np.concatenate(seeds), [5, 95], method="nearest"
            ),
            "failures": np.isinf(np.concatenate(seeds)).sum(),
        }
        for name, seeds in rms.items()
    }
    ranges = [results[name]["5th_and_95th_percentile"] for name in ("L2 steps", "L-BFGS")]
    typical = all(low <= v <= high for v, (low, high) in zip(LECTURE.values(), ranges, strict=True))
    study.save("nine_to_zero", {"attacks": results, "claims": {"A": typical}}, draw(runs[0], rms))
    return {"A": typical}


if __name__ == "__main__":
    run(experiment)
