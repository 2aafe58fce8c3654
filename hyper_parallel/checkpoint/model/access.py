"""How a state-dict call begins."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.sharding import param_of, shards_on_all_ranks


def shard_of(param: torch.Tensor) -> torch.Tensor:
    """A parameter's sharded form, whichever form this is."""
    return ours.sharded_param if (ours := param_of(param)) else param


def shards_of(model: nn.Module) -> list[torch.Tensor]:
    return list(map(shard_of, model.parameters()))


@contextmanager
def accessing_shards(model: nn.Module, *, writing: bool = False) -> Iterator[RankSet]:
    """Shows the model's shards, and gives the ranks that hold them, which must all enter."""
    shards = shards_of(model)
    rank_set = RankSet.holding(shards).announce("gets or sets a state dict")
    # A model that is still on the meta device has gathered nothing, and cannot have its first use.
    (on_meta,) = rank_set.max([any(shard.is_meta for shard in shards)])
    with nullcontext() if on_meta else shards_on_all_ranks(model, writing=writing):
        yield rank_set
