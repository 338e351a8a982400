"""The built-in networks as PyTorch modules with the same weights."""

from types import SimpleNamespace

import numpy as np
import torch
from pyautoattack import AutoAttack

import jaxrobust as jrb


class _FlattenChannelsLast(torch.nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def _layer(source, **options):
    kernel, bias = (torch.tensor(np.array(p[...])) for p in (source.kernel, source.bias))
    if kernel.ndim == 2:
        layer, weight = torch.nn.Linear(*kernel.shape), kernel.T
    else:
        layer, weight = (
            torch.nn.Conv2d(*kernel.shape[2:], len(kernel), **options),
            kernel.permute(3, 2, 0, 1),
        )
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def to_torch(net):
    """An FC or CNN for NCHW input, channels last in memory, which is PyTorch's faster layout."""
    relu, flatten = torch.nn.ReLU(), _FlattenChannelsLast()
    if isinstance(net, jrb.nets.CNN):
        layers = [_layer(net.conv1), torch.nn.MaxPool2d(2), relu, _layer(net.conv2), relu]
        layers += [flatten, _layer(net.hidden), relu]
    else:
        layers = [flatten, *(part for dense in net.hidden for part in (_layer(dense), relu))]
    return _frozen(*layers, _layer(net.output))


def reference_to_torch(weights):
    def layer(name, **options):
        source = SimpleNamespace(kernel=weights[f"{name}.kernel"], bias=weights[f"{name}.bias"])
        return _layer(source, **options)

    relu, convs = torch.nn.ReLU(), [layer(name, stride=2, padding=1) for name in ("conv1", "conv2")]
    return _frozen(
        convs[0],
        relu,
        convs[1],
        relu,
        _FlattenChannelsLast(),
        layer("dense1"),
        relu,
        layer("dense2"),
    )


def _frozen(*layers):
    module = torch.nn.Sequential(*layers).eval().requires_grad_(False)
    return module.to(memory_format=torch.channels_last)


def to_tensors(x, y):
    images = torch.tensor(x).permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
    return images, torch.tensor(y).long()


def autoattack_survivors(module, x, y, threat):
    images, labels = to_tensors(x, y)
    attack = AutoAttack(module, norm=type(threat).__name__, eps=float(threat.eps), seed=0)
    _, predicted = attack.run_standard_evaluation(images.contiguous(), labels)
    return int((predicted == labels).sum())
