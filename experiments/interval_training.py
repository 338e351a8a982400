"""How much of the test split does interval-bound training certify at L-infinity 0.1?"""

from flax import nnx
from study import THREAT, Study, run

import jaxrobust as jrb


def measure(study: Study):
    start = jrb.nets.CNN(channels=(8, 16), rngs=nnx.Rngs(0))
    # Training at a little more than the eps to be certified generalises better.
    objective = jrb.training.IntervalBound(jrb.Linf(0.12))
    net = study.train(
        "cnn interval",
        start,
        objective,
        epochs=10,
        ramp_epochs=study.pick(1, 4),
        learning_rate=3e-3,
    )
    return {
        "clean_accuracy": jrb.accuracy(net, *study.test_set),
        "certified_by_intervals": jrb.certify.bounds(
            net, *study.test_set, THREAT, "ibp"
        ).certified_accuracy,
    }


def experiment(study: Study):
    study.save("interval_training", study.step("interval training", measure, study))


if __name__ == "__main__":
    run(experiment)
