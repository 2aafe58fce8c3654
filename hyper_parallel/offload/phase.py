"""Lending the whole device to something else, such as generation, for a while."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from hyper_parallel.device.discovery import HOST
from hyper_parallel.offload.optimizer import (
    offload_optimizer_states,
    onload_optimizer_states,
    optimizer_states_offloaded,
)
from hyper_parallel.sharding import parking
from hyper_parallel.sharding.param_group import HSDPParamGroup
from hyper_parallel.sharding.tree import units_in


def _move_gradients(groups: Sequence[HSDPParamGroup], *, onload: bool) -> None:
    for group in groups:
        reduced = [g for param in group.params if (g := param.sharded_param.grad) is not None]
        parking.move_tensors(reduced, group.params[0].home if onload else HOST)
        parking.move_tensors(group.pending_gradients(), group.parallel.device if onload else HOST)


@contextlib.contextmanager
def offloaded(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Iterator[None]:
    """Inside, the weights, buffers, gradients and optimizer state take no device memory.

    On exit all is as it was, pending gradients included. What was offloaded before stays so. All
    ranks of the model's mesh must enter and leave.

    Args:
        model: A sharded model.
        optimizer: If given, its state goes to the host too.
    """
    units = units_in(model)
    if not units:
        raise ValueError(
            f"This {type(model).__name__} is not sharded. Call fully_shard on it first."
        )
    with contextlib.ExitStack() as undo:
        if optimizer is not None and not optimizer_states_offloaded(optimizer):
            offload_optimizer_states(optimizer)
            undo.callback(onload_optimizer_states, optimizer)
        present = [unit for unit in units if not unit.buffers_parked]
        undo.callback(parking.unpark, present, parking.ONLOAD)
        parking.park(present, parking.ONLOAD)
        if training := [unit for unit in units if unit.gradients_allowed]:
            undo.callback(lambda: _move_gradients(parking.groups_of(training), onload=True))
            undo.callback(parking.allow_gradients, training)
            _move_gradients(parking.groups_of(training), onload=False)
            parking.forbid_gradients(training)
        yield
