"""The entry point. Subcommands import torch only when they run, so that --help is instant."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

from hyper_parallel.cli import consolidate, inspect, plan, run, verify
from hyper_parallel.text import printable

SUBCOMMANDS = (run, plan, inspect, verify, consolidate)
"""Each has `add_parser(subparsers)`, and sets `run`: a function of the arguments, to a status."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hyper-parallel", description="Runs FSDP2 scripts, plans a job, and reads checkpoints."
    )
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    args = parser.parse_args(run.respell(list(sys.argv[1:] if argv is None else argv)))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            return args.run(args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        _complain("error", error)
        return 1
    except KeyboardInterrupt:
        return 130


def _complain(kind: str, message: object) -> None:
    lines = map(printable, str(message).split("\n"))
    print(f"hyper-parallel: {kind}:", "\n".join(lines), file=sys.stderr)


def _version() -> str:
    try:
        return metadata.version("hyper-parallel")
    except metadata.PackageNotFoundError:
        return "not installed"
