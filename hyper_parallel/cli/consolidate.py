"""`hyper-parallel consolidate`: writes a save as files that need only torch and safetensors."""

import argparse
import contextlib
import warnings
from typing import TYPE_CHECKING, Any

from hyper_parallel.cli.display import Progress
from hyper_parallel.text import printable

if TYPE_CHECKING:
    from hyper_parallel.checkpoint.format.store import Record, Save

OPTIMIZER_FILE = "optimizer.pt"


def add_parser(subparsers: Any) -> None:
    about = f"write the newest good save as model.safetensors and {OPTIMIZER_FILE}"
    parser = subparsers.add_parser("consolidate", help=about, description=about)
    parser.add_argument("path", metavar="PATH", help="a folder of saves, or one save")
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", help="where to write (default: PATH-consolidated)"
    )
    parser.add_argument(
        "--no-optimizer",
        action="store_true",
        help="write the weights alone; optimizer state has to fit in memory, and they do not",
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier output")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import torch

    from hyper_parallel.checkpoint.format import folder
    from hyper_parallel.checkpoint.format.tensor_files import StoredTensor
    from hyper_parallel.checkpoint.huggingface import hub_files

    path = folder.local_path(args.path)
    output = folder.local_path(args.output or f"{path.resolve()}-consolidated")
    if folder.is_save(output):
        raise ValueError(f"{output} is a save. Choose another folder with --output.")
    for name in (hub_files.SINGLE_FILE, hub_files.INDEX_FILE, OPTIMIZER_FILE):
        if (output / name).exists() and not args.force:
            raise FileExistsError(f"{output / name} exists. Pass --force, or another --output.")
    save = _newest_good_save(args)
    record = save.record(0)
    if differing := save.differing("model"):
        warnings.warn(f"Writing rank 0's {', '.join(differing)}: the ranks differ.", stacklevel=1)
    entries = {name: save.outline(value) for name, value in record["model"].items()}
    tensors = {name: value for name, value in entries.items() if isinstance(value, StoredTensor)}
    if others := [name for name in entries if name not in tensors]:
        warnings.warn(f"Leaving out what is not a tensor: {', '.join(others)}", stacklevel=1)
    with contextlib.closing(hub_files.WeightsWriter(output)) as writer:
        with Progress("weights", sum(tensor.nbytes for tensor in tensors.values())) as progress:
            for name, planned in hub_files.plan_files(tensors).items():
                writer.begin_file(name, planned)
                for tensor in planned.values():
                    writer.append(tensor.read())
                    progress.advance(tensor.nbytes)
        if record["optimizer"] and not args.no_optimizer:
            torch.save(_optimizer_state(save, record), writer.draft / OPTIMIZER_FILE)
            folder.sync(writer.draft / OPTIMIZER_FILE)
        (output / OPTIMIZER_FILE).unlink(missing_ok=True)  # it would belong to other weights
        writer.publish()
    print(printable(f"Wrote {save.path} to {output}"))
    return 0


def _newest_good_save(args: argparse.Namespace) -> "Save":
    from hyper_parallel.checkpoint.format import folder
    from hyper_parallel.checkpoint.format.store import Save, first_undamaged

    def check(path: Any) -> Save:
        save = Save(path)
        names = save.needed_files(optimizer=not args.no_optimizer)
        with Progress(f"checking {path.name}", save.nbytes(names)) as progress:
            for name in names:
                save.check(name, progress.advance)
        save.check_contents()
        return save

    return first_undamaged(folder.find_saves(folder.local_path(args.path)), check)


def _optimizer_state(save: "Save", record: "Record") -> dict[str, Any]:
    """What the unsharded optimizer's `state_dict()` would give."""
    from hyper_parallel.checkpoint.format import values

    def read(reference: dict[str, Any]) -> Any:
        tensor = save.tensor(reference)
        progress.advance(tensor.nbytes)
        return tensor.read()

    sizes = (save.tensor(reference).nbytes for reference in values.references(record["state"]))
    with Progress("optimizer", sum(sizes)) as progress:
        states = {name: values.decode(state, read) for name, state in record["state"].items()}
    return save.optimizer_state_dict(record, states)
