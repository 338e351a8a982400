"""Time and memory for ten times the examples. Each size runs in a process of its own."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from flax import nnx

import jaxrobust as jrb

THREAT, NET = jrb.Linf(0.1), jrb.nets.FC(rngs=nnx.Rngs(0))
JOBS = {
    "PGD": lambda x, y: jrb.run_attack(NET, x, y, THREAT),
    "robust training": lambda x, y: jrb.train(
        NET, x, y, jrb.training.SaddlePoint(THREAT), epochs=2
    ),
    "audit": lambda x, y: jrb.audit(NET, x, y, THREAT),
}
SIZES = 10_000, 100_000


def measure(job, count):
    """Seconds once compiled, and peak megabytes apart from the inputs and results."""
    x = np.random.default_rng(0).random((count, 28, 28, 1), np.float32)
    y, seconds = jrb.predict(NET, x).argmax(axis=1), []
    for _ in range(3):
        result, start = None, time.perf_counter()
        result = JOBS[job](x, y)
        seconds.append(time.perf_counter() - start)
    kept = sum(a.nbytes for a in (x, y, *vars(result).values()) if isinstance(a, np.ndarray))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    return min(seconds[1:]), (peak - kept) >> 20


if len(sys.argv) > 1:
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
else:
    for job in JOBS:
        runs = (subprocess.check_output([sys.executable, __file__, job, str(n)]) for n in SIZES)
        (short, small), (long, large) = map(json.loads, runs)
        times = f"{short:.2f} s and {long:.2f} s, {long / short:.1f} times"
        print(f"{job}: {times}; {small} and {large} MB", flush=True)
