"""An optimizer's state as an unsharded optimizer would have it, and back."""

import warnings
from typing import Any

import torch
from torch import nn

from hyper_parallel.checkpoint.model.access import visiting
from hyper_parallel.checkpoint.model.names import parameter_names
from hyper_parallel.checkpoint.optimizer.forms import check_form, from_indexed, from_named, is_named
from hyper_parallel.checkpoint.optimizer.loading import OptimizerLoad
from hyper_parallel.checkpoint.optimizer.members import members_of
from hyper_parallel.checkpoint.optimizer.reading import read_optimizer
from hyper_parallel.checkpoint.tensors.nesting import gather_nested
from hyper_parallel.checkpoint.tensors.source import Delivery
from hyper_parallel.comm.agreement import Team, check_same, this_rank, together, world_size


def consolidate_optimizer_state(
    model: nn.Module, optimizer: torch.optim.Optimizer, *, recipient_rank: int | None = 0
) -> dict[str, Any] | None:
    """The `state_dict()` that this optimizer would have on the unsharded model, on the CPU.

    All ranks of the model's mesh call this. The global rank `recipient_rank` gets the result, and
    the others None; with `recipient_rank=None` all get it. It shares no memory with the optimizer.
    """
    with visiting(model) as team:
        _agree_on_rank("recipient_rank", recipient_rank, team)
        with together(team.groups):
            members = list(members_of(optimizer, parameter_names(model)))
        state = read_optimizer(optimizer, members, team)
        if team.groups and recipient_rank not in (None, *team.ranks):
            warnings.warn(
                f"recipient_rank={recipient_rank} is outside this model's mesh, so no rank gets "
                f"its optimizer state. The mesh has ranks {list(team.ranks)}.",
                stacklevel=2,
            )
        return gather_nested(state, recipient_rank, team=team)


def load_consolidated_optimizer_state(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    state: dict[str, Any] | None,
    *,
    source_rank: int = 0,
) -> None:
    """Load an unsharded optimizer's `state_dict()`, which only the global rank `source_rank` needs.

    All ranks of the model's mesh call this; for an unsharded model, all of the world. If the state
    does not fit, all raise and the optimizer stays as it was. It shares no memory with `state`.
    """
    with visiting(model):
        team = Team.holding(model.parameters(), if_plain=Team.world())
        _agree_on_rank("source_rank", source_rank, team)
        if source_rank not in team.ranks:
            raise ValueError(
                f"source_rank={source_rank} is not one of this model's ranks, {list(team.ranks)}."
            )
        with together(team.groups):
            if this_rank() == source_rank:
                check_form(state)
        delivery = Delivery(state, source_rank, team)
        named = is_named(delivery.state)
        with together(team.groups):
            members = list(members_of(optimizer, parameter_names(model)))
            saved = (
                from_named(delivery.state, optimizer, members, strict=True)
                if named
                else from_indexed(delivery.state, optimizer, members)
            )
            load = OptimizerLoad(optimizer, members, saved, delivery)
        delivery.complete()
        if named:
            load.drop_initial_state()
        with together(team.groups):
            load.commit()


def _agree_on_rank(argument: str, rank: int | None, team: Team) -> None:
    check_same([f"{argument}={rank!r}"], team.groups, remedy="All must pass the same.")
    if rank is not None and (type(rank) is not int or not 0 <= rank < world_size()):
        raise ValueError(f"{argument}={rank!r} is not a rank in a world of {world_size()}.")
