"""`hyper-parallel verify`: checks every byte against its checksum."""

import argparse
from typing import TYPE_CHECKING, Any

from hyper_parallel.cli.display import Progress
from hyper_parallel.text import printable

if TYPE_CHECKING:
    from hyper_parallel.checkpoint.storage.location import Location


def add_parser(subparsers: Any) -> None:
    about = "check every file of a checkpoint; the status is 1 if any is damaged"
    parser = subparsers.add_parser("verify", help=about, description=about)
    parser.add_argument("path", metavar="PATH", help="a folder of saves, or one save; or its URL")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from hyper_parallel.checkpoint.format import folder
    from hyper_parallel.checkpoint.storage.paths import locate

    status = 0
    for path in folder.find_saves(locate(args.path)):
        faults = _faults(path)
        print(printable(f"{path}: {'FAILED' if faults else 'ok'}"))
        for fault in faults:
            print(f"  {printable(fault)}")
            status = 1
    return status


def _faults(path: "Location") -> list[str]:
    from hyper_parallel.checkpoint.format.opening import NewerFormatError, open_save
    from hyper_parallel.checkpoint.storage.location import DamagedFileError

    try:
        save = open_save(path)
    except (DamagedFileError, NewerFormatError, OSError) as error:
        return [str(error)]
    with Progress(path.name, save.nbytes) as progress:
        faults = save.faults(progress.advance)
        progress.advance(save.nbytes)  # its JSON files were not counted
    return faults
