"""Time `audit` and `AutoAttack` beside pyautoattack on Wong and Kolter's network, at 0.1.

The argument is the network's .safetensors file. Each run has a process of its own, so that its
time includes compilation and its peak memory is its own.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

import jaxrobust as jrb

weights, threat = safetensors.numpy.load_file(sys.argv[1]), jrb.Linf(0.1)
x, y = (part[:500] for part in jrb.load_data("mnist-sample"))


def ours(name):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from toys import reference_network

    model, audit, attack = (
        jrb.as_model(reference_network, weights),
        jrb.audit,
        jrb.attacks.AutoAttack(),
    )
    if name == "audit":
        return lambda: np.multiply(audit(model, x, y, threat).bracket, len(x))
    return lambda: (~jrb.run_attack(model, x, y, threat, attack).success).sum()


def peer():
    from peers import autoattack_survivors, reference_to_torch

    return lambda: autoattack_survivors(reference_to_torch(weights), x, y, threat)


if len(sys.argv) == 2:
    for name in "audit", "pyautoattack", "AutoAttack":
        subprocess.run([sys.executable, *sys.argv, name], check=True)
else:
    run = peer() if sys.argv[2] == "pyautoattack" else ours(sys.argv[2])
    start = time.perf_counter()
    survivors, seconds = run(), time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{sys.argv[2]:13}{seconds:6.1f} s, {peak} MB, survivors {survivors}", flush=True)
