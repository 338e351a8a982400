"""Export ResNet-18 from PyTorch, compare logits and gradients, and attack it at 224x224."""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch

import jaxrobust as jrb

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "data" / "onnx"))
from export import export, logits_and_gradient, resnet

torch.manual_seed(0)
net = resnet((64, 128, 256, 512), 2, 1000).eval()
x = np.random.default_rng(0).random((2, 224, 224, 3), np.float32)
expected = logits_and_gradient(net, x)

for dynamo in True, False:
    with tempfile.TemporaryDirectory() as folder:
        export(net, f"{folder}/net.onnx", (3, 224, 224), dynamo=dynamo, batch=1)
        model = jrb.load_model(f"{folder}/net.onnx")
    found = jrb.predict(model, x), jax.jit(jax.grad(lambda x, m: m(x)[:, 0].sum()))(x, model)
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    ]
    print(
        f"dynamo={dynamo}: relative error {errors[0]:.1e} in logits, {errors[1]:.1e} in gradients"
    )

result = jrb.run_attack(model, x, found[0].argmax(axis=1), jrb.Linf(8 / 255), jrb.attacks.PGD(5))
print(f"PGD breaks {result.success.sum()} of {len(x)}")
