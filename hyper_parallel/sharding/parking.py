"""Moves a unit's shards, buffers and gradients off the device, and back."""

from collections.abc import Iterable, Sequence

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.pool import HOST_POOL
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.pinned import HostLoan, allocate_host, flat_tensor
from hyper_parallel.device.worker import awaiting_copies, return_cached_memory
from hyper_parallel.sharding.flat import Flat
from hyper_parallel.sharding.param_group import HSDPParamGroup, groups_of
from hyper_parallel.sharding.state import HSDPStateV2
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.modules import own_buffers
from hyper_parallel.torch_internals.patches import set_wrapper_data
from hyper_parallel.torch_internals.tensors import storage_id

ONLOAD, RESET = "onload_weights()", "reset_param_storage()"


def _settle(units: Sequence[HSDPStateV2]) -> None:
    for unit in units:
        unit.scheduler.recover()
        if not unit.scheduler.is_idle:
            raise RuntimeError(f"{unit.name} is in a forward or backward, so it needs its memory.")
        unit.refresh()


def _on_device(group: HSDPParamGroup) -> bool:
    return group.params[0].home != HOST and group.shards.flat is not None


@torch.inference_mode(False)
@torch.no_grad()
def park(units: Sequence[HSDPStateV2], remedy: str, color: str | None = None) -> None:
    """Move the shards, or one colour's, to the host until `unpark` with the same `remedy`."""
    _settle(units)
    groups = [g for g in groups_of(units) if color is None or g.params[0].color == color]
    leaving = [group for group in groups if not group.parked and _on_device(group)]
    roomless = [group for group in leaving if group.parking is None and group.shards.is_plain]
    pieces = [group.layout.piece_bytes(group.dtype.itemsize) for group in roomless]
    for group, sizes, runs in zip(roomless, pieces, allocate_host(pieces, pin=True), strict=True):
        group.parking = HostLoan(sizes, pin=True)
        group.parking.runs = runs
    for group in groups:
        group.detach_from_shards()
    copies = {}
    with awaiting_copies({group.parallel.device for group in leaving}):
        for group in leaving:
            if group.parking is not None and group.shards.flat is not None:
                copies[group] = Flat.on_host(group.layout, group.parking.lend(), group.dtype)
                copies[group].copy_from(group.shards.flat, non_blocking=True)
    for group in leaving:
        group.shards.leave_for(copies.get(group))
        group.times_parked += 1
    for group in groups:
        group.parked[remedy] = None
    if remedy == ONLOAD:
        for unit in units:
            unit.buffers_parked = True
        move_tensors(_buffers(units), HOST)
    return_cached_memory({unit.parallel.device for unit in units})


@torch.inference_mode(False)
@torch.no_grad()
def unpark(units: Sequence[HSDPStateV2], remedy: str) -> None:
    _settle(units)
    groups = groups_of(units)
    returning = {group for group in groups if list(group.parked) == [remedy] and _on_device(group)}
    # The user may still hold the host's copy, and write to it.
    with awaiting_copies({group.parallel.device for group in returning}):
        for group in groups:
            if group in returning:
                group.shards.come_home()
            group.parked.pop(remedy, None)
    for unit in units:
        if remedy == ONLOAD and unit.buffers_parked:
            unit.buffers_parked = False
            move_tensors(_buffers([unit]), unit.parallel.device)


def _buffers(units: Sequence[HSDPStateV2]) -> list[torch.Tensor]:
    tables = (own_buffers(module) for unit in units for module in unit.own_modules)
    return [buffer for table in tables for buffer in table.values() if buffer is not None]


@torch.inference_mode(False)
@torch.no_grad()
def move_tensors(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Each stays the same object. Views of one storage travel, and stay, together."""
    moved: dict[int | None, tuple[torch.Tensor, torch.UntypedStorage]] = {}
    for tensor in tensors:
        local = dtensor.local_or_self(tensor).detach()
        if local.device == device or local.is_meta:
            continue
        if type(local) is torch.Tensor and (key := storage_id(local)) is not None:
            if key not in moved:
                copy = flat_tensor(local.untyped_storage(), torch.uint8).to(device)
                moved[key] = (local, copy.untyped_storage())
            new = torch.empty(0, dtype=local.dtype, device=device)
            new.set_(moved[key][1], local.storage_offset(), local.shape, local.stride())
        else:
            new = local.to(device)
        if isinstance(tensor, DTensor):
            set_wrapper_data(tensor, dtensor.wrap(new, dtensor.spec_of(tensor)))
        else:
            tensor.data = new


def forbid_gradients(units: Sequence[HSDPStateV2]) -> None:
    _settle(units)
    for unit in units:
        unit.gradients_allowed = False
    HOST_POOL.clear()
    return_cached_memory({unit.parallel.device for unit in units})


def allow_gradients(units: Sequence[HSDPStateV2]) -> None:
    for unit in units:
        unit.gradients_allowed = True


def drop_gradients(units: Sequence[HSDPStateV2]) -> None:
    _settle(units)
    for group in groups_of(units):
        group.drop_pending_gradients()
        for param in group.params:
            param.clear_reduced_gradient()
