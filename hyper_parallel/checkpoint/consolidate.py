"""An optimizer's state as an unsharded optimizer would have it, and back."""

import warnings
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.model.access import accessing_shards
from hyper_parallel.checkpoint.model.names import parameter_names
from hyper_parallel.checkpoint.optimizer.forms import check_form, is_named, share_of
from hyper_parallel.checkpoint.optimizer.loading import OptimizerLoad
from hyper_parallel.checkpoint.optimizer.members import members_of
from hyper_parallel.checkpoint.optimizer.reading import read_optimizer
from hyper_parallel.checkpoint.tensors.nesting import gather_nested
from hyper_parallel.checkpoint.tensors.source import StateSource
from hyper_parallel.comm.ranks import RankSet, this_rank, world_size
from hyper_parallel.device.discovery import on_rank_device


@on_rank_device()
def consolidate_optimizer_state(
    model: nn.Module, optimizer: torch.optim.Optimizer, *, recipient_rank: int | None = 0
) -> dict[str, Any] | None:
    """The `state_dict()` that this optimizer would have on the unsharded model, on the CPU.

    All ranks of the model's mesh must call this.

    Args:
        model: The module that holds the parameters.
        optimizer: The optimizer to read. It does not change.
        recipient_rank: The global rank that gets the result, the same on all ranks. `None` is all.

    Returns:
        On the recipient, a state dict that shares no memory with the optimizer. Elsewhere, `None`.
    """
    with accessing_shards(model) as rank_set:
        _agree_on_rank("recipient_rank", recipient_rank, rank_set)
        with rank_set.raising_together():
            members = list(members_of(optimizer, parameter_names(model)))
        state = read_optimizer(optimizer, members, rank_set)
        if rank_set.groups and recipient_rank not in (None, *rank_set.ranks):
            warnings.warn(
                f"recipient_rank={recipient_rank} is outside this model's mesh, so no rank gets "
                f"its optimizer state. The mesh has ranks {list(rank_set.ranks)}.",
                stacklevel=2,
            )
        return gather_nested(state, recipient_rank, rank_set=rank_set)


@on_rank_device()
def load_consolidated_optimizer_state(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    state: dict[str, Any] | None,
    *,
    source_rank: int = 0,
) -> None:
    """Load an unsharded optimizer's `state_dict()` from one rank.

    All ranks of the model's mesh must call this; for an unsharded model, all of the world. If the
    state does not fit, all raise and the optimizer stays as it was.

    Args:
        model: The module that holds the parameters.
        optimizer: The optimizer to load into. It will share no memory with `state`.
        state: The state dict, with whole tensors. Only `source_rank` needs it.
        source_rank: The global rank that has it, the same on all ranks.
    """
    with accessing_shards(model):
        rank_set = RankSet.holding(model.parameters(), if_plain=RankSet.world())
        _agree_on_rank("source_rank", source_rank, rank_set)
        if source_rank not in rank_set.ranks:
            raise ValueError(
                f"source_rank={source_rank} is not one of this model's ranks, "
                f"{list(rank_set.ranks)}."
            )
        with rank_set.raising_together():
            if this_rank() == source_rank:
                check_form(state)
        source = StateSource(state, source_rank, rank_set)
        with rank_set.raising_together():
            members = list(members_of(optimizer, parameter_names(model)))
            saved = share_of(source.state, optimizer, members, strict=True)
            load = OptimizerLoad(optimizer, members, saved, source)
        source.complete()
        if is_named(source.state):
            load.drop_initial_state()
        with rank_set.raising_together():
            load.commit()


def _agree_on_rank(argument: str, rank: int | None, rank_set: RankSet) -> None:
    rank_set.check_same([f"{argument}={rank!r}"], hint="All must pass the same.")
    if rank is not None and (type(rank) is not int or not 0 <= rank < world_size()):
        raise ValueError(f"{argument}={rank!r} is not a rank in a world of {world_size()}.")
