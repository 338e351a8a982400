"""Running one command in several processes, which share its work."""

import contextlib
import os
import sys
from collections.abc import Callable

import jax

from jaxrobust.cli.options import Cluster
from jaxrobust.cli.signals import INTERRUPTED


def run_in_cluster(command: Cluster, run: Callable[[Cluster], int]) -> int:
    """Return the exit status. Only the first process prints results."""
    detected = command.coordinator == "auto"
    try:
        if not detected and None in (command.coordinator, command.processes, command.process):
            raise ValueError("give all of --coordinator, --processes and --process")
        coordinator = None if detected else command.coordinator
        jax.distributed.initialize(coordinator, command.processes, command.process)
    except (ValueError, RuntimeError) as error:
        print("error: cannot join the others:", str(error).partition("\n")[0], file=sys.stderr)
        return 1
    with open(os.devnull if jax.process_index() else os.dup(1), "w", buffering=1) as results:
        # Gloo greets its peers on standard output, which would spoil --json.
        os.dup2(2, 1)
        with contextlib.redirect_stdout(results):
            status = run(command)
    if status in (1, INTERRUPTED):
        # An orderly exit would wait minutes for processes that are dead, or waiting for this one.
        os._exit(status)
    return status
