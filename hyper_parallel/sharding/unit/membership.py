"""Which modules and parameters a unit has, kept true as the user changes the model."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from hyper_parallel.layout import sending
from hyper_parallel.sharding.dispatch.tensor import watch
from hyper_parallel.sharding.group.autograd_hooks import GradientListener
from hyper_parallel.sharding.group.param_group import HSDPParamGroup, group_of, showing_shards
from hyper_parallel.sharding.params.param import HSDPParamV2, Slot, is_override, param_of
from hyper_parallel.sharding.runtime.unit import Unit
from hyper_parallel.sharding.unit.averaging import Listing
from hyper_parallel.sharding.unit.blank_buffers import converting_buffers
from hyper_parallel.torch_internals.modules import (
    is_parallelised_elsewhere,
    mark_managed,
    own_buffers,
    own_modules,
    own_parameters,
    running_statistics,
)

STATE = "_hsdp_state"
"""The attribute under which a sharded module keeps its `HSDPStateV2`."""
OWNED = "_hsdp_owned"
"""The attribute that marks a module as part of some unit."""


def owners_of(param: HSDPParamV2) -> list["Membership"]:
    """The memberships that hold `param`: several, for a weight that is tied across units.

    The first one's settings count.
    """
    return [owner for reference in param.owners if (owner := reference()) is not None]


class Scan:
    """Finds a unit's own modules, and the sharded modules directly inside it."""

    def __init__(self, tops: Sequence[nn.Module]) -> None:
        self.names: dict[nn.Module, str] = {}
        """The unit's own modules, each with its path from the top."""
        self.inner: list[nn.Module] = []
        self.holding: list[nn.Module] = []
        """The own modules that have own parameters in or beneath them."""
        self.trailing: set[nn.Module] = set()
        """The own modules that come after the last of the sharded ones."""
        self._tops = tops
        for top in tops:
            self._visit(top, "")
        self._parameters = [own_parameters(module) for module in self.names]
        self._children = [own_modules(module).values() for module in self.names]
        self._structure = self._structure_now()

    def _visit(self, module: nn.Module, path: str) -> bool:
        """Record `module` and its children, and return whether they hold own parameters."""
        if module in self.names:
            return True
        if STATE in vars(module) and module not in self._tops:
            self.inner.append(module)
            self.trailing.clear()
            return False
        if module not in self._tops and is_parallelised_elsewhere(module):
            return False
        self.names[module] = path
        self.trailing.add(module)
        holds = any(param is not None for param in own_parameters(module).values())
        for name, child in module.named_children():
            holds |= self._visit(child, f"{path}.{name}" if path else name)
        if holds:
            self.holding.append(module)
        return holds

    def _structure_now(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._parameters)), list(chain.from_iterable(self._children))

    def is_current(self) -> bool:
        """Whether no child or parameter has come or gone since. Cheap enough for every step."""
        return self._structure_now() == self._structure

    def parameters(self) -> Iterable[tuple[Slot, nn.Parameter]]:
        for module in self.names:
            for name, param in list(own_parameters(module).items()):
                if param is not None:
                    yield (module, name), param


def slot_name(names: dict[nn.Module, str], slot: Slot) -> str:
    """The dotted name of the parameter in `slot`, given its module's in `names`."""
    path = names.get(slot[0])
    return f"{path}.{slot[1]}" if path else slot[1]


def _is_still_registered(param: HSDPParamV2) -> bool:
    return any(own_parameters(m).get(name) is param.sharded_param for m, name in param.slots)


def _trailing_params(scan: Scan, params: Sequence[HSDPParamV2]) -> set[HSDPParamV2]:
    """Those that are worth sending apart from the rest. See Note [Trailing groups]."""
    if len(scan.inner) < 2:
        return set()
    found = {
        param
        for param in params
        if param.mesh_info.shards is not None and param.mesh_info.device.type != "cpu"
        if len(owners_of(param)) == 1 and all(module in scan.trailing for module, _ in param.slots)
    }
    size = sum(param.split.numel * param.dtypes.compute.itemsize for param in found)
    return found if size >= sending.LEAST_LAUNCH_BYTES else set()


