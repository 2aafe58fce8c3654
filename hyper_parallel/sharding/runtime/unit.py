"""A unit, as far as a forward and a backward need to know it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.sharding.group.param_group import HSDPParamGroup, Label
from hyper_parallel.sharding.policies import Settings
from hyper_parallel.torch_internals.modules import CALL_ATTRIBUTE


def groups_of(units: Iterable["Unit"]) -> list[HSDPParamGroup]:
    """The units' groups, each once, though a tied weight's belongs to several units."""
    return list({group: None for unit in units for group in unit.groups})


class Unit:
    """The modules of one `fully_shard` call, whose parameters are gathered around each call."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        mesh_info: MeshInfo,
        settings: Settings,
        original: "Unit | None" = None,
    ) -> None:
        """`original` is the unit that this one is a deep copy of."""
        self.modules, self.mesh_info, self.settings = modules, mesh_info, settings
        self.copy_number = 0
        """Which copy it is of the unit whose serial it has, from 1. With its own serial, 0."""
        self.copy_numbers: list[int] = []
        """Those that this rank has given out under that serial."""
        if original is None:
            name = ", ".join(type(module).__name__ for module in modules)
            self.label = Label(name, next(mesh_info.order.serials))
        else:  # one rank may copy alone, and must not count ahead of the others
            self.label, self.copy_numbers = replace(original.label), original.copy_numbers
            self.copy_number = len(self.copy_numbers) + 1
            self.copy_numbers.append(self.copy_number)
        self.groups: list[HSDPParamGroup] = []
        self.parent: Unit | None = None
        self.children: list[Unit] = []
        self._carried: list[Unit] = []
        """The conditional units inside it, and theirs, which are gathered with it."""
        self.forward_prefetch: dict[Unit, Callable[[], None]] | None = None
        """The user's list, each with how to prefetch it if another scheduler has it."""
        self.backward_prefetch: list[Unit] | None = None
        self.forward_calls: set[object] = set()
        self._backward_calls: set[object] = set()
        self._guards: list[tuple[dict[str, Any], Callable[..., Any]]] = []

    @property
    def name(self) -> str:
        return self.label.name

    def take_own_serial(self) -> None:
        """Give a copy a serial in place of its original's. All ranks of the mesh must call it."""
        if self.copy_number:
            self.label.serial = next(self.mesh_info.order.serials)
            self.copy_number, self.copy_numbers = 0, []

    def mention(self, action: str) -> None:
        """Add what this unit does to the history that ranks compare, without sending anything."""
        self.mesh_info.order.mention(f"{action}\0{self.label.serial}")

    def subtree(self) -> list["Unit"]:
        """This unit and all those inside it, parents first."""
        found = [self]
        for unit in found:
            found += unit.children
        return found

    def set_children(self, inner: Iterable["Unit"]) -> None:
        """Record the units directly inside. One that is inside two is the child of the first."""
        self.children = []
        for unit in inner:
            unit.parent = unit.parent or self
            if unit.parent is self:
                self.children.append(unit)
        conditional = self.settings.conditional
        carried = [child for child in self.children if conditional or child.settings.conditional]
        self._carried = [unit for child in carried for unit in child.subtree()]

    def groups_to_gather(self) -> list[HSDPParamGroup]:
        """Its own groups, and those of the conditional units that are gathered with it."""
        return groups_of([self, *self._carried]) if self._carried else self.groups

    def is_carried(self) -> bool:
        """Whether a running unit around this one has gathered it already."""
        unit = self.parent
        while unit is not None and not (self in unit._carried and unit._is_running()):
            unit = unit.parent
        return unit is not None

    def reshard_policy(self) -> bool | int:
        """`reshard_after_forward`, where `None` has become `True` for all but the root."""
        policy = self.settings.reshard_after_forward
        return self.parent is not None if policy is None else policy

    def _is_running(self) -> bool:
        return bool(self.forward_calls or self._backward_calls)

    def set_guards(self, guards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> None:
        """Give each submodule a function that takes over its calls while the unit is idle."""
        self._guards = [(vars(module), guard) for module, guard in guards]
        self._place_guards()

    def _place_guards(self) -> None:
        if not (self.forward_calls or self._backward_calls):
            for attributes, guard in self._guards:
                attributes[CALL_ATTRIBUTE] = guard

    def enter(self, call: object, *, backward: bool = False) -> None:
        """Note that a call's forward or backward is running, and take the guards off."""
        if not (self.forward_calls or self._backward_calls):
            for attributes, _ in self._guards:
                attributes.pop(CALL_ATTRIBUTE, None)
        (self._backward_calls if backward else self.forward_calls).add(call)

    def leave(self, call: object) -> None:
        """Note that a call is over. The guards go back on after the last."""
        self.forward_calls.discard(call)
        self._backward_calls.discard(call)
        self._place_guards()

    def keep_only_calls(self, running: Iterable[object]) -> None:
        """Forget all calls but `running`, as recovery from a failure does."""
        self.forward_calls.intersection_update(running)
        self._backward_calls.intersection_update(running)
        self._place_guards()
