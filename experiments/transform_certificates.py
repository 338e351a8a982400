"""Certified accuracy under each transformation, for plain and augmented training of FC."""

import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from study import Study, run

import jaxrobust as jrb
from jaxrobust import transforms as tf

TRANSFORMS = {
    "rotation 20": tf.Rotation(20),
    "translation 2": tf.Translation(2),
    "scale 0.2": tf.Scale(0.2),
    "brightness 0.3": tf.Brightness(0.3),
    "contrast 0.5": tf.Contrast(0.5),
    "gamma 0.5": tf.Gamma(0.5),
    "blur 2": tf.Blur(2),
    "noise 0.25": tf.GaussianNoise(0.25),
    "rotation + brightness": tf.Compose(tf.Rotation(20), tf.Brightness(0.3)),
    "scale + blur": tf.Compose(tf.Scale(0.2), tf.Blur(2)),
}


def measure(study: Study, name: str, training: str, risks):
    transform, (x, y) = TRANSFORMS[name], (part[: study.pick(4, 200)] for part in study.test_set)
    if training == "plain":
        net = study.network("fc")
    else:
        start = jrb.nets.FC(rngs=nnx.Rngs(0))
        net = study.train(f"fc {name}", start, epochs=5, augment=transform)
    c = jrb.certify.monte_carlo(net, x, transform, study.pick(100, 2000), batch_size=512)
    has_grid = not isinstance(transform, tf.GaussianNoise)
    return {
        "accuracy": jrb.accuracy(net, x, y),
        "clopper_pearson": c.certified_accuracy(y, risks),
        "cc_cert": [np.mean((c.prediction == y) & (c.cc_cert_estimate < risk)) for risk in risks],
        "grid": jrb.certify.empirical_robust_accuracy(net, x, y, transform) if has_grid else None,
    }


def draw(results, risks) -> Figure:
    figure = Figure(figsize=(13, 6), layout="constrained")
    axes = figure.subplots(2, 5, sharex=True, sharey=True)
    for axis, (name, trainings) in zip(axes.flat, results.items(), strict=True):
        for (training, found), colour in zip(trainings.items(), ("C0", "C1"), strict=True):
            curves = {
                "Clopper-Pearson": (found["clopper_pearson"], "-"),
                "CC-Cert estimate": (found["cc_cert"], "--"),
                "grid": ([found["grid"]] * len(risks), ":"),
            }
            for label, (values, style) in curves.items():
                percent = 100 * np.array(values, float)
                axis.plot(risks, percent, style, color=colour, label=f"{training}: {label}")
        axis.set(title=name, xscale="log", ylim=(0, 102))
    figure.supxlabel("risk r")
    figure.supylabel("correct, with a bound below r (%)")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


def experiment(study: Study):
    risks = study.pick([0.1, 0.5], [0.004, 0.006, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
    results = {
        name: {
            training: study.step(
                f"certify {name} {training}", measure, study, name, training, risks
            )
            for training in ("plain", "augmented")
        }
        for name in TRANSFORMS
    }
    study.save("transform_certificates", {"risks": risks, "results": results}, draw(results, risks))


if __name__ == "__main__":
    run(experiment)
