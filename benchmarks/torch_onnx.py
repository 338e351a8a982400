"""An ONNX file of the zoo as a PyTorch module, for the peers. This imports no JAX."""

import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional


def _slice(x, starts, ends, axes, steps):
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _pad(x, pads, value=0, **_):
    sides = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    return functional.pad(x, [side for axis in reversed(sides) for side in axis], value=value)


OPERATORS = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Div": torch.div,
    "Relu": torch.relu_,
    "Sigmoid": torch.sigmoid_,
    "Slice": _slice,
    "Pad": _pad,
    "Flatten": lambda x, **_: x.flatten(1),
    "Gemm": lambda x, weight, bias, **_: functional.linear(x, weight, bias),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "Conv": lambda *a, strides, pads, **_: functional.conv2d(*a, strides, pads[:2]),
    "MaxPool": lambda x, kernel_shape, strides, **_: functional.max_pool2d(
        x, kernel_shape, strides
    ),
}


class FromOnnx(nn.Module):
    def __init__(self, path, layout=torch.channels_last):
        super().__init__()
        graph, self.layout, self.steps = onnx.load(path).graph, layout, []
        self.first, self.last = graph.input[0].name, graph.output[0].name
        known = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in graph.node:
            operands = [name for name in node.input if name]
            if all(name in known for name in operands):
                known[node.output[0]] = ReferenceEvaluator(node).run(None, known)[0]
                continue
            settings = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            self.steps.append((OPERATORS[node.op_type], operands, settings, node.output[0]))
        self.constants = {name: self._constant(value) for name, value in known.items()}

    def _constant(self, array):
        value = torch.tensor(array.copy())
        if value.ndim == 0 or not value.is_floating_point():
            return value.tolist()
        return value.to(memory_format=self.layout) if value.ndim == 4 else value

    def forward(self, x):
        values = self.constants | {self.first: x.to(memory_format=self.layout)}
        for operator, operands, settings, result in self.steps:
            values[result] = operator(*(values[name] for name in operands), **settings)
        return values[self.last]
