"""Process groups and meshes."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

# torch 2.13 renamed these two, and warns at the old names.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def one_launch(group: dist.ProcessGroup) -> Any:
    """A context whose collectives, all of one kind, are launched together when it exits."""
    return distributed_c10d._coalescing_manager(group)


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    try:
        return group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):  # a backend need not expose its options
        return dist.default_pg_timeout


def new_groups_split_the_world(parent: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether `new_group` would be collective over all ranks, as after `device_id=` on NCCL."""
    return (
        distributed_c10d._get_default_group().bound_device_id is not None
        and device.type != "cpu"
        and parent._get_backend(device).supports_splitting
    )


def concatenate_meshes(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes))


def flatten_mesh(mesh: DeviceMesh, name: str) -> DeviceMesh:
    return mesh._flatten(name)
