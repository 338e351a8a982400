"""One contender in a process of its own, so that its memory and threads are its own.

Each line on standard input names a setting to run once, and gets one line of JSON back.
"""

import contextlib
import importlib
import json
import re
import sys
import time
from pathlib import Path

folder, workload, name = sys.argv[1:]
side = "on_jax" if name in ("jaxrobust", "bfloat16", "audit", "foolbox-jax") else "on_torch"
answers = sys.stdout

with contextlib.redirect_stdout(sys.stderr):
    settings = importlib.import_module(side).CONTENDERS[name](Path(folder), *workload.split("-"))
    print(json.dumps(list(settings)), file=answers, flush=True)
    for line in sys.stdin:
        run, survivors = settings[line.strip()]
        start = time.perf_counter()
        result = run()
        if side == "on_torch" and (cuda := sys.modules["torch"].cuda).is_available():
            cuda.synchronize()
        seconds = time.perf_counter() - start
        # Unlike getrusage's, this peak does not start from the parent's.
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
        figures = {"seconds": seconds, "megabytes": peak, "survivors": survivors(result)}
        print(json.dumps(figures), file=answers, flush=True)
