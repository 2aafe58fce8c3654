"""Makes `GradScaler` skip a step on all ranks or on none."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.groups import carrier
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.events import record_event
from hyper_parallel.sharding.params.spec import is_on_our_mesh, mesh_device
from hyper_parallel.torch_internals.tensors import bump_versions


@contextlib.contextmanager
def unscaling(grads: list[DTensor], found_inf: torch.Tensor) -> Iterator[None]:
    """Wait for GradScaler's scale and flag, and afterwards share the flag among the ranks.

    For offloaded gradients it downloads both, and does not wait. Its own sharing looks at the
    first gradient's placements only, and sends from the host to NCCL.
    """
    if found_inf.device == HOST:
        for device in {mesh_device(grad) for grad in grads if is_on_our_mesh(grad)} - {HOST}:
            record_event(device).synchronize()
    yield
    bump_versions(grads)
    groups = {
        grad.device_mesh.get_group(dim): None
        for grad in {(g.device_mesh, g.placements): g for g in grads}.values()
        for dim, placement in enumerate(grad.placements)
        if not placement.is_replicate()
    }
    RankSet(groups).announce("unscales gradients")
    for group in groups:
        staged = found_inf.to(carrier(group, found_inf.device))
        dist.all_reduce(staged, dist.ReduceOp.MAX, group)
        found_inf.copy_(staged)
