"""`hyper-parallel inspect`: shows the saves in a folder, and what the newest one holds."""

import argparse
import json
import math
import reprlib
from typing import TYPE_CHECKING, Any

from hyper_parallel.cli.display import print_table
from hyper_parallel.text import printable, size_text

if TYPE_CHECKING:
    from hyper_parallel.checkpoint.storage.location import Location


def add_parser(subparsers: Any) -> None:
    about = "show a checkpoint, without reading its tensors"
    parser = subparsers.add_parser("inspect", help=about, description=about)
    parser.add_argument("path", metavar="PATH", help="a folder of saves, or one save; or its URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from hyper_parallel.checkpoint.format import folder
    from hyper_parallel.checkpoint.storage.paths import locate

    saves = [_describe(path) for path in folder.find_saves(locate(args.path))]
    newest = next((save for save in saves if "error" not in save), None)
    if args.json:
        print(json.dumps({"saves": saves}, indent=2))
        return int(newest is None)
    rows = [["save", "created", "ranks", "size", "format", ""]]
    for save in saves:
        if "error" in save:
            rows.append([save["name"], "", "", "", "", save["error"]])
        else:
            size, version = size_text(save["bytes"]), f"version {save['version']}"
            rows.append([save["name"], save["created"], save["world_size"], size, version, ""])
    print_table(rows)
    if newest is not None:
        _print_contents(newest)
    return int(newest is None)


def _describe(path: "Location") -> dict[str, Any]:
    from hyper_parallel.checkpoint.format import values
    from hyper_parallel.checkpoint.format.opening import NewerFormatError, open_save
    from hyper_parallel.checkpoint.storage.location import DamagedFileError

    try:
        save = open_save(path)
        save.check_sizes()
        record = save.record()
        abouts = [save.outline(about) for about in record["optimizer"].values()]
        states = [save.outline(state) for state in record["state"].values() if state is not None]
        extra = save.outline(record["extra"]["value"])
    except (DamagedFileError, NewerFormatError, OSError) as error:
        return {"name": path.name, "error": str(error)}
    model = {
        name: {key: about[key] for key in ("key", "dtype", "shape")}
        for name, value in record["model"].items()
        if (about := values.tensor_about(value))
    }
    optimizer = {
        "class": " and ".join(dict.fromkeys(about["class"] for about in abouts)),
        "parameters": len(record["state"]),
        "parameters_with_state": len(states),
        "state_keys": list(dict.fromkeys(str(key) for state in states for key in state)),
        "param_groups": [
            {str(key): _short(value) for key, value in group.items() if key != "params"}
            for about in abouts
            for group in about["param_groups"]
        ],
    }
    return {
        "name": path.name,
        "version": save.version,
        "created": save.created,
        "world_size": save.world_size,
        "bytes": save.nbytes,
        "model": model,
        "optimizer": optimizer if abouts else None,
        "extra": _short(extra),
    }


def _short(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxdict, shortener.maxstring, shortener.maxother = 20, 60, 60
    return shortener.repr(value)


def _print_contents(save: dict[str, Any]) -> None:
    sizes = {about["key"]: math.prod(about["shape"]) for about in save["model"].values()}
    print(printable(save["name"]).join(["\n", ":"]), end=" ")
    print(f"{sum(sizes.values()):,} elements in {len(sizes)} tensors")
    print_table([["", name, of["dtype"], tuple(of["shape"])] for name, of in save["model"].items()])
    lines = ["optimizer: none"]
    if optimizer := save["optimizer"]:
        lines = [
            f"optimizer: {optimizer['class']}, with state for {optimizer['parameters_with_state']} "
            f"of {optimizer['parameters']} parameters ({', '.join(optimizer['state_keys'])})"
        ]
        for number, group in enumerate(optimizer["param_groups"]):
            lines.append(f"  group {number}: " + ", ".join(map("=".join, group.items())))
    print("", *map(printable, [*lines, f"extra of rank 0: {save['extra']}"]), sep="\n")
