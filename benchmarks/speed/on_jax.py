"""The contenders that run on JAX.

Each returns its settings to choose from, as {description: (run, survivors)}: `run()` is timed,
and `survivors(its result)` is the share of test images that are still classified correctly.
"""

import jax
import numpy as np
import optax
import workloads as w
from flax import linen
from toys import reference_network

import jaxrobust as jrb

THREAT, PGD = jrb.Linf(w.EPS), jrb.attacks.PGD(w.STEPS, step_size=w.STEP_SIZE)


class StockCnn(linen.Module):
    """The built-in CNN as a user would write it."""

    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(32, (3, 3), padding="VALID", name="conv1")(x))
        x = linen.max_pool(x, (2, 2), (2, 2))
        x = linen.relu(linen.Conv(64, (3, 3), padding="VALID", name="conv2")(x))
        x = linen.relu(linen.Dense(128, name="hidden")(x.reshape(len(x), -1)))
        return linen.Dense(10, name="output")(x)


def model_of(folder, network):
    if network == "flax":
        params = {}
        for name, weight in w.weights(folder, network).items():
            params.setdefault(name.split(".")[0], {})[name.split(".")[1]] = weight
        return jrb.as_model(StockCnn(), params)
    if network == "reference":
        return jrb.as_model(reference_network, w.weights(folder, network))
    return jrb.load_model(folder / f"{network}.{'onnx' if network == 'resnet' else 'safetensors'}")


def jaxrobust(folder, task, network, **options):
    x, y = w.data(folder, network, "test", w.images(network))
    if task == "train":
        net, objective = (
            jrb.load_net(folder / f"{network}.safetensors"),
            jrb.training.SaddlePoint(THREAT),
        )
        examples = w.data(folder, network, "train", w.training_images(network))
        options |= {
            "epochs": 1,
            "batch_size": w.TRAIN_BATCH,
            "optimizer": optax.adam(w.LEARNING_RATE),
        }
        return {
            "defaults": (
                lambda: jrb.train(net, *examples, objective, **options),
                lambda net: jrb.run_attack(net, x, y, THREAT, PGD).robust_accuracy,
            )
        }
    model, attack = model_of(folder, network), PGD if task == "pgd" else jrb.attacks.AutoAttack()
    return {
        "defaults": (
            lambda: jrb.run_attack(model, x, y, THREAT, attack, **options),
            lambda result: result.robust_accuracy,
        )
    }


def jaxrobust_bfloat16(folder, task, network):
    return jaxrobust(folder, task, network, bfloat16=True)


def audit(folder, task, network):
    model, examples = model_of(folder, network), w.data(folder, network, "test", w.images(network))
    return {"defaults": (lambda: jrb.audit(model, *examples, THREAT), lambda a: a.bracket[1])}


def foolbox_jax(folder, task, network):
    """On stock Flax layers, without our faster gradients, and with the model jitted."""
    import foolbox

    ours = model_of(folder, network.replace("cnn", "flax"))
    model = jrb.Model(ours.apply.fn, ours.params)
    x, y = w.data(folder, network, "test", w.images(network))
    peer = foolbox.JAXModel(jax.jit(lambda x: model(x)), (0, 1), data_format="channels_last")
    attack = foolbox.attacks.LinfPGD(abs_stepsize=w.STEP_SIZE, steps=w.STEPS)

    def in_batches(size):
        batches = [
            jax.device_put((x[i : i + size], y[i : i + size])) for i in range(0, len(x), size)
        ]
        return (
            lambda: np.concatenate([attack(peer, *batch, epsilons=w.EPS)[1] for batch in batches]),
            lambda x_adv: jrb.accuracy(model, x_adv, y),
        )

    return {f"batch {size}": in_batches(size) for size in w.batch_sizes(network)}


CONTENDERS = {
    "jaxrobust": jaxrobust,
    "bfloat16": jaxrobust_bfloat16,
    "audit": audit,
    "foolbox-jax": foolbox_jax,
}
