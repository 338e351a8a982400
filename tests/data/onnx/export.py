"""Writes the small ONNX files in this folder with PyTorch's two exporters, and PyTorch's answers.

Run it here, with torch and onnxscript installed. The tests then need neither.
"""

import numpy as np
import onnx
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.body = nn.Sequential(
            *(
                nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            ),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.skip = nn.Identity()
        if stride > 1:
            self.skip = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def resnet(widths, depth, classes):
    """With widths (64, 128, 256, 512) and depth 2 this is ResNet-18."""
    layers = [nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), nn.BatchNorm2d(widths[0]), nn.ReLU()]
    layers.append(nn.MaxPool2d(3, 2, 1))
    for before, width in zip([widths[0], *widths], widths, strict=False):
        layers += [Block(before, width, 1 if before == width else 2)]
        layers += [Block(width, width) for _ in range(depth - 1)]
    net = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    )
    net(torch.rand(8, 3, 32, 32))  # Moves the batch statistics off their defaults.
    return net


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(
                nn.Conv2d(3, 4, 3, padding="same"),
                nn.LeakyReLU(),
                nn.MaxPool2d(3, 2, ceil_mode=True),
            ),
            *(
                nn.Conv2d(4, 4, 2, dilation=2, groups=2),
                nn.ReLU6(),
                nn.AvgPool2d(3, 2, 1),
                nn.Dropout(),
            ),
        )
        self.head = nn.Sequential(nn.Linear(24, 5), nn.BatchNorm1d(5))

    def forward(self, x):
        x = self.features((x - 0.5) / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1))
        return self.head(x.reshape(x.size(0), -1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, 4)
        self.token, self.position = (
            nn.Parameter(torch.randn(1, 1, 8)),
            nn.Parameter(torch.randn(1, 13, 8)),
        )
        self.encoder = nn.TransformerEncoderLayer(
            8, 2, 16, 0.1, "gelu", batch_first=True, norm_first=True
        )
        self.split, self.head = nn.Linear(8, 16), nn.Linear(8, 5)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = self.encoder(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.position)
        value, gate = self.split(x[:, 0]).chunk(2, dim=-1)
        return self.head(value * nn.functional.silu(gate))


def export(net, path, shape, *, dynamo, batch):
    """`batch` None leaves the batch size open."""
    example = torch.rand(batch or 2, *shape)
    options = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(
        net.eval(),
        (example,),
        path,
        input_names=["x"],
        dynamo=dynamo,
        verbose=False,
        **({} if batch else options),
    )


def logits_and_gradient(net, x):
    images = torch.tensor(x).permute(0, 3, 1, 2).contiguous().requires_grad_()
    logits = net(images)
    logits[:, 0].sum().backward()
    return logits.detach().numpy(), images.grad.permute(0, 2, 3, 1).numpy()


if __name__ == "__main__":
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Flatten(), nn.Linear(576, 4), nn.ReLU(), nn.Linear(4, 5))
    nets = {"mlp": mlp, "cnn": Cnn(), "resnet": resnet((4, 6), 1, 5), "transformer": Transformer()}
    answers = {"x": np.random.default_rng(0).random((3, 16, 12, 3), np.float32)}
    for index, (name, net) in enumerate(nets.items()):
        for dynamo, batch in (True, None), (False, None), (index % 2 == 0, 1), (index % 2 == 1, 2):
            path = f"{name}-{'dynamo' if dynamo else 'script'}-{batch or 'any'}.onnx"
            export(net, path, (3, 16, 12), dynamo=dynamo, batch=batch)
            # The exporter records stack traces, with the paths of the machine that ran it.
            proto = onnx.load(path, load_external_data=False)
            for part in proto.graph, *proto.graph.node, *proto.graph.value_info:
                part.ClearField("metadata_props")
            onnx.save(proto, path)
        answers[f"{name}_logits"], answers[f"{name}_gradient"] = logits_and_gradient(
            net, answers["x"]
        )
    np.savez_compressed("answers.npz", **answers)
