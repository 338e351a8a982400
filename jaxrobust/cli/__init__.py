"""The `jaxrobust` command."""

import importlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import tyro
from tqdm import tqdm

from jaxrobust import __version__
from jaxrobust.cli.options import COMMANDS, Audit, Cluster, Train
from jaxrobust.cli.recipes import RECIPES
from jaxrobust.cli.signals import INTERRUPTED, interruptible
from jaxrobust.errors import JaxRobustError

_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status. Without `arguments` this is the process's own command line."""
    if arguments is not None:
        return _dispatch(list(arguments))
    # Its own lock is a semaphore, which Python reports as leaked after an abrupt exit.
    tqdm.set_lock(threading.RLock())
    try:
        try:
            status = _dispatch(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os._exit(_BROKEN_PIPE)
    timing = sys.modules.get("jaxrobust.runtime.timing")  # Importing it would import JAX.
    if status == INTERRUPTED or (timing and timing.is_under_way()):
        # An orderly exit would wait for compiled calls that cannot be stopped.
        os._exit(status)
    return status


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"jaxrobust {__version__}")
        return 0
    options = _parsed(arguments or ["--help"])
    if isinstance(options, Train) and options.recipe is not None:
        # The last of two values counts, so the user's come last.
        options = _parsed(["train", *RECIPES[options.recipe].split(), *arguments[1:]])
    if (
        isinstance(options, Cluster)
        and (options.coordinator, options.processes, options.process) != (None,) * 3
    ):
        from jaxrobust.cli.cluster import run_in_cluster

        return run_in_cluster(options, _run)
    return _run(options)


def _parsed(arguments: list[str]) -> Any:
    return tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="jaxrobust",
        description="Attack, harden and certify classifiers.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff,),
    )


def _run(options: Any) -> int:
    # --seconds counts the imports too.
    started = {"started": time.monotonic()} if isinstance(options, Audit) else {}
    try:
        with interruptible():
            # Only the chosen command is imported, so that --help does not wait for JAX.
            command = importlib.import_module(f"jaxrobust.cli.{type(options).__name__.lower()}")
            from jaxrobust.cli.outputs import with_own_output

            with with_own_output(options) as options:
                return command.run(options, **started) or 0
    except BrokenPipeError:
        raise
    except (JaxRobustError, OSError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
