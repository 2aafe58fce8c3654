"""Which parameters and inner units a unit has, kept true as the user changes the model."""

from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from hyper_parallel.sharding import registry
from hyper_parallel.sharding.param import HSDPParamV2, Slot
from hyper_parallel.sharding.param_group import HSDPParamGroup
from hyper_parallel.sharding.scan import OWNED, Scan
from hyper_parallel.torch_internals.modules import mark_managed, own_modules, own_parameters

if TYPE_CHECKING:
    from hyper_parallel.sharding.state import HSDPStateV2


class Structure:
    """A snapshot of the modules' tables, cheap enough to compare at every step."""

    def __init__(self, scan: Scan) -> None:
        self._parameters = [own_parameters(module) for module in scan.names]
        self._children = [own_modules(module).values() for module in scan.names]
        self._seen = self._now()

    def _now(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._parameters)), list(chain.from_iterable(self._children))

    def untouched(self) -> bool:
        return self._now() == self._seen


def _still_shown(param: HSDPParamV2) -> bool:
    return any(own_parameters(m).get(name) is param.sharded_param for m, name in param.slots)


def _claim(unit: "HSDPStateV2", scan: Scan, keep_ties: bool) -> dict[Slot, HSDPParamV2]:
    slots, adopted = {}, set()
    unit.strays = []
    for slot, tensor in scan.parameters():
        param, previous = registry.param_of(tensor), unit.slots.get(slot)
        if slot in unit.ignored:
            continue
        if param is None and previous is not None and previous.fits(tensor):
            if previous not in adopted and (keep_ties or not _still_shown(previous)):
                adopted.add(previous)
                previous.adopt(tensor)
            param = previous if previous in adopted else None
        if param is not None:
            slots[slot] = param
        elif tensor.requires_grad or previous is not None:
            unit.strays.append(slot)
    return slots


def _group_key(param: HSDPParamV2) -> Any:
    if len(param.units) > 1:
        return param
    return param.parallel.key, param.dtypes, param.color, type(param.local)


def regroup(unit: "HSDPStateV2") -> None:
    members: dict[Any, list[HSDPParamV2]] = {}
    for param in unit.hsdp_params:
        members.setdefault(_group_key(param), []).append(param)
    groups = []
    for params in members.values():
        group = getattr(params[0], "group", None)
        if not (
            group is not None
            and (group.params, group.dtypes, group.unit)
            == (params, params[0].dtypes, params[0].units[0])
        ):
            if group is not None:
                group.detach_from_shards()
            group = HSDPParamGroup(params)
        group.find_slots()
        if not group.parked:
            group.pack()
        groups.append(group)
    unit.param_groups = groups


@torch.inference_mode(False)
@torch.no_grad()
def resync(unit: "HSDPStateV2", keep_ties: bool) -> Scan:
    """With `keep_ties`, replacing one alias of a tied weight replaces all, as loading does."""
    shown = [group for group in unit.param_groups if group.shows_full]
    for group in shown:
        group.show_shards()
    scan = Scan(unit.modules)
    slots = _claim(unit, scan, keep_ties)
    affected = dict.fromkeys([*unit.slots.values(), *slots.values()])
    for slot, param in unit.slots.items():
        if slots.get(slot) is not param and slot not in unit.strays and slot in param.slots:
            param.slots.remove(slot)
    for slot, param in slots.items():
        if slot not in param.slots:
            param.slots.append(slot)
    unit.slots = {slot: unit.slots[slot] for slot in unit.strays if slot in unit.slots} | slots
    unit.hsdp_params = list(dict.fromkeys(unit.slots.values()))
    kept = set(unit.hsdp_params)
    sharers = {other: None for param in affected for other in param.units if other is not unit}
    for param in affected:
        if param not in kept:
            param.units = [other for other in param.units if other is not unit]
            continue
        if unit not in param.units:
            param.units.append(unit)
        param.adopt(param.sharded_param)
        if not unit.strays:
            param.show(param.sharded_param)
    for other in (unit, *sharers):
        regroup(other)
    for inner in scan.inner:
        inner.parent = inner.parent or unit
    for other in (*sharers, *scan.inner):
        unit.scheduler.merge(other.scheduler)
    unit.children = [inner for inner in scan.inner if inner.parent is unit]
    for module in scan.names:
        mark_managed(module)
        vars(module)[OWNED] = True
    for group in shown:
        if group.is_gathered:
            group.show_full()
    return scan
