"""The seven published networks that the audit and the verifier are measured on."""

from typing import NamedTuple


class Network(NamedTuple):
    data: str | None
    """A file of the zoo, or None for MNIST's test set."""
    images: int
    eps: dict[str, float]
    """In L2 and L1, about where pyautoattack breaks half."""


NETWORKS = {
    "mnist_cnn_a_adv": Network("mnist200.npz", 200, {"Linf": 0.3, "L2": 1.7, "L1": 7}),
    "cifar_cnn_a_adv": Network("cifar200.npz", 200, {"Linf": 2 / 255}),
    "cifar_cnn_a_mix": Network("cifar200.npz", 200, {"Linf": 2 / 255, "L2": 0.4, "L1": 4}),
    "cifar_sigmoid": Network("cifar200.npz", 200, {"Linf": 2 / 255}),
    "mnist_mlp_5x100": Network(None, 200, {"Linf": 0.026, "L2": 1, "L1": 6.5}),
    "mnist_trades": Network(None, 200, {"Linf": 0.3}),
    "cifar_resnet20": Network("cifar200.npz", 100, {"Linf": 1 / 255}),
}


def images_for(name, folder):
    import jaxrobust as jrb

    network = NETWORKS[name]
    source = folder / "zoo" / network.data if network.data else folder / "data" / "mnist"
    return [part[: network.images] for part in jrb.load_data(source, "test")]
