"""What happens once, before a module tree first runs or is saved."""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from hyper_parallel.comm import groups as comm
from hyper_parallel.comm.mesh import DataParallel
from hyper_parallel.comm.order import Order
from hyper_parallel.sharding.flat import Flat
from hyper_parallel.sharding.host_memory import place_on_host
from hyper_parallel.sharding.param import HSDPParamV2
from hyper_parallel.sharding.param_group import HSDPParamGroup, groups_of
from hyper_parallel.torch_internals.modules import without_wrappers

if TYPE_CHECKING:
    from hyper_parallel.sharding.state import HSDPStateV2


def name_everything(units: Sequence["HSDPStateV2"]) -> None:
    """Give units and parameters their names in the outermost sharded module."""
    names: dict[torch.nn.Module, str] = {}
    for root in (unit for unit in units if unit.parent is None):
        for top in root.modules:
            for name, module in top.named_modules():
                names.setdefault(module, without_wrappers(name))
    for unit in units:
        unit.name = ", ".join(names.get(each) or type(each).__name__ for each in unit.modules)
        unit.module_names = names
        for param in unit.hsdp_params:
            param.name = unit.name_of(param.slots[0])


def _listing(params: Sequence[HSDPParamV2]) -> str:
    return "".join(f"\n  {param.name} ({param.local.device})" for param in params)


def _problem(units: Sequence["HSDPStateV2"]) -> str | None:
    params = [p for p in {p: None for u in units for p in u.hsdp_params} if not p.group.parked]
    misplaced = [param for param in params if param.local.device != param.home]
    on_meta = [param for param in misplaced if param.local.is_meta]
    off_host = [p for p in misplaced if p.storage.offload and not p.local.is_meta]
    off_device = [p for p in misplaced if not (p.storage.offload or p.local.is_meta)]
    problems = []
    if on_meta:
        problems.append(
            f"These parameters are still on the meta device:{_listing(on_meta)}\nCall "
            f"model.to_empty(device='{on_meta[0].home.type}') and then initialise or load them."
        )
    if off_host:
        problems.append(
            "With CPUOffloadPolicy, parameters must be on the CPU, but these are not:"
            f"{_listing(off_host)}\nMaterialise them with model.to_empty(device='cpu') or move "
            "them with model.to('cpu'), and do not move the sharded model to the device."
        )
    if off_device:
        problems.append(
            f"These parameters are not on the mesh's device:{_listing(off_device)}\nCall "
            f"model.to('{off_device[0].home}'), or shard with offload_policy=CPUOffloadPolicy()."
        )
    if any(unit.strays for unit in units):
        name_everything(units[0].scheduler.units)
        strays = [unit.name_of(slot) for unit in units for slot in unit.strays]
        problems.append(
            "These parameters were added or replaced after fully_shard, so nothing would average "
            f"their gradients: {', '.join(strays)}. Change the model before you shard it, or "
            "call fully_shard on the new modules."
        )
    return "\n".join(problems) or None


def _description(param: HSDPParamV2) -> str:
    where, group = param.distribution, param.group
    frozen = "" if param.sharded_param.requires_grad else ", frozen"
    return (
        f"{param.name} with shape {where.shape} and dtype {param.dtype} ({where.placements}, in "
        f"{group.name}, sent as {group.compute_dtype} and {group.reduce_dtype} in "
        f"{len(group.layout.buckets)} buckets{frozen})"
    )


def _compare(parallel: DataParallel, lines: list[str], problem: str | None) -> str | None:
    """The first problem that any rank of the mesh has. All is well in one small collective."""
    digest = zlib.crc32("\n".join(lines).encode())
    highest, negated_lowest, failed = comm.max_over(
        [digest, -digest, problem is not None], parallel.groups
    )
    if not failed and highest == -negated_lowest:
        return None
    mine = (torch.distributed.get_rank(), lines, problem)
    reports = comm.gather_objects(mine, parallel.groups)
    for rank, _, found in reports:
        if found is not None:
            return problem or f"On rank {rank}: {found}"
    first_rank, first_lines, _ = reports[0]
    for index in range(max(len(report[1]) for report in reports)):
        (expected,) = first_lines[index : index + 1] or ["no more parameters"]
        for rank, other_lines, _ in reports:
            (actual,) = other_lines[index : index + 1] or ["no more parameters"]
            if actual != expected:
                return (
                    f"The ranks built different models: rank {first_rank} has {expected}, but "
                    f"rank {rank} has {actual}. Build and shard the same model on every rank."
                )
    return None


def _make_replicas_equal(group: HSDPParamGroup) -> None:
    flat, numel = group.shards.flat, group.layout.numel
    assert flat is not None
    step = comm.STAGING_BYTES // group.dtype.itemsize
    for transport in group.parallel.replicas:
        device = comm.carrier(transport.group, group.params[0].local.device)
        for start in range(0, numel, step):
            staged = torch.zeros(min(step, numel - start), dtype=group.dtype, device=device)
            window = Flat([(start, staged)])
            if transport.rank == 0:
                window.copy_from(flat)
            comm.broadcast_(staged, transport.group)
            if transport.rank != 0 and not comm.is_fake(transport.group):
                flat.copy_from(window)
            del staged, window


@torch.inference_mode(False)
def initialize(units: Sequence["HSDPStateV2"]) -> list[Order]:
    """Collective. Returns the orders of the meshes in use."""
    for unit in units:  # which grows if one has gained a sharded module
        unit.resync()
    units = sorted(units[0].scheduler.units, key=lambda unit: unit.serial)
    name_everything(units)
    meshes = {unit.parallel.order: unit.parallel for unit in reversed(units)}
    lines: dict[Order, list[str]] = {order: [] for order in meshes}
    for param in (param for unit in units for param in unit.hsdp_params):
        meshes.setdefault(param.parallel.order, param.parallel)
        lines.setdefault(param.parallel.order, []).append(_description(param))
    problem = _problem(units)
    for order, parallel in meshes.items():
        order.raise_if_diverged()
        problem = _compare(parallel, lines[order], problem) or problem
    if problem is not None:
        raise RuntimeError(problem)
    for order in meshes:
        order.connect()
    groups = groups_of(units)
    for group in groups:
        group.parallel.connect()
        group.make_process_groups()
    with torch.no_grad():
        for group in groups:
            if not all(param.replicas_equal for param in group.params):
                _make_replicas_equal(group)
                for param in group.params:
                    param.replicas_equal = True
    _finish(units)
    return list(meshes)


@torch.inference_mode(False)
def revalidate(units: Sequence["HSDPStateV2"]) -> None:
    """For units that the user has changed since."""
    if (problem := _problem(units)) is not None:
        raise RuntimeError(problem)
    _finish(units)


def _finish(units: Sequence["HSDPStateV2"]) -> None:
    place_on_host([group for unit in units for group in unit.param_groups], for_training=True)
    for unit in units:
        unit.move_buffers()
        unit.validated = True
