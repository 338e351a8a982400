"""Time jaxrobust beside its peers, on the same weights and data, and print Markdown tables."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import tyro
import workloads

OURS = "jaxrobust", "bfloat16", "audit"

# On a GPU the contenders share its memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@contextmanager
def worker(folder, workload, name):
    """A contender's settings, and a function that runs one of them."""
    command = [sys.executable, Path(__file__).with_name("worker.py"), folder, workload, name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def run(setting):
            time.sleep(0.3)  # Lets the last contender's threads stop spinning.
            print(setting, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield json.loads(child.stdout.readline()), run


def best_setting(folder, workload, name):
    """Found once, by the faster of two runs, and kept in the folder."""
    kept = folder / f"{workload}.{name}.txt"
    if not kept.exists():
        with worker(folder, workload, name) as (settings, run):
            if len(settings) > 1:
                settings.sort(key=lambda setting: min(run(setting)["seconds"] for _ in range(2)))
        kept.write_text(settings[0])
    return kept.read_text()


def measure(folder, workload, chosen, rounds):
    """Each contender's first run, and its later ones. They take turns, so drift affects all."""
    with ExitStack() as stack:
        runners = {name: stack.enter_context(worker(folder, workload, name))[1] for name in chosen}
        turns = [
            {name: run(chosen[name]) for name, run in runners.items()} for _ in range(rounds + 1)
        ]
    return turns[0], turns[1:]


def compare(folder, workload, rounds, bfloat16, skip):
    cold = workload.startswith("autoattack")
    names = [*workloads.CONTENDERS[workload], *["bfloat16"] * (bfloat16 and not cold)]
    names = [name for name in names if name not in skip]
    chosen = {name: best_setting(folder, workload, name) for name in names}
    if cold:
        # An evaluation is run once, so each round starts afresh and includes compilation.
        turns = [measure(folder, workload, chosen, 0)[0] for _ in range(max(rounds // 3, 1))]
        first = turns[0]
    else:
        first, turns = measure(folder, workload, chosen, rounds)
    seconds = {name: median(turn[name]["seconds"] for turn in turns) for name in names}
    fastest = min((name for name in names if name not in OURS), key=seconds.get)
    print(f"\n{workload}\n")
    print(f"| Contender | Setting | Seconds | First run | Over {fastest} | Peak MB | Survivors |")
    print("|---" * 7 + "|")
    for name in names:
        ratios = [turn[fastest]["seconds"] / turn[name]["seconds"] for turn in turns]
        print(
            f"| {name} | {chosen[name]} | {seconds[name]:.3f} | {first[name]['seconds']:.2f} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {turns[-1][name]['megabytes']} "
            f"| {median(turn[name]['survivors'] for turn in turns):.1%} |",
            flush=True,
        )


def main(
    only: tuple[str, ...] = tuple(workloads.CONTENDERS),
    reference: Path | None = None,
    rounds: int = 7,
    bfloat16: bool = False,
    skip: tuple[str, ...] = (),
    folder: Path = Path("runs/speed"),
):
    """Time jaxrobust beside its peers.

    Args:
        only: The workloads to run.
        reference: Wong and Kolter's network as safetensors. Without it AutoAttack is skipped.
        rounds: Timed runs of each contender, after a first one that includes compilation.
        bfloat16: Also time jaxrobust with that option.
        skip: Contenders to leave out.
        folder: Where the networks and best settings are kept between runs.
    """
    only = [name for name in only if reference or not name.endswith("reference")]
    folder.mkdir(parents=True, exist_ok=True)
    workloads.prepare(folder, {name.split("-")[1] for name in only}, reference)
    for workload in only:
        compare(folder, workload, rounds, bfloat16, skip)


tyro.cli(main)
