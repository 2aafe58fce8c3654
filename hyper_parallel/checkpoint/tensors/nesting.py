"""Walks the dicts, lists and tuples in which state is kept."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.comm.agreement import RankSet
from hyper_parallel.comm.gather_scatter import gather

Path = tuple[Any, ...]


def map_leaves(change: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """`value` in new containers, with `change(path, leaf)` in place of each leaf."""
    if isinstance(value, dict):
        changed = copy.copy(value)
        changed.update({key: map_leaves(change, item, (*path, key)) for key, item in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, item, (*path, i)) for i, item in enumerate(value))
    return change(path, value)


def leaves(value: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_leaves(found.setdefault, value)
    return found


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def gather_nested(
    state: Any, recipient: int | None, *, to_host: bool = True, rank_set: RankSet
) -> Any:
    """`gather` for the tensors in nested containers. One that is there twice is gathered once."""
    first_paths: dict[int, _Place] = {}
    tensors: dict[_Place, torch.Tensor] = {}
    for path, leaf in leaves(state).items():
        if isinstance(leaf, torch.Tensor):
            tensors[first_paths.setdefault(id(leaf), _Place(path))] = leaf
    wholes = gather(tensors, recipient, to_host=to_host, rank_set=rank_set)
    if wholes is None:
        return None
    return map_leaves(lambda _, x: wholes[first_paths[id(x)]] if id(x) in first_paths else x, state)


class _Place(tuple[Any, ...]):
    """A path that reads well in an error."""

    def __str__(self) -> str:
        return repr(dotted(self))
