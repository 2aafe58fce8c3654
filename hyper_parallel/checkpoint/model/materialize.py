"""Gives memory to a model that was built on the meta device."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from hyper_parallel.checkpoint.tensors.placement import storage_device
from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.sharding import param_of, states_touching
from hyper_parallel.torch_internals.dtensor import local_or_self


@torch.no_grad()
def materialize(
    tensors: Iterable[torch.Tensor], if_unmanaged: Callable[[torch.Tensor], torch.device]
) -> None:
    """Give the meta ones uninitialised memory. They stay the same objects, so ties hold.

    A unit's parameter goes to its storage device, and any other tensor where `if_unmanaged` says.
    """
    for tensor in tensors:
        if tensor.is_meta:
            device = if_unmanaged(tensor) if param_of(tensor) is None else storage_device(tensor)
            fresh = sharded_like(tensor, torch.empty_like(local_or_self(tensor), device=device))
            if isinstance(tensor, nn.Parameter):
                fresh = nn.Parameter(fresh, tensor.requires_grad)
            vars(fresh).update(vars(tensor))
            torch.utils.swap_tensors(tensor, fresh)


def materialize_parameters(model: nn.Module) -> None:
    """All of them, and pack the shards, so that a file can be read straight into its place."""
    states = states_touching(model)
    device = states[0].mesh_info.device if states else HOST
    materialize(model.parameters(), lambda _: device)
    for state in states:
        state.resync(keep_ties=True)
