"""What is timed: the weights, data and settings that every contender gets."""

import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / part) for part in ("benchmarks", "tests", "tests/data/onnx")]

EPS, STEP_SIZE, STEPS = 0.1, 0.01, 20
# Robust training: `SaddlePoint`'s default attack, and Adam.
TRAIN_STEPS, TRAIN_STEP_SIZE, TRAIN_BATCH, LEARNING_RATE = 4, 0.05, 128, 1e-3

_PGD_PEERS = "torchattacks", "foolbox-torch", "art"
CONTENDERS = {
    "pgd-fc": ("jaxrobust", *_PGD_PEERS, "foolbox-jax"),
    "pgd-cnn": ("jaxrobust", *_PGD_PEERS, "foolbox-jax"),
    "pgd-flax": ("jaxrobust", *_PGD_PEERS, "foolbox-jax"),
    "pgd-resnet": ("jaxrobust", *_PGD_PEERS),
    "train-fc": ("jaxrobust", *_PGD_PEERS),
    "train-cnn": ("jaxrobust", *_PGD_PEERS),
    "autoattack-reference": ("jaxrobust", "audit", "pyautoattack"),
}


def training_images(network):
    return TRAIN_BATCH * (78 if network == "fc" else 20)


def images(network):
    return {"fc": 2000, "reference": 500}.get(network, 256)


def batch_sizes(network):
    """What each peer may choose from."""
    return (128, 500, 2000) if network == "fc" else (32, 128, 256)


def data(folder, network, split, count):
    arrays = np.load(folder / "digits.npz")
    x, y = arrays[f"x_{split}"][:count], arrays[f"y_{split}"][:count]
    if network == "resnet":
        x = np.pad(x, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, axis=3)
    return x, y


def weights(folder, network):
    """By layer, as `name.kernel` and `name.bias`. The stock Flax CNN has the built-in one's."""
    return dict(np.load(folder / f"{network.replace('flax', 'cnn')}.npz"))


def prepare(folder, networks, reference):
    """Train each network briefly, so that attacks have something to break."""
    import jax
    import safetensors.numpy
    from flax import nnx

    import jaxrobust as jrb

    (x, y), (x_test, y_test) = (jrb.load_data("mnist-sample", s) for s in ("train", "test"))
    np.savez(folder / "digits.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    for name in {"fc", "cnn"} & {network.replace("flax", "cnn") for network in networks}:
        path = folder / f"{name}.safetensors"
        start = jrb.nets.ARCHITECTURES[name](rngs=nnx.Rngs(0))
        net = jrb.train(start, x, y, epochs=2, checkpoint=path, resume=True)
        leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(net, nnx.Param)))
        named = {jax.tree_util.keystr(p, simple=True, separator="."): w for p, w in leaves}
        np.savez(folder / f"{name}.npz", **named)
    if "reference" in networks:
        np.savez(folder / "reference.npz", **safetensors.numpy.load_file(reference))
    if "resnet" in networks and not (folder / "resnet.onnx").exists():
        _prepare_resnet(folder)


def _prepare_resnet(folder):
    import torch
    from export import export, resnet
    from torch_nets import DEVICE, to_tensors

    torch.manual_seed(0)
    net = resnet((64, 128, 256, 512), 2, 10).to(DEVICE)
    optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE)
    images, labels = to_tensors(*data(folder, "resnet", "train", None))
    for x, y in zip(images.split(TRAIN_BATCH), labels.split(TRAIN_BATCH), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    net.cpu()
    np.savez(folder / "resnet.npz", **{name: w.numpy() for name, w in net.state_dict().items()})
    export(net, folder / "resnet.onnx", (3, 32, 32), dynamo=True, batch=None)