class Membership:
    """Owns a unit's slots and parameters, and sorts them into groups."""

    def __init__(self, unit: Unit, ignored: set[Slot], on_change: Callable[[], None]) -> None:
        self.unit, self.ignored, self._on_change = unit, ignored, on_change
        self.params: list[HSDPParamV2] = []
        self.unmanaged: list[Slot] = []
        """The slots of parameters that were added or replaced after sharding."""
        self.is_frozen: dict[HSDPParamV2, bool] = {}
        """For each parameter, as it was when a memory budget first applied to it."""
        self._trailing: set[HSDPParamV2] = set()
        self._slots: dict[Slot, HSDPParamV2] = {}
        self._scan = Scan(())
        self.listings: list[Listing] = []
        self._ignored_now: Listing | None = None
        """Declares the ignored parameters, also after a conversion or a copy has replaced them."""
        self.is_validated = self.buffers_offloaded = False

    @property
    def modules(self) -> list[nn.Module]:
        """The unit's own modules, without those of the units inside."""
        return list(self._scan.names)

    def refresh(self) -> bool:
        """Catch up with the user's changes to the modules, before each outermost forward.

        Returns whether the unit needs validating again.
        """
        groups = self.unit.groups
        untouched = self._scan.is_current() and all(map(HSDPParamGroup.is_untouched, groups))
        if self.unmanaged or not untouched:
            self._on_change()
        for group in self.unit.groups:
            group.registration.begin_forward()
        return not self.is_validated

    @torch.inference_mode(False)
    @torch.no_grad()
    def rescan(self, listener: GradientListener, keep_ties: bool) -> tuple[Scan, list[Unit]]:
        """Find the unit's modules and parameters anew, and sort the parameters into groups.

        Returns the scan, and the other units that share, or shared, a parameter with this one. With
        `keep_ties`, replacing one alias of a tied weight replaces all, as loading does.
        """
        with showing_shards(self.unit.groups, with_edits=False):
            scan = Scan(self.unit.modules)
            slots = self._claim(scan, keep_ties)
            affected = dict.fromkeys([*self._slots.values(), *slots.values()])
            sharers = {other: None for p in affected for other in owners_of(p) if other is not self}
            self._move_slots(slots)
            self._update_owners(affected)
            self._follow_statistics()
            self._trailing = _trailing_params(scan, self.params)
            for members in (self, *sharers):
                members._regroup(listener)
        for module in scan.names:
            mark_managed(module)
            vars(module)[OWNED] = True
        ignored = [tensor for slot, tensor in scan.parameters() if slot in self.ignored]
        self._ignored_now = Listing("ignored_params", ignored, True) if ignored else None
        self._scan, self.is_validated = scan, False
        return scan, [members.unit for members in sharers]

    def _claim(self, scan: Scan, keep_ties: bool) -> dict[Slot, HSDPParamV2]:
        """Match each slot to its parameter, which adopts a replacement that fits.

        Slots that need a parameter and have none go into `unmanaged`.
        """
        slots, adopted = {}, set()
        self.unmanaged = []
        for slot, tensor in scan.parameters():
            param, previous = param_of(tensor), self._slots.get(slot)
            if slot in self.ignored:
                continue
            if previous is not None and is_override(tensor):
                param = previous
            if param is None and previous is not None and previous.fits(tensor):
                if previous not in adopted and (keep_ties or not _is_still_registered(previous)):
                    adopted.add(previous)
                    previous.adopt(tensor)
                param = previous if previous in adopted else None
            if param is not None:
                slots[slot] = param
            elif tensor.requires_grad or previous is not None:
                self.unmanaged.append(slot)
        return slots

    def _move_slots(self, slots: dict[Slot, HSDPParamV2]) -> None:
        """Make `slots` the unit's, and tell each parameter where it is now registered."""
        old = self._slots
        for slot, param in old.items():
            if slots.get(slot) is not param and slot not in self.unmanaged and slot in param.slots:
                param.slots.remove(slot)
        for slot, param in slots.items():
            if slot not in param.slots:
                param.slots.append(slot)
        self._slots = {slot: old[slot] for slot in self.unmanaged if slot in old} | slots
        self.params = list(dict.fromkeys(self._slots.values()))

    def _update_owners(self, affected: Iterable[HSDPParamV2]) -> None:
        """Record which of these parameters the unit still holds, and register their shards."""
        kept, reference = set(self.params), weakref.ref(self)
        for param in affected:
            owners = param.owners
            if param not in kept:
                owners.remove(reference)
                continue
            if reference not in owners:
                owners.append(reference)
            param.adopt(param.sharded_param)
            watch(param.sharded_param)
            if not self.unmanaged:
                param.register_sharded()

    def _follow_statistics(self) -> None:
        """Have a norm's weights computed in its running statistics' dtype, if that has changed."""
        wanted = self.unit.settings.policy.param_dtype
        for (module, _), param in self._slots.items() if wanted is not None else ():
            statistics = running_statistics(module)
            if statistics is not None and statistics.dtype in (wanted, param.dtype):
                dtype = None if statistics.dtype == param.dtype else wanted
                param.policy = replace(param.policy, param_dtype=dtype)

    def _group_key(self, param: HSDPParamV2) -> Any:
        """A key that is equal for parameters that can share a group. A tied one shares none."""
        if len(owners_of(param)) > 1:
            return param
        if self.unit.settings.memory is not None:  # a step must not outdate frozen weights
            self.is_frozen.setdefault(param, not param.sharded_param.requires_grad)
        kind = param.dtypes, param.color, type(param.local), self.is_frozen.get(param)
        return param.mesh_info.key, *kind, param in self._trailing

    def _regroup(self, listener: GradientListener) -> None:
        """Sort the parameters into groups, keeping those that have not changed."""
        aliased = [g for g in self.unit.groups if g.is_untouched() and not g.shards_are_private()]
        alike: dict[Any, list[HSDPParamV2]] = {}
        for param in self.params:
            alike.setdefault(self._group_key(param), []).append(param)
        groups = []
        for params in alike.values():
            group, owner = group_of(params[0]), owners_of(params[0])[0].unit
            same = group is not None and (group.params, group.dtypes) == (params, params[0].dtypes)
            if group is None or not same or group.label is not owner.label:
                if (earlier := group) is not None:
                    earlier.detach_from_shards()
                group = HSDPParamGroup(params, owner.settings, owner.label, listener)
                if earlier in aliased and self.is_frozen:
                    group.shards.stay_in_place(earlier.shards)
            group.refresh()
            group.is_trailing = params[0] in self._trailing
            groups.append(group)
        self.unit.groups = groups

    def move_buffers(self) -> None:
        """Move the buffers to the mesh's device, unless the user has offloaded them."""
        if self.buffers_offloaded:
            return
        device, modules, moved = self.unit.mesh_info.device, self.modules, {}
        with converting_buffers(modules):
            for table in map(own_buffers, modules):
                for name, buffer in table.items():
                    if buffer is not None and buffer.device != device and not buffer.is_meta:
                        if id(buffer) not in moved:
                            moved[id(buffer)] = (buffer, buffer.to(device))
                        table[name] = moved[id(buffer)][1]
