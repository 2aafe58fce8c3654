"""One unit's life: what it holds, and what happens around its forward."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from hyper_parallel.comm.mesh import DataParallel
from hyper_parallel.sharding import membership
from hyper_parallel.sharding.blank_buffers import converting_buffers
from hyper_parallel.sharding.containers import cast_floats, map_tensors
from hyper_parallel.sharding.guard import Guard
from hyper_parallel.sharding.param import HSDPParamV2, Slot, explain_use_of_shard
from hyper_parallel.sharding.param_group import HSDPParamGroup, groups_of
from hyper_parallel.sharding.policies import Settings
from hyper_parallel.sharding.scan import slot_name
from hyper_parallel.sharding.scheduler import Scheduler
from hyper_parallel.torch_internals.modules import CALL_ATTRIBUTE, frame_not_compiled, own_buffers


class HSDPStateV2:
    """Public: `hsdp_params`, `param_groups`, `is_shard`, and the methods that docs/api.md lists."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        parallel: DataParallel,
        settings: Settings,
        ignored: set[Slot],
        serial: int,
    ) -> None:
        self.modules, self.parallel, self.settings = modules, parallel, settings
        self.ignored, self.serial = ignored, serial
        self.name = ", ".join(type(module).__name__ for module in modules)
        self.module_names: dict[nn.Module, str] = {}
        self.hsdp_params: list[HSDPParamV2] = []
        self.param_groups: list[HSDPParamGroup] = []
        self.slots: dict[Slot, HSDPParamV2] = {}
        self.strays: list[Slot] = []
        self.own_modules: list[nn.Module] = []
        self.parent: HSDPStateV2 | None = None
        self.children: list[HSDPStateV2] = []
        self.scheduler = Scheduler(self)
        self.forward_prefetch: list[HSDPStateV2] | None = None
        self.backward_prefetch: list[HSDPStateV2] | None = None
        self.validated = self.buffers_parked = False
        self.gradients_allowed = True
        self.running = 0
        """How deep this unit is in its own forward."""
        self._occupied = 0
        self._guards: list[tuple[dict[str, Any], Guard]] = []
        self._structure: membership.Structure | None = None
        self._carried: list[HSDPStateV2] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPStateV2":
        """The modules are not filled in yet; the last of them calls `resync`."""
        twin = memo[id(self)] = object.__new__(HSDPStateV2)
        serial = next(self.parallel.order.serials)
        twin.__init__([], self.parallel, replace(self.settings), set(), serial)  # type: ignore[misc]
        twin.hsdp_params = copy.deepcopy(self.hsdp_params, memo)
        twin.modules = copy.deepcopy(list(self.modules), memo)
        twin.ignored = {(copy.deepcopy(module, memo), name) for module, name in self.ignored}
        twin.name = self.name
        return twin

    @property
    def is_shard(self) -> bool:
        return not any(g.is_gathered and (g.shows_full or g.held) for g in self.param_groups)

    def lazy_init(self) -> None:
        """Validate the whole tree and make replicas equal. All ranks must call it."""
        self.scheduler.prepare(self)

    def prefetch(self) -> None:
        """Start gathering. The next forward or `wait_for_unshard` takes it from there."""
        self.lazy_init()
        scheduler = self.scheduler
        for group in self.param_groups:
            if group.epoch is None or (scheduler.is_idle and not group.held):
                group.drop_share()
                group.start_gather(scheduler.epoch)
            group.held = True

    def wait_for_unshard(self) -> None:
        for group in self.param_groups:
            if group.epoch is not None:
                group.wait_for_gather()
                group.unsharded_by_user = group.held = True
                group.show_full()
                if self.scheduler.is_idle:
                    group.wait_for_upload()

    def unshard(self, async_op: bool = False) -> None:
        self.prefetch()
        if not async_op:
            self.wait_for_unshard()

    def shard(self) -> None:
        self.scheduler.recover()
        for group in self.param_groups:
            if not group.users:
                group.release()

    def reset_iter_state(self) -> None:
        self.scheduler.reset()

    def set_requires_grad_sync(self, requires_grad_sync: bool) -> None:
        self.settings.sync_gradients = self.settings.all_reduce = requires_grad_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool) -> None:
        self.settings.all_reduce = requires_all_reduce

    def set_reduce_op_type(self, reduce_op_type: str) -> None:
        if reduce_op_type not in ("avg", "sum"):
            raise ValueError(f"Unknown reduce op {reduce_op_type!r}; use 'avg' or 'sum'.")
        self.settings.divisor = 1.0 if reduce_op_type == "sum" else None

    def set_gradient_scaling_factor(self, factor: float | None) -> None:
        scaling = 1.0 if factor is None else float(factor)
        if not math.isfinite(scaling):
            raise ValueError(f"The gradient scaling factor must be finite, not {factor}.")
        self.settings.scaling_factor = scaling

    def name_of(self, slot: Slot) -> str:
        return slot_name(self.module_names, slot)

    def ancestors(self) -> list["HSDPStateV2"]:
        return [] if self.parent is None else [self.parent, *self.parent.ancestors()]

    def subtree(self) -> list["HSDPStateV2"]:
        found = [self]
        for unit in found:
            found += unit.children
        return found

    def resync(self, *, keep_ties: bool = False) -> None:
        """Bring slots, groups and flat buffers into line with what the modules hold now."""
        scan = membership.resync(self, keep_ties)
        self.own_modules, self._structure = list(scan.names), membership.Structure(scan)
        self._guards = [(vars(m), Guard(self, m)) for m in scan.holding if m not in self.modules]
        if not self._occupied:
            self._place_guards()
        conditional = self.settings.conditional
        inner = [child for child in self.children if conditional or child.settings.conditional]
        self._carried = [unit for child in inner for unit in child.subtree()]
        self.validated = False

    def refresh(self) -> bool:
        """Runs before each outermost forward. Returns whether the unit needs validating again."""
        assert self._structure is not None
        untouched = self._structure.untouched() and all(g.untouched() for g in self.param_groups)
        if self.strays or not untouched:
            self.resync()
        for group in self.param_groups:
            group.sync_requires_grad()
        return not self.validated

    def move_buffers(self) -> None:
        if self.buffers_parked:
            return
        device, moved = self.parallel.device, {}
        with converting_buffers(self.own_modules):
            for table in map(own_buffers, self.own_modules):
                for name, buffer in table.items():
                    if buffer is not None and buffer.device != device and not buffer.is_meta:
                        if id(buffer) not in moved:
                            moved[id(buffer)] = (buffer, buffer.to(device))
                        table[name] = moved[id(buffer)][1]

    def detach_from_shards(self) -> None:
        self.scheduler.recover()
        for group in self.param_groups:
            group.detach_from_shards()

    def before_loading(self) -> None:
        self.detach_from_shards()
        for param in self.hsdp_params:
            param.note_changed()

    def groups_to_gather(self) -> list[HSDPParamGroup]:
        """Its own, and those of the conditional units inside it."""
        if not self._carried:
            return self.param_groups
        return groups_of([self, *self._carried])

    def is_carried(self) -> bool:
        """Whether a running unit around this one has gathered it already."""
        unit = self.parent
        while unit is not None and not (unit._occupied and self in unit._carried):
            unit = unit.parent
        return unit is not None

    def reshard_policy(self) -> bool | int:
        policy = self.settings.reshard_after_forward
        return self.parent is not None if policy is None else policy

    def _place_guards(self) -> None:
        for attributes, guard in self._guards:
            attributes[CALL_ATTRIBUTE] = guard

    def occupy(self) -> None:
        self._occupied += 1
        if self._occupied == 1:
            for attributes, _ in self._guards:
                attributes.pop(CALL_ATTRIBUTE, None)

    def vacate(self) -> None:
        self._occupied -= 1
        if not self._occupied:
            self._place_guards()

    def convert_inputs(self, inputs: Any, *, outermost: bool) -> Any:
        device, policy = self.parallel.device, self.settings.mp_policy
        if outermost and device.type != "cpu":
            inputs = map_tensors(lambda t: t.to(device) if t.is_cpu else t, inputs)
        if policy.param_dtype is not None and policy.cast_forward_inputs:
            inputs = cast_floats(policy.param_dtype, inputs)
        return inputs

    @frame_not_compiled
    def run(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        via_submodule: bool = False,
    ) -> Any:
        """Call `function`, a method of `module`, with the parameters gathered."""
        call, (args, kwargs) = self.scheduler.enter(self, module, (args, kwargs), via_submodule)
        try:
            output = function(*args, **kwargs)
        except BaseException as error:
            self.scheduler.exit(call, None, True)
            explain_use_of_shard(error)
            raise
        return self.scheduler.exit(call, output, False)
