"""How much of the test split does interval-bound training certify at L-infinity 0.1?"""

from flax import nnx
from study import THREAT, Study, run

import jaxrobust as jrb


class StridedCNN(nnx.Module):
    """Strides in place of pooling make each step several times cheaper than the built-in CNN's."""

    def __init__(self, rngs: nnx.Rngs):
        self.conv1, self.conv2 = (
            nnx.Conv(1, 16, (4, 4), 2, rngs=rngs),
            nnx.Conv(16, 32, (4, 4), 2, rngs=rngs),
        )
        self.hidden, self.output = (
            nnx.Linear(7 * 7 * 32, 128, rngs=rngs),
            nnx.Linear(128, 10, rngs=rngs),
        )

    def __call__(self, x):
        x = nnx.relu(self.conv2(nnx.relu(self.conv1(x - 0.5))))
        return self.output(nnx.relu(self.hidden(x.reshape(len(x), -1))))


def measure(study: Study):
    # Training at more than the eps to be certified generalises better.
    objective, start = jrb.training.IntervalBound(jrb.Linf(0.15)), StridedCNN(nnx.Rngs(0))
    net = study.train("strided interval", start, objective, epochs=18, ramp_epochs=study.pick(1, 8))
    return {
        "clean_accuracy": jrb.accuracy(net, *study.test_set),
        **{
            f"certified_by_{method}": jrb.certify.bounds(
                net, *study.test_set, THREAT, method
            ).certified_accuracy
            for method in ("ibp", "alpha-crown")
        },
    }


def experiment(study: Study):
    study.save("interval_training", study.step("interval training", measure, study))


if __name__ == "__main__":
    run(experiment)
