"""Gathers state that is kept in nested dicts, lists and tuples."""

from typing import Any

import torch

from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.whole.gather import gather
from hyper_parallel.layout.nesting import dotted, leaves, map_leaves


def gather_nested(
    state: Any, recipient: int | None, *, to_host: bool = True, rank_set: RankSet
) -> Any:
    """`gather` for the tensors in nested containers. One that is there twice is gathered once."""
    first_paths: dict[int, _Place] = {}
    tensors: dict[_Place, torch.Tensor] = {}
    for path, leaf in leaves(state).items():
        if isinstance(leaf, torch.Tensor):
            tensors[first_paths.setdefault(id(leaf), _Place(path))] = leaf
    wholes = gather(tensors, recipient, rank_set, to_host)
    if wholes is None:
        return None
    return map_leaves(lambda _, x: wholes[first_paths[id(x)]] if id(x) in first_paths else x, state)


class _Place(tuple[Any, ...]):
    """A path that reads well in an error."""

    def __str__(self) -> str:
        return repr(dotted(self))
