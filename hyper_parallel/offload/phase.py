"""Lending the whole device to something else, such as generation, for a while."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from hyper_parallel.offload.optimizer import (
    offload_optimizer_states,
    onload_optimizer_states,
    optimizer_states_offloaded,
)
from hyper_parallel.sharding import states_in, units_on_host


@contextlib.contextmanager
def offloaded(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Iterator[None]:
    """Inside, the weights, buffers, gradients and optimizer state take no device memory.

    On exit all is as it was, pending gradients included. What was offloaded before stays so. All
    ranks of the model's mesh must enter and leave.

    Args:
        model: A sharded model.
        optimizer: If given, its state goes to the host too.
    """
    states = states_in(model)
    if not states:
        raise ValueError(
            f"This {type(model).__name__} is not sharded. Call fully_shard on it first."
        )
    with contextlib.ExitStack() as undo:
        if optimizer is not None and not optimizer_states_offloaded(optimizer):
            offload_optimizer_states(optimizer)
            undo.callback(onload_optimizer_states, optimizer)
        undo.enter_context(units_on_host(states))
        yield
