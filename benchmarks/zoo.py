"""`audit` beside pyautoattack on seven published networks, as the table in docs/benchmarks.md.

Every run has a new process, so its time includes compilation, though not imports or reading files.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from networks import NETWORKS, images_for

SETTINGS = {
    "attack": {"prove": False},
    "default": {},
    "quick": {"prove": False, "effort": "quick"},
    "thorough": {"effort": "thorough"},
}


def peer(path, x, y, norm, eps):
    """Channels last, in batches of 100."""
    from torch_nets import autoattack_survivors
    from torch_onnx import FromOnnx

    module, start = FromOnnx(path), time.perf_counter()
    survivors = autoattack_survivors(module, x, y, norm, eps, batch_size=100)
    return {"seconds": time.perf_counter() - start, "survivors": survivors}


def ours(path, x, y, norm, eps, seed, **settings):
    import jaxrobust as jrb

    model, audit, start = jrb.load_model(path), jrb.audit, time.perf_counter()
    result = audit(model, x, y, getattr(jrb, norm)(eps), seed, **settings)
    seconds, standing = time.perf_counter() - start, result.certified | result.undecided
    rows = {"standing": standing, "certified": result.certified}
    rows = {name: np.flatnonzero(mask).tolist() for name, mask in rows.items()}
    return {"seconds": seconds, "survivors": int(standing.sum()), **rows}


def work(path, data, norm, eps, contender, seed):
    x, y = (np.load(data)[name] for name in "xy")
    if contender == "peer":
        return peer(path, x, y, norm, eps)
    return ours(path, x, y, norm, eps, seed, **SETTINGS[contender])


def in_new_process(*job):
    found = json.loads(
        subprocess.check_output([sys.executable, __file__, "--work", json.dumps(job)])
    )
    print(
        Path(job[0]).stem,
        *job[2:],
        f"{found['seconds']:.1f} s",
        found["survivors"],
        f"{found['peak']} MB",
        file=sys.stderr,
    )
    return found


def measure(folder, name, norm, contenders, seeds):
    network, zoo, (x, y) = NETWORKS[name], folder / "zoo", images_for(name, folder)
    with tempfile.NamedTemporaryFile(suffix=".npz") as data:
        np.savez(data.name, x=x, y=y)
        job = str(zoo / f"{name}.onnx"), data.name, norm, network.eps[norm]
        return {
            who: [
                in_new_process(*job, who, seed) for seed in range(seeds if who == "attack" else 1)
            ]
            for who in contenders
        }


def cells(runs, total_of):
    """Survivors and seconds for each contender. `total_of` picks the networks to add up."""
    seconds, row = {}, []
    for who in runs[total_of[0]]:
        by_seed = list(zip(*(runs[name][who] for name in total_of), strict=True))
        seconds[who] = statistics.mean(sum(run["seconds"] for run in one) for one in by_seed)
        counts = ", ".join(str(sum(run["survivors"] for run in one)) for one in by_seed)
        if who != "peer" and SETTINGS[who].get("prove", True):
            counts = f"{sum(len(run['certified']) for run in by_seed[0])} to {counts}"
        row += [counts, f"{seconds[who]:.1f}"]
        if who != "peer" and "peer" in seconds:
            row[-1] += f" ({seconds['peer'] / seconds[who]:.1f}x)"
    return row


def check_known_attacks(folder, runs):
    """No image that some attack is known to break may be certified."""
    known = json.loads((folder / "zoo" / "results.json").read_text())
    for name, by_contender in runs.items():
        attackable = set(known[name]["attackable"])
        for who, results in by_contender.items():
            for seed, run in enumerate(results if who != "peer" else ()):
                assert not attackable & set(run["certified"]), f"a false certificate on {name}"
                if missed := sorted(attackable & set(run["standing"])):
                    print(f"{name}: {who}, seed {seed}, leaves rows listed as attackable: {missed}")


def main(
    folder: tyro.conf.Positional[Path],
    norm: Literal["Linf", "L2", "L1"] = "Linf",
    contenders: tuple[str, ...] = ("peer", "attack", "default"),
    networks: tuple[str, ...] = tuple(NETWORKS),
    seeds: int = 3,
):
    """Print the table.

    Args:
        folder: Holds zoo/ and data/mnist/.
        norm: Only three networks have an eps in L2 and L1.
        contenders: Any of peer, attack (prove=False), default, quick and thorough.
        networks: Which to run.
        seeds: For attack. The others run once.
    """
    names = [name for name in networks if norm in NETWORKS[name].eps]
    runs = {name: measure(folder, name, norm, contenders, seeds) for name in names}
    rows = [["Network", "eps", *(cell for who in contenders for cell in (who, "s"))]]
    rows.append(["---"] * len(rows[0]))
    rows += [[name, f"{NETWORKS[name].eps[norm]:.3g}", *cells(runs, [name])] for name in names]
    rows.append(["All", "", *cells(runs, names)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    if norm == "Linf":
        check_known_attacks(folder, runs)


if sys.argv[1:2] == ["--work"]:
    result = work(*json.loads(sys.argv[2]))
    print(json.dumps(result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10}))
else:
    tyro.cli(main)
