"""What happens once, before a module tree first runs or is saved."""

import functools
import logging
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.comm.groups import carrier, is_fake
from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.comm.order import Order
from hyper_parallel.comm.ranks import Problem
from hyper_parallel.comm.whole import mover
from hyper_parallel.sharding.group.host_memory import place_on_host
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.flat import Flat
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.sharding.unit.averaging import has_unaveraged_dims, replica_problem
from hyper_parallel.sharding.unit.membership import Membership, slot_name
from hyper_parallel.torch_internals.modules import without_wrappers

Tree = Sequence[Membership]
"""All the units of a scheduler, in the order in which they were made."""


def _module_names(tree: Tree) -> dict[nn.Module, str]:
    """Each module's name in the outermost sharded module."""
    names: dict[nn.Module, str] = {}
    for root in (members.unit for members in tree if members.unit.parent is None):
        for top in root.modules:
            for name, module in top.named_modules():
                names.setdefault(module, without_wrappers(name))
    return names


def _give_names(tree: Tree) -> None:
    names = _module_names(tree)
    for members in tree:
        unit = members.unit
        unit.label.name = ", ".join(names.get(each) or type(each).__name__ for each in unit.modules)
        for param in members.params:
            param.name = slot_name(names, param.slots[0])


def _as_lines(params: Sequence[HSDPParamV2]) -> str:
    return "".join(f"\n  {param.name} ({param.local.device})" for param in params)


def _problem(checked: Sequence[Membership], tree: Callable[[], Tree]) -> str | None:
    """An error message for all that this rank finds wrong with these units, or `None`."""
    groups = groups_of(members.unit for members in checked)
    resident = {param for group in groups if group.host.is_resident for param in group.params}
    params = dict.fromkeys(p for members in checked for p in members.params if p in resident)
    misplaced = [param for param in params if param.local.device != param.storage_device]
    on_meta = [param for param in misplaced if param.local.is_meta]
    off_host = [p for p in misplaced if p.policy.offload and not p.local.is_meta]
    off_device = [p for p in misplaced if not (p.policy.offload or p.local.is_meta)]
    problems = []
    if on_meta:
        problems.append(
            f"These parameters are still on the meta device:{_as_lines(on_meta)}\nCall model."
            f"to_empty(device='{on_meta[0].storage_device.type}') and then initialise or load them."
        )
    if off_host:
        problems.append(
            "With CPUOffloadPolicy, parameters must be on the CPU, but these are not:"
            f"{_as_lines(off_host)}\nMaterialise them with model.to_empty(device='cpu') or move "
            "them with model.to('cpu'), and do not move the sharded model to the device."
        )
    if off_device:
        problems.append(
            f"These parameters are not on the mesh's device:{_as_lines(off_device)}\nCall model."
            f"to('{off_device[0].storage_device}'), or shard with "
            "offload_policy=CPUOffloadPolicy()."
        )
    if unmanaged := [slot for members in checked for slot in members.unmanaged]:
        names = _module_names(tree())
        problems.append(
            "These parameters were added or replaced after fully_shard, so nothing would average "
            f"their gradients: {', '.join(slot_name(names, slot) for slot in unmanaged)}. Change "
            "the model before you shard it, or call fully_shard on the new modules."
        )
    for members in checked:
        unmatched = (
            each.problem(members.unit.name, after_backward=False) for each in members.listings
        )
        problems += filter(None, unmatched)
    return "\n".join(problems) or None


def _description(param: HSDPParamV2, group: HSDPParamGroup) -> str:
    """One line with all about a parameter that must be the same on every rank."""
    where = param.sharding_spec
    frozen = "" if param.sharded_param.requires_grad else ", frozen"
    return (
        f"{param.name} with shape {where.shape} and dtype {param.dtype} ({where.placements}, in "
        f"{group.name}, sent as {group.dtypes.compute} and {group.dtypes.reduce} in "
        f"{len(group.layout.buckets)} buckets{frozen})"
    )


def _compare(mesh_info: MeshInfo, lines: list[str], problem: str | None) -> str | None:
    """The first problem that any rank of the mesh has, or difference in `lines`. Collective."""
    found = mesh_info.ranks.compare(lines, problem)
    if isinstance(found, Problem):
        return problem or f"On rank {found.rank}: {found.text}"
    if found is None:
        return None
    return (
        f"The ranks built different models: rank {found.rank} has "
        f"{found.fact or 'no more parameters'}, but rank {found.other_rank} has "
        f"{found.other_fact or 'no more parameters'}. Build and shard the same model on every rank."
    )


