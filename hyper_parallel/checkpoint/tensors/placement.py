"""On which device loaded state belongs."""

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.device.discovery import HOST, default_device_type, rank_device
from hyper_parallel.optim.mover import mover_of
from hyper_parallel.sharding import param_of
from hyper_parallel.torch_internals.dtensor import local_or_self


def storage_device(tensor: torch.Tensor, default: torch.device | None = None) -> torch.device:
    """Where a model's tensor is or, if that is the meta device, where it should go."""
    if not tensor.is_meta:
        return local_or_self(tensor).device
    if (ours := param_of(tensor)) is not None:
        return ours.storage_device
    if isinstance(tensor, DTensor):
        return rank_device(tensor.device_mesh.device_type)
    return default or rank_device(default_device_type())


def state_device(optimizer: Optimizer, param: torch.Tensor) -> torch.device:
    """Where new state for `param` is built."""
    return HOST if mover_of(optimizer).uses_host else storage_device(param)
