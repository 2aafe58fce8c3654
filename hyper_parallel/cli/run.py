"""`hyper-parallel run`: a script written for FSDP2, with our sharding in its place.

This process becomes a fresh `python SCRIPT ARGS`, so the script finds everything as Python leaves
it, with torch not yet imported. The switch travels in PYTHONPATH, and so reaches the ranks that
the script starts itself, as Lightning and `torch.multiprocessing.spawn` do.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from hyper_parallel.integrations.fsdp2 import MEMORY
from hyper_parallel.sizes import parse_budget

_STARTUP = str(Path(__file__).resolve().with_name("startup"))


def add_parser(subparsers: Any) -> None:
    about = "run a script, or a module, in which torch's fully_shard is hyper_parallel's"
    usage = "%(prog)s [-h] [--memory SIZE] [-m] SCRIPT [ARGS ...]"
    parser = subparsers.add_parser("run", help=about, description=about, usage=usage)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    about = "let the job use this much of each device, such as 80GB or auto, to keep weights in"
    parser.add_argument("--memory", metavar="SIZE", help=about)
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]")
    parser.set_defaults(run=run)


def respell(argv: list[str]) -> list[str]:
    """Rewrite the forms of `run` that Python would take, but argparse does not.

    `torch.distributed.launch` puts `--local-rank=N` before `run`, and means it for the script.
    A module's name may be joined to its `-m`.
    """
    launchers = list(itertools.takewhile(re.compile("--local[-_]rank=").match, argv))
    words, at = argv[len(launchers) :], 1
    if words[:1] != ["run"]:
        return argv
    while at < len(words) and words[at].startswith("-"):
        if re.match("-m.", words[at]):
            words[at : at + 1] = "-m", words[at][2:]
        at += 2 if re.fullmatch("--me[a-z]*", words[at]) else 1
    return [*words[: at + 1], *launchers, *words[at + 1 :]]


def run(args: argparse.Namespace) -> NoReturn:
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise ValueError("run needs a script, as in: hyper-parallel run train.py --epochs 3")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError(
            "With -E, -I or -S, Python would run the script on FSDP2. Drop that option, or call "
            "hyper_parallel.replace_fsdp2() in the script."
        )
    if parse_budget(args.memory) is not None:
        os.environ[MEMORY] = args.memory
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *_python_options(), "-m" if args.module else "--", *script]
    environment = {**os.environ, "PYTHONPATH": path}
    if sys.platform == "win32":  # whose exec ends this process, and with it the launcher's wait
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _python_options() -> list[str]:
    """Those that this interpreter was given, such as torchrun's -u, without the closing -m."""
    *options, target = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if options and re.fullmatch("-[^-WX]*[cm]", options[-1]):
        target = options.pop()
    joined = re.findall("^-[^cm]+", target)  # the -O of -Om
    return [option for option in options + joined if option != "--"]
