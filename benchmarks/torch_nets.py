"""The benchmarks' networks as PyTorch modules with the same weights. This imports no JAX."""

import safetensors.numpy
import torch
from pyautoattack import AutoAttack
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

# Tiny gradients are otherwise very slow on a CPU. XLA flushes them too.
torch.set_flush_denormal(True)
torch.backends.cudnn.benchmark = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def to_torch(weights, layout=torch.channels_last):
    """FC, the CNN, Wong and Kolter's network or ResNet-18, told apart by the weights' names."""

    def layer(name, channels=None, **options):
        kernel = torch.tensor(weights[f"{name}.kernel"])
        if channels is not None and layout != torch.channels_last:
            # Reorder the rows once, so that flattening never has to transpose.
            kernel = kernel.unflatten(0, (-1, channels)).transpose(0, 1).flatten(0, 1)
        if kernel.ndim == 2:
            made, weight = nn.Linear(*kernel.shape), kernel.T
        else:
            made = nn.Conv2d(*kernel.shape[2:], len(kernel), **options)
            weight = kernel.permute(3, 2, 0, 1)
        made.load_state_dict({"weight": weight, "bias": torch.tensor(weights[f"{name}.bias"])})
        return made

    relu = nn.ReLU(inplace=True)
    flatten = _FlattenChannelsLast() if layout == torch.channels_last else nn.Flatten()
    if "dense1.kernel" in weights:
        first, second = (layer(name, stride=2, padding=1) for name in ("conv1", "conv2"))
        layers = [first, relu, second, relu, flatten, layer("dense1", 32), relu, layer("dense2")]
    elif "conv1.kernel" in weights:
        layers = [layer("conv1"), nn.MaxPool2d(2), relu, layer("conv2"), relu, flatten]
        layers += [layer("hidden", 64), relu, layer("output")]
    elif "output.kernel" in weights:
        layers = [flatten, layer("hidden.0"), relu, layer("hidden.1"), relu, layer("output")]
    else:
        layers = _resnet(weights)
    return nn.Sequential(*layers).eval().requires_grad_(False).to(DEVICE, memory_format=layout)


class _FlattenChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def _resnet(weights):
    """With batch norm folded into the convolutions, as the ONNX exporter does."""
    from export import resnet

    net = resnet((64, 128, 256, 512), 2, 10).eval()
    net.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    for chain in [module for module in net.modules() if isinstance(module, nn.Sequential)]:
        for index, layer in enumerate(chain):
            if isinstance(layer, nn.BatchNorm2d):
                chain[index - 1] = fuse_conv_bn_eval(chain[index - 1], layer)
                chain[index] = nn.Identity()
    return net


def from_checkpoint(path):
    stored = safetensors.numpy.load_file(path).items()
    return to_torch({name.removeprefix("net/").replace("/", "."): w for name, w in stored})


def to_tensors(x, y, layout=torch.channels_last):
    images = torch.tensor(x).permute(0, 3, 1, 2)
    laid_out = torch.empty(images.shape, device=DEVICE, memory_format=layout).copy_(images)
    return laid_out, torch.tensor(y, device=DEVICE).long()


def autoattack_survivors(module, x, y, norm, eps, **options):
    images, labels = to_tensors(x, y, torch.contiguous_format)
    attack = AutoAttack(module, norm=norm, eps=eps, seed=0, device=DEVICE)
    _, predicted = attack.run_standard_evaluation(images, labels, **options)
    return int((predicted == labels).sum())
