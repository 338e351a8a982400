"""Time per PGD step beside torchattacks, on the same weights and images."""

import numpy as np
import torchattacks
from flax import nnx
from peers import to_tensors, to_torch
from timing import alternate

import jaxrobust as jrb

STEPS, BATCH, EPS, STEP_SIZE = 40, 128, 0.1, 0.01


def compare(architecture):
    net = jrb.train(
        architecture(rngs=nnx.Rngs(0)), *jrb.load_data("mnist-sample", "train"), epochs=1
    )
    x, y = (part[:BATCH] for part in jrb.load_data("mnist-sample"))
    module, (images, labels) = to_torch(net), to_tensors(x, y)
    np.testing.assert_allclose(module(images), net(x), atol=1e-3)
    model, attack = jrb.as_model(net), jrb.attacks.PGD(STEPS, step_size=STEP_SIZE)
    peer = torchattacks.PGD(module, EPS, STEP_SIZE, STEPS)
    contenders = {
        "jaxrobust": lambda: jrb.run_attack(model, x, y, jrb.Linf(EPS), attack).success,
        "torchattacks": lambda: (module(peer(images, labels)).argmax(1) != labels).numpy(),
    }
    success = {name: run().mean() for name, run in contenders.items()}
    for name, seconds in alternate(contenders, rounds=9).items():
        step = 1000 * seconds / STEPS
        print(
            f"{architecture.__name__:4}{name:13}{step:6.2f} ms a step, breaks {success[name]:.1%}"
        )


if __name__ == "__main__":
    compare(jrb.nets.FC)
    compare(jrb.nets.CNN)
