"""Audit each network of the zoo as an ONNX file and as a PyTorch module, and compare verdicts.

python benchmarks/pytorch_modules.py FOLDER [NETWORK...], where FOLDER holds zoo/ and data/.
"""

import sys
import time
from pathlib import Path

import torch
from networks import NETWORKS, images_for
from torch_onnx import FromOnnx

import jaxrobust as jrb


def timed_audit(*arguments):
    start = time.perf_counter()
    return jrb.audit(*arguments), time.perf_counter() - start


folder = Path(sys.argv[1])
for name in sys.argv[2:] or NETWORKS:
    path, threat = folder / "zoo" / f"{name}.onnx", jrb.Linf(NETWORKS[name].eps["Linf"])
    x, y = images_for(name, folder)
    of_file, file_seconds = timed_audit(jrb.load_model(path), x, y, threat)
    tensor = torch.tensor(x).permute(0, 3, 1, 2)
    of_module, module_seconds = timed_audit(FromOnnx(path), tensor, torch.tensor(y), threat)
    print(
        f"{name}: {(of_file.verdicts != of_module.verdicts).sum()} of {len(x)} verdicts differ;",
        f"file {of_file.bracket} in {file_seconds:.0f} s,",
        f"module {of_module.bracket} in {module_seconds:.0f} s",
        flush=True,
    )