def _mixed_copies(unit: Unit) -> str | None:
    """Collective. Describe the problem if the ranks set up different copies of one unit.

    Only ranks that have made equally many copies can be compared.
    """
    mesh_info, mine = unit.mesh_info, (len(unit.copy_numbers), unit.copy_number)
    found = set(mesh_info.ranks.gather_objects(mine))
    if len(found) == len({made for made, _ in found}):
        return None
    return (
        f"The ranks run different deep copies of {unit.name}: this one runs copy "
        f"{unit.copy_number} of {len(unit.copy_numbers)}. Use them in one order on every rank."
    )


def _make_replicas_equal(group: HSDPParamGroup) -> None:
    """Broadcast the first replica's shards to the others, through a bounded buffer."""
    flat, numel, dtype = group.shards.flat, group.layout.numel, group.dtypes.shard
    assert flat is not None
    step = mover.STAGING_BYTES // dtype.itemsize
    for transport in group.mesh_info.replicas:
        device = carrier(transport.group, group.params[0].local.device)
        for start in range(0, numel, step):
            staged = torch.zeros(min(step, numel - start), dtype=dtype, device=device)
            window = Flat([(start, staged)])
            if transport.rank == 0:
                window.copy_from(flat)
            dist.broadcast(staged.view(torch.uint8), group=transport.group, group_src=0)
            if transport.rank != 0 and not is_fake(transport.group):
                flat.copy_from(window)
            del staged, window


def _log_model(units: Sequence[Unit]) -> None:
    """Tell a job that was written for FSDP2 what we have sharded, on its mesh's first rank."""
    root = max(reversed(units), key=lambda unit: unit.parent is None)
    if root.settings.replaces_fsdp2 and not any(root.mesh_info.mesh.get_coordinate() or ()):
        meshes = dict.fromkeys(
            f"{info.size // info.shard_count} x {info.shard_count} {info.device.type}"
            for info in (unit.mesh_info for unit in reversed(units))
        )
        _warn_once(
            f"hyper_parallel sharded {root.name} in place of FSDP2. Units: {len(units)}. "
            f"Mesh (replicas x shards): {', '.join(meshes)}."
        )


# A warning shows where logging is not set up. Blocks that have no root would each repeat it.
_warn_once = functools.cache(logging.getLogger("hyper_parallel").warning)


@torch.inference_mode(False)
def initialize(tree: Tree) -> list[Order]:
    """Name and check the units, connect their meshes, and make replicas equal.

    All ranks of those meshes must call it, and all raise if any finds a problem. Returns the
    `Order` of each mesh.
    """
    _give_names(tree)
    units = [members.unit for members in tree]
    groups = groups_of(units)
    meshes = {unit.mesh_info.order: unit.mesh_info for unit in reversed(units)}
    lines: dict[Order, list[str]] = {order: [] for order in meshes}
    described = {param: _description(param, group) for group in groups for param in group.params}
    for param in (param for members in tree for param in members.params):
        meshes.setdefault(param.mesh_info.order, param.mesh_info)
        lines.setdefault(param.mesh_info.order, []).append(described[param])
    problem = _problem(tree, lambda: tree)
    for order, mesh_info in meshes.items():
        own = [unit for unit in units if unit.mesh_info.order is order]
        serial = min((unit.label.serial for unit in own), default=-1)
        order.announce_call(f"sets a model up\0{serial}", None)
        copies = [unit for unit in own if unit.copy_number]
        origins = [f"a deep copy of unit {unit.label.serial} ({unit.name})" for unit in copies]
        problem = _compare(mesh_info, origins + lines[order], problem) or problem
        if copies and problem is None:
            problem = _mixed_copies(copies[0])
    if problem is not None:
        raise RuntimeError(problem)
    for order in meshes:
        order.connect()
    for unit in units:
        unit.take_own_serial()
        for group in unit.groups_to_gather():
            group.connect(unit.settings.reshard_after_forward)
    new = [group for group in groups if not all(param.replicas_equal for param in group.params)]
    params = [param for group in new for param in group.params]
    with torch.no_grad():
        for group in new:
            _make_replicas_equal(group)
    if any(has_unaveraged_dims(param) for param in params):
        problem = replica_problem(params)
        for mesh_info in meshes.values():
            problem = _compare(mesh_info, [], problem)
        if problem is not None:
            raise RuntimeError(problem)
    for param in params:
        param.replicas_equal = True
    _finish(tree)
    _log_model(units)
    return list(meshes)


@torch.inference_mode(False)
def revalidate(changed: Sequence[Membership], tree: Callable[[], Tree]) -> None:
    """Check and place the units that the user has changed since `initialize`, on this rank."""
    if (problem := _problem(changed, tree)) is not None:
        raise RuntimeError(problem)
    _finish(changed)


def _finish(checked: Sequence[Membership]) -> None:
    """Allocate the units' host memory, move their buffers, and mark them as validated."""
    place_on_host(groups_of(members.unit for members in checked), for_training=True)
    for members in checked:
        members.move_buffers()
        members.is_validated = True
