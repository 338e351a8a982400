"""The `jaxrobust` command."""

import importlib
import sys
from collections.abc import Sequence

import tyro

from jaxrobust import __version__
from jaxrobust.cli.options import COMMANDS, Cluster
from jaxrobust.errors import JaxRobustError


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        print(f"jaxrobust {__version__}")
        return 0
    options = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="jaxrobust",
        description="Attack, harden and certify classifiers.",
        args=arguments or ["--help"],
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    if (
        isinstance(options, Cluster)
        and (options.coordinator, options.processes, options.process) != (None,) * 3
    ):
        from jaxrobust.cli.cluster import run_in_cluster

        return run_in_cluster(options, _run)
    return _run(options)


def _run(options: object) -> int:
    try:
        # Only the chosen command is imported, so that --help does not wait for JAX.
        command = importlib.import_module(f"jaxrobust.cli.{type(options).__name__.lower()}")
        return command.run(options) or 0
    except (JaxRobustError, OSError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
