"""The same calls for any number of devices and processes, for test_devices.py to compare."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from toys import affine, labels_of, linear, uniform

import jaxrobust as jrb


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 6, (3, 3), use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.output = nnx.Linear(24, 2, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.output(self.dropout(x.reshape(len(x), -1)))


def results(folder):
    x, model = uniform(37, 4, 4, 1), linear(uniform(16, 2, seed=1) - 0.5, [0, 0])
    y = np.where(np.arange(37) % 9 == 0, 1, labels_of(model, x))
    # A user's weights may be sharded already, on a mesh of the user's own.
    own = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("mine",)), jax.P("mine"))
    model = jrb.as_model(affine, (jax.device_put(model.params[0], own), model.params[1]))
    # Neither the data nor a batch divides evenly among the devices.
    options = {"epochs": 2, "batch_size": 10, "optimizer": optax.sgd(0.1, momentum=0.9)}
    objective = jrb.training.SaddlePoint(jrb.L2(0.3))
    net = jrb.train(Net(nnx.Rngs(0)), x, y, objective, checkpoint=folder / "net", **options)
    weights = jax.tree.leaves(nnx.state(net, nnx.Not(nnx.RngState)))
    threat, noise = jrb.Linf(np.linspace(0, 0.2, 37)), jrb.transforms.GaussianNoise(0.3)
    attack = jrb.run_attack(net, x, y, threat, jrb.attacks.PGD(5), seed=3, batch_size=6)
    audit = jrb.audit(model, x, y, threat, checkpoint=folder / "audit")
    sampled = jrb.certify.monte_carlo(model, x[:5], noise, samples=300)
    return {
        "weights": np.concatenate([np.ravel(weight) for weight in weights]),
        "success": attack.success,
        "x_adv": attack.x_adv,
        "stage": audit.stage,
        "margin": audit.margin,
        "failures": sampled.failures,
        "samples": jrb.certify.sequential(model, x[:5], noise, 0.2).samples,
    }


def shares():
    """The sizes of the batches that the model sees, and how many, for 32 rows in batches of 8."""
    seen = []

    def model(x):
        jax.debug.callback(lambda x: seen.append(len(x)), x)
        return x

    jrb.predict(model, uniform(32, 2), batch_size=8)
    seen = [rows for rows in seen if rows != 3]  # The check on the model takes three rows.
    return {"rows_seen": sorted(set(seen)), "batches": len(seen)}


def refusal():
    try:
        jrb.predict(lambda x: x, uniform(4, 2, seed=jax.process_index()))
    except jrb.InputError as error:
        return str(error)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
    folder = Path(f"process-{jax.process_index()}")
    np.savez(f"results-{jax.process_index()}.npz", **results(folder))
    written = sorted(path.name for path in folder.glob("*"))
    print(json.dumps({"written": written, "refusal": refusal(), **shares()}))
