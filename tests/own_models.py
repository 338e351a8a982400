"""Tiny models from other libraries, and their data, for the docs' examples and the hub's tests."""

import json
from pathlib import Path

import numpy as np


def hub_model(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    names = dict(enumerate(["ant", "bee, honeybee", "cat"]))
    config = transformers.ResNetConfig(id2label=names, **sizes)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def module_and_tensors():
    import torch
    from torch import nn

    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    return {"module": module, "images": torch.rand(8, 3, 8, 8), "labels": torch.arange(8) % 3}


def write_pipeline_and_table():
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    x = np.random.default_rng(0).uniform(20, 90, (40, 2)).astype("f4")
    y = np.where(x.sum(axis=1) > 110, "ill", "well")
    proto = to_onnx(LogisticRegression().fit(x, y), x[:1])
    Path("pipeline.onnx").write_bytes(proto.SerializeToString())
    rows = [f"{age},{weight},{label}" for (age, weight), label in zip(x, y, strict=True)]
    Path("patients.csv").write_text("\n".join(["age,weight,diagnosis", *rows]))
