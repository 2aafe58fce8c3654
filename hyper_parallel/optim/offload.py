"""Lends the device to something else, such as generation, between phases of training."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from hyper_parallel.optim.mover import mover_of
from hyper_parallel.optim.state import innermost
from hyper_parallel.sharding import states_in, units_on_host


@torch.inference_mode(False)
def offload_optimizer_states(optimizer: Optimizer) -> None:
    """Move all of the optimizer's state to the host, until `onload_optimizer_states`.

    Meanwhile its state dict can be read and loaded, but it cannot step. Calling it again does
    nothing. It does not communicate, so a rank may call it alone.

    Args:
        optimizer: The optimizer, or a wrapper around it.
    """
    mover_of(optimizer).offload(innermost(optimizer))


@torch.inference_mode(False)  # tensors made in inference mode could never be stepped
def onload_optimizer_states(optimizer: Optimizer) -> None:
    """Undo `offload_optimizer_states`. It does nothing if the state is not offloaded.

    It does not communicate, so a rank may call it alone.

    Args:
        optimizer: The optimizer, or a wrapper around it.
    """
    mover_of(optimizer).onload(innermost(optimizer))


@contextlib.contextmanager
def offloaded(model: nn.Module, optimizer: Optimizer | None = None) -> Iterator[None]:
    """Keep the weights, buffers, gradients and optimizer state on the host for a block of code.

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
        if optimizer is not None and not mover_of(optimizer).is_offloaded:
            offload_optimizer_states(optimizer)
            undo.callback(onload_optimizer_states, optimizer)
        undo.enter_context(units_on_host(states))
        yield
