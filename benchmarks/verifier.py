"""`certify.verify` on one published network, as a row of the tables in docs/benchmarks.md.

The time includes compilation, though not imports or reading files.
"""

import json
import resource
import time
from pathlib import Path

import numpy as np
import tyro
from networks import NETWORKS, images_for

import jaxrobust as jrb


def main(
    folder: tyro.conf.Positional[Path],
    network: tyro.conf.Positional[str],
    seconds: float = 30,
    images: int | None = None,
    peers_images: bool = False,
):
    """Print the counts and the time.

    Args:
        folder: Holds zoo/ and data/mnist/.
        network: One of the zoo's.
        seconds: For each image.
        images: Only this many, from the first.
        peers_images: Only those that alpha-beta-CROWN proved, whose time is in zoo/results.json.
    """
    known = json.loads((folder / "zoo" / "results.json").read_text())[network]
    x, y = images_for(network, folder)
    rows = np.arange(len(x))[:images]
    if peers_images:
        times = known["alpha_beta_crown"]["seconds_to_prove"]
        rows = np.array(list(map(int, times)))
        print(f"alpha-beta-CROWN took {sum(times.values()):.1f} s")
    model, verify = jrb.load_model(folder / "zoo" / f"{network}.onnx"), jrb.certify.verify
    start = time.perf_counter()
    found = verify(model, x[rows], y[rows], jrb.Linf(NETWORKS[network].eps["Linf"]), seconds)
    print(
        f"{network}: {found.certified.sum()} certified, {found.broken.sum()} broken and "
        f"{found.undecided.sum()} undecided, in {time.perf_counter() - start:.1f} s, "
        f"{found.branches.sum()} branches and "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB. "
        f"Undecided: {rows[found.undecided].tolist()}"
    )
    assert not set(known["attackable"]) & set(rows[found.certified]), "a false certificate"


tyro.cli(main)
