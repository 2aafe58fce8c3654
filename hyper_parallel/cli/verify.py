"""`hyper-parallel verify`: checks every byte against its checksum."""

import argparse
from pathlib import Path
from typing import Any

from hyper_parallel.cli.display import Progress
from hyper_parallel.text import printable


def add_parser(subparsers: Any) -> None:
    about = "check every file of a checkpoint; the status is 1 if any is damaged"
    parser = subparsers.add_parser("verify", help=about, description=about)
    parser.add_argument("path", metavar="PATH", help="a folder of saves, or one save")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from hyper_parallel.checkpoint.format import folder

    status = 0
    for path in folder.find_saves(folder.local_path(args.path)):
        faults = _faults(path)
        print(printable(f"{path}: {'FAILED' if faults else 'ok'}"))
        for fault in faults:
            print(f"  {printable(fault)}")
            status = 1
    return status


def _faults(path: Path) -> list[str]:
    from hyper_parallel.checkpoint.format.store import NewerFormatError, Save
    from hyper_parallel.checkpoint.format.tensor_files import DamagedFileError

    faults = []
    try:
        save = Save(path)
        with Progress(path.name, save.nbytes(save.files)) as progress:
            for name in save.files:
                try:
                    save.check(name, progress.advance)
                except (DamagedFileError, OSError) as error:
                    faults.append(str(error))
        if not faults:
            save.check_contents()
    except (DamagedFileError, NewerFormatError, OSError) as error:
        faults.append(str(error))
    return faults
