"""`decision_attack` beside Foolbox's and ART's HopSkipJump, on the seven published networks."""

import time
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from networks import NETWORKS, images_for
from teachers import Teacher, targets

import jaxrobust as jrb

QUERIES = 1000
# The probes in the first estimate of a normal, and whether to start from the nearest image.
SETTINGS = (100, True), (30, True), (10, False)


def ours(model, x, y, threat):
    for seed in range(3):
        teacher, start = Teacher(model), time.perf_counter()
        result = jrb.blackbox.decision_attack(teacher.labels, x, y, threat, QUERIES, seed)
        assert result.total_queries == teacher.rows
        yield f"seed {seed}", result.distance, time.perf_counter() - start - teacher.seconds


def peers(model, x, y, threat):
    import hop_skip_jump

    for peer in hop_skip_jump.PEERS:
        for setting in SETTINGS:
            teacher, start = Teacher(model), time.perf_counter()
            found = hop_skip_jump.distances(
                peer, teacher.labels, x, y, threat.order, QUERIES, *setting
            )
            yield f"{peer} {setting}", found, time.perf_counter() - start - teacher.seconds


def main(
    folder: tyro.conf.Positional[Path],
    networks: tuple[str, ...] = tuple(NETWORKS),
    norm: Literal["L2", "Linf"] = "L2",
    contenders: tuple[Literal["ours", "peers"], ...] = ("ours", "peers"),
):
    """`folder` is laid out as for zoo.py. Times leave out the teacher's."""
    for name in networks:
        model = jrb.load_model(folder / "zoo" / f"{name}.onnx")
        problem = model, *targets(model, *images_for(name, folder)), getattr(jrb, norm)()
        for contender in contenders:
            for label, distances, seconds in {"ours": ours, "peers": peers}[contender](*problem):
                print(
                    f"{name} {norm} {label}: median {np.median(distances):.4g}, {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    tyro.cli(main)
