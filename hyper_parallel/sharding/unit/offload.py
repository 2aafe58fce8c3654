"""Moves a unit's shards, buffers and gradients off the device, and back."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.pool import HOST_POOL
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.events import awaiting_copies
from hyper_parallel.device.memory import return_cached_memory
from hyper_parallel.device.pinned import HostLoan, allocate_host
from hyper_parallel.device.storages import copies_on
from hyper_parallel.host.shards import Away
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.flat import Flat
from hyper_parallel.sharding.runtime.keeping.budget import budget_of
from hyper_parallel.sharding.unit.state import HSDPStateV2
from hyper_parallel.sharding.unit.tree import groups_in
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.modules import own_buffers
from hyper_parallel.torch_internals.patches import set_wrapper_data

States = Sequence[HSDPStateV2]


def _idle_groups(states: States) -> list[HSDPParamGroup]:
    """The units' groups, brought up to date. Raises inside a forward or backward."""
    for state in states:
        if state.scheduler.is_inside_a_pass():
            raise RuntimeError(
                f"{state.unit.name} is in a forward or backward, so it needs its memory."
            )
        state.members.refresh()
    return groups_in(states)


def _on_device(group: HSDPParamGroup) -> bool:
    return group.params[0].storage_device != HOST and group.shards.flat is not None


@torch.inference_mode(False)
@torch.no_grad()
def offload_shards(states: States, reason: Away, color: str | None = None) -> None:
    """Move the shards, or one colour's, to the host until `onload_shards` for the same reason."""
    groups = [g for g in _idle_groups(states) if color is None or g.params[0].color == color]
    leaving = dict.fromkeys(g for g in groups if g.host.is_resident and _on_device(g))
    roomless = [group for group in leaving if group.host.room is None and group.shards.is_plain]
    pieces = [group.layout.piece_bytes(group.dtypes.shard.itemsize) for group in roomless]
    for group, sizes, runs in zip(roomless, pieces, allocate_host(pieces, pin=True), strict=True):
        room = HostLoan(sizes, pin=True)
        room.runs = runs
        group.host.set_room(room)
    for group in groups:
        group.detach_from_shards()
    copies = {}
    with awaiting_copies({group.mesh_info.device for group in leaving}):
        for group in leaving:
            if group.host.room is not None and group.shards.flat is not None:
                runs = group.host.room.lend()
                copies[group] = Flat.on_host(group.layout, runs, group.dtypes.shard)
                copies[group].copy_from(group.shards.flat, non_blocking=True)
    for group in groups:
        if group in leaving:
            group.shards.offload_to(copies.get(group))
        group.host.leave(reason, moved=group in leaving)
    if reason is Away.OFFLOADED:
        for state in states:
            state.members.buffers_offloaded = True
        move_tensors(_buffers(states), HOST)
    return_cached_memory({state.mesh_info.device for state in states})


@torch.inference_mode(False)
@torch.no_grad()
def onload_shards(states: States, reason: Away) -> None:
    """Undo `offload_shards`. Shards that are also away for another reason stay on the host."""
    groups = _idle_groups(states)
    returning = {group for group in groups if group.host.state is reason and _on_device(group)}
    # The user may still hold the host's copy, and write to it.
    with awaiting_copies({group.mesh_info.device for group in returning}):
        for group in groups:
            if group in returning:
                group.shards.onload()
            group.host.come_back(reason)
    for state in states:
        if reason is Away.OFFLOADED and state.members.buffers_offloaded:
            state.members.buffers_offloaded = False
            move_tensors(_buffers([state]), state.mesh_info.device)
    for device in {g.mesh_info.device for g in returning if g.settings.memory is not None}:
        budget_of(device).restart()  # what had the device meanwhile never stands beside a step


def _buffers(states: States) -> list[torch.Tensor]:
    tables = (own_buffers(module) for state in states for module in state.members.modules)
    return [buffer for table in tables for buffer in table.values() if buffer is not None]


@torch.inference_mode(False)
@torch.no_grad()
def move_tensors(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Move tensors in place. Views of one storage travel, and stay, together."""
    found = [(tensor, dtensor.local_or_self(tensor).detach()) for tensor in tensors]
    leaving = [(t, local) for t, local in found if local.device != device and not local.is_meta]
    copies = copies_on(device, [local for _, local in leaving])
    for (tensor, _), new in zip(leaving, copies, strict=True):
        if isinstance(tensor, DTensor):
            set_wrapper_data(tensor, dtensor.wrap(new, dtensor.spec_of(tensor)))
        else:
            tensor.data = new


def forbid_gradients(states: States) -> None:
    """Make a backward through these units an error, and return cached memory to the driver."""
    _idle_groups(states)
    for state in states:
        state.unit.settings.gradients_allowed = False
    HOST_POOL.clear()
    return_cached_memory({state.mesh_info.device for state in states})


def allow_gradients(states: States) -> None:
    for state in states:
        state.unit.settings.gradients_allowed = True


def drop_gradients(states: States) -> None:
    """Drop the units' gradients, both reduced and pending."""
    for group in _idle_groups(states):
        group.gradients.drop()
        for param in group.params:
            param.clear_reduced_gradient()


def _move_gradients(states: States, *, onload: bool) -> None:
    for group in groups_in(states):
        reduced = [g for param in group.params if (g := param.sharded_param.grad) is not None]
        move_tensors(reduced, group.params[0].storage_device if onload else HOST)
        move_tensors(group.gradients.tensors(), group.mesh_info.device if onload else HOST)


@contextlib.contextmanager
def units_on_host(states: States) -> Iterator[None]:
    """Keep weights, buffers and gradients on the host for a block. What was there before stays."""
    with contextlib.ExitStack() as undo:
        present = [state for state in states if not state.members.buffers_offloaded]
        undo.callback(onload_shards, present, Away.OFFLOADED)
        offload_shards(present, Away.OFFLOADED)
        if training := [state for state in states if state.unit.settings.gradients_allowed]:
            undo.callback(_move_gradients, training, onload=True)
            undo.callback(allow_gradients, training)
            _move_gradients(training, onload=False)
            forbid_gradients(training)
        yield
