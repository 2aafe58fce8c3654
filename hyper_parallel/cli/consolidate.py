"""`hyper-parallel consolidate`: writes a save as files that need only torch and safetensors."""

import argparse
import contextlib
import warnings
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from hyper_parallel.cli.display import Progress
from hyper_parallel.text import printable

if TYPE_CHECKING:
    from hyper_parallel.checkpoint.format.store import Record, Save
    from hyper_parallel.checkpoint.storage.location import Location

OPTIMIZER_FILE = "optimizer.pt"


def add_parser(subparsers: Any) -> None:
    about = f"write the newest good save as model.safetensors and {OPTIMIZER_FILE}"
    parser = subparsers.add_parser("consolidate", help=about, description=about)
    parser.add_argument("path", metavar="PATH", help="a folder of saves, or one save; or its URL")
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
    from hyper_parallel.checkpoint.format import folder
    from hyper_parallel.checkpoint.huggingface import hub_files
    from hyper_parallel.checkpoint.reading.choice import use_newest
    from hyper_parallel.checkpoint.storage.paths import locate
    from hyper_parallel.comm.ranks import RankSet

    path = locate(args.path)
    real = path.resolved()
    output = locate(args.output) if args.output else real.parent / f"{real.name}-consolidated"
    if folder.is_save(output):
        raise ValueError(f"{output} is a save. Choose another folder with --output.")
    for name in (hub_files.SINGLE_FILE, hub_files.INDEX_FILE, OPTIMIZER_FILE):
        if (output / name).is_file() and not args.force:
            raise FileExistsError(f"{output / name} exists. Pass --force, or another --output.")
    used = use_newest(path, [], RankSet(), lambda save: _write(save, output, not args.no_optimizer))
    print(printable(f"Wrote {used} to {output}"))
    return 0


def _write(save: "Save", output: "Location", with_optimizer: bool) -> "Location":
    import torch

    from hyper_parallel.checkpoint.format.pieces import StoredTensor
    from hyper_parallel.checkpoint.huggingface import hub_files

    record = save.record()
    if differing := save.differing():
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
        if record["optimizer"] and with_optimizer:
            state = _optimizer_state(save, record)
            with contextlib.closing((writer.draft / OPTIMIZER_FILE).create()) as sink:
                torch.save(state, SimpleNamespace(write=sink.write, flush=tuple))
                sink.finish()
        (output / OPTIMIZER_FILE).remove()  # it would belong to other weights
        writer.publish()
    return save.path


def _optimizer_state(save: "Save", record: "Record") -> dict[str, Any]:
    """What an unsharded optimizer's `state_dict()` would give. Of several, it is keyed by name."""
    from hyper_parallel.checkpoint.format import values
    from hyper_parallel.checkpoint.reading.optimizers import common_part

    def read(reference: dict[str, Any]) -> Any:
        tensor = save.tensor(reference)
        progress.advance(tensor.nbytes)
        return tensor.read()

    saved = {name: state for name, state in record["state"].items() if state is not None}
    sizes = (save.tensor(reference).nbytes for reference in values.references(saved.values()))
    with Progress("optimizer", sum(sizes)) as progress:
        states = {name: values.decode(state, read) for name, state in saved.items()}
    abouts = list(map(save.read, record["optimizer"].values()))
    groups = [group for about in abouts for group in about["param_groups"]]
    names = [name for group in groups for name in group["params"]]
    keys = {name: number if len(abouts) == 1 else name for number, name in enumerate(names)}
    state = {keys[name]: states[name] for name in keys if name in states}
    return {
        **common_part(abouts, "other"),
        "state": {**state, **common_part(abouts, "other_state")},
        "param_groups": [{**g, "params": [keys[name] for name in g["params"]]} for g in groups],
    }
