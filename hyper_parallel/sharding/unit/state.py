"""The handle on one unit, and what happens around each of its calls."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.comm.order import Order
from hyper_parallel.sharding.group.holds import NEXT_FORWARD, UNSHARD, USER
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.param import HSDPParamV2, Slot
from hyper_parallel.sharding.policies import Settings
from hyper_parallel.sharding.runtime.activations import SAVING, run_offloading
from hyper_parallel.sharding.runtime.scheduler import Scheduler, communicates
from hyper_parallel.sharding.runtime.tape import Call
from hyper_parallel.sharding.runtime.unit import Unit, groups_of
from hyper_parallel.sharding.unit import lazy_init
from hyper_parallel.sharding.unit.membership import STATE, Membership, owners_of
from hyper_parallel.torch_internals import autograd, patches
from hyper_parallel.torch_internals.modules import (
    call_with_hooks,
    compiler_is_on,
    frame_not_compiled,
)


def get_hsdp_state(module: nn.Module) -> "HSDPStateV2 | None":
    """The state of the unit that `fully_shard` made of `module`. One rank may call it alone.

    Args:
        module: Any module. If it is not itself a unit, the result is `None`.
    """
    return vars(module).get(STATE)


def state_of(unit: Unit) -> "HSDPStateV2":
    return vars(unit.modules[0])[STATE]


def states_owning(param: HSDPParamV2) -> list["HSDPStateV2"]:
    return [state_of(members.unit) for members in owners_of(param)]


def explain_use_of_shard(error: BaseException) -> None:
    """Raise a better error than torch's for a shard that was used as if it were whole."""
    if isinstance(error, RuntimeError) and "got mixed torch.Tensor and DTensor" in str(error):
        raise RuntimeError(
            "A DTensor met a plain tensor, most likely because a parameter was used outside the "
            "calls of its own unit, and is tensor parallel, or in compiled or transformed code. "
            "Leave its module in the unit that reads it, or register the method with "
            "register_fsdp_forward_method. "
            f"torch said: {str(error).partition(':')[0]}."
        ) from error
    if isinstance(error, RuntimeError) and "out of bounds for storage of size 0" in str(error):
        raise RuntimeError(
            "A tensor's memory has been freed, most likely because it is a view of a parameter "
            "whose unit has resharded. Clone what you keep of a parameter, and use "
            "set_unshard_in_backward(False) only where backward does not need the parameters."
        ) from error


class SubmoduleGuard:
    """Serves calls of a unit's submodule from outside the unit's forward, as `generate` makes."""

    def __init__(self, state: "HSDPStateV2", module: nn.Module) -> None:
        self._state, self._module = state, module

    @frame_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call_with_hooks(self._module, *args, **kwargs)
        function = functools.partial(call_with_hooks, self._module)
        return self._state.run(self._module, function, args, kwargs, True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # A copy of the whole unit puts its own guard here.
        return functools.partial(call_with_hooks, copy.deepcopy(self._module, memo))

    def __reduce__(self) -> Any:
        return functools.partial, (call_with_hooks, self._module)


class HSDPStateV2:
    """What `get_hsdp_state` returns. Its constructor is private, as is all the reference omits.

    All ranks of the unit's mesh must call its methods alike.

    Attributes:
        hsdp_params: The unit's parameters.
        param_groups: The groups in which they are gathered and reduced.
        is_shard: `False` while the modules hold the unsharded parameters, or those are kept for
            the next forward.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        mesh_info: MeshInfo,
        settings: Settings,
        ignored: set[Slot],
        original: Unit | None = None,
    ) -> None:
        self.unit = Unit(modules, mesh_info, settings, original)
        self.members = Membership(self.unit, ignored, self.resync)
        self._scheduler = Scheduler(self.unit)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPStateV2":
        """Copy the state, without communicating.

        The modules are not filled in yet; the last of them calls `resync`.
        """
        twin = memo[id(self)] = object.__new__(HSDPStateV2)
        unit = self.unit
        twin.__init__([], unit.mesh_info, replace(unit.settings), set(), unit)  # type: ignore[misc]
        twin.unit.settings.gradients_allowed = True
        twin.members.params = copy.deepcopy(self.members.params, memo)
        twin.unit.modules = copy.deepcopy(list(unit.modules), memo)
        ignored = self.members.ignored
        twin.members.ignored = {(copy.deepcopy(module, memo), name) for module, name in ignored}
        return twin

    @property
    def scheduler(self) -> Scheduler:
        """The scheduler of the unit's tree, recovered from any failure so that no caller has to."""
        return self._scheduler.recovered()

    @property
    def orders(self) -> Sequence[Order]:
        """The `Order` of each mesh that the tree uses. Empty until lazy init."""
        return self._scheduler.orders

    @property
    def mesh_info(self) -> MeshInfo:
        return self.unit.mesh_info

    @property
    def hsdp_params(self) -> list[HSDPParamV2]:
        return self.members.params

    @property
    def param_groups(self) -> list[HSDPParamGroup]:
        self._scheduler.recovered()
        return self.unit.groups

    @property
    def is_shard(self) -> bool:
        return all(group.is_shard for group in self.unit.groups)

    def lazy_init(self) -> None:
        """Do the first forward's work now: validate the whole tree, and make replicas equal."""
        self._prepare()

    @communicates
    def _prepare(self) -> None:
        """Get ready for an outermost call: do lazy init, or catch up with the user's changes."""
        scheduler = self.scheduler
        scheduler.refuse_if_finalizing()
        if scheduler.is_inside_a_pass():
            return
        scheduler.forward_id += 1
        patches.check_all()
        if scheduler.orders:
            inside = (state_of(unit).members for unit in self.unit.subtree())
            if changed := [members for members in inside if members.refresh()]:
                lazy_init.revalidate(changed, self._tree)
        if not self.orders:  # it may have just gained a unit
            for unit in list(self._scheduler.units):
                state_of(unit).resync()
            self._scheduler.set_orders(lazy_init.initialize(self._tree()))

    def _tree(self) -> list[Membership]:
        units = sorted(self._scheduler.units, key=lambda u: (u.label.serial, u.copy_number))
        return [state_of(unit).members for unit in units]

    def prefetch(self) -> None:
        """Start gathering. The next forward or `wait_for_unshard` takes it from there."""
        self._prepare()
        scheduler = self.scheduler
        for group in self.unit.groups:
            if not (scheduler.is_inside_a_pass() and group.is_fresh()):
                group.request(scheduler.forward_id)
            group.keep(USER, NEXT_FORWARD)

    def wait_for_unshard(self) -> None:
        """Register what `prefetch` gathers on the modules, until `shard`."""
        scheduler = self.scheduler
        for group in self.unit.groups:
            if group.is_gathered:
                group.request(scheduler.forward_id, for_backward=True)
                group.streams.add_current()
                group.acquire(USER, UNSHARD)
                scheduler.expose([group])
                if not scheduler.is_inside_a_pass():
                    group.host.wait_for_upload()

    def unshard(self, async_op: bool = False) -> None:
        """Gather the parameters, and register them on the modules.

        Args:
            async_op: Only start. `wait_for_unshard` does the rest.
        """
        self.prefetch()
        if not async_op:
            self.wait_for_unshard()

    def shard(self) -> None:
        """Free the unsharded parameters that no running call needs, and register the shards."""
        for group in self.param_groups:
            if group.is_gathered:
                self._scheduler.expose([group])
            if autograd.in_backward():  # it is too late to ask what this backward still needs
                group.release(USER)
                group.trim()
                group.show_shards()
            else:
                group.reshard()

    def reset_iter_state(self) -> None:
        """Drop all that the whole tree has gathered or in flight, and its unreduced gradients."""
        self._scheduler.passes.reset()

    def set_requires_grad_sync(self, requires_grad_sync: bool) -> None:
        """Choose whether this unit's backward reduces gradients.

        Args:
            requires_grad_sync: With `False`, unsharded gradients accumulate on each rank.
        """
        self.unit.settings.sync_gradients = self.unit.settings.all_reduce = requires_grad_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool) -> None:
        """Choose whether this unit's backward sums gradients over the replicas.

        Args:
            requires_all_reduce: With `False`, reduce-scattered gradients accumulate.
        """
        self.unit.settings.all_reduce = requires_all_reduce

    def set_reduce_op_type(self, reduce_op_type: str) -> None:
        """Choose the divisor of this unit's summed gradients.

        Args:
            reduce_op_type: "avg" for the number of ranks, or "sum" for one.
        """
        if reduce_op_type not in ("avg", "sum"):
            raise ValueError(f"Unknown reduce op {reduce_op_type!r}; use 'avg' or 'sum'.")
        self.unit.settings.divisor = 1.0 if reduce_op_type == "sum" else None

    def set_gradient_scaling_factor(self, factor: float | None) -> None:
        """Multiply this unit's reduced gradients.

        Args:
            factor: A finite number, or `None` for 1.
        """
        scaling = 1.0 if factor is None else float(factor)
        if not math.isfinite(scaling):
            raise ValueError(f"The gradient scaling factor must be finite, not {factor}.")
        self.unit.settings.scaling_factor = scaling

    def share_scheduler(self, other: "HSDPStateV2") -> None:
        """Put the trees of this unit and of `other` under one scheduler."""
        small, large = sorted((other._scheduler, self._scheduler), key=lambda s: len(s.units))
        if small is not large:
            large.absorb(small)
            for unit in small.units:
                state_of(unit)._scheduler = large

    def resync(self, *, keep_ties: bool = False) -> None:
        """Bring the unit into line with what its modules hold now."""
        scan, sharers = self.members.rescan(self._scheduler, keep_ties)
        inner = list(dict.fromkeys(vars(module)[STATE].unit for module in scan.inner))
        for unit in (*sharers, *inner):
            self.share_scheduler(state_of(unit))
        for group in groups_of([self.unit, *sharers]):
            group.listener = self._scheduler
        self.unit.set_children(inner)
        guarded = (module for module in scan.holding if module not in self.unit.modules)
        self.unit.set_guards((module, SubmoduleGuard(self, module)) for module in guarded)

    def detach_from_shards(self) -> None:
        """Drop all that was made from the shards, so that they can be replaced."""
        for group in self.param_groups:
            group.detach_from_shards()

    def before_loading(self) -> None:
        """Drop what was gathered, and mark the shards as changed, before a load writes them."""
        self.detach_from_shards()
        for param in self.hsdp_params:
            param.note_changed()

    @communicates
    def _enter(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self._scheduler.recovered().is_inside_a_pass():
            with autograd.outside_transforms():
                self._prepare()
        return self._scheduler.enter(call, module, args, kwargs)

    @frame_not_compiled
    def run(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        via_submodule: bool = False,
        converts_in_hook: bool = False,
    ) -> Any:
        """Call `function`, a method of `module`, with the parameters gathered."""
        call = Call(self.unit, via_submodule)
        call.converts_in_hook = converts_in_hook
        try:
            call.is_compiled = bool(self.unit.children) and compiler_is_on()
            args, kwargs = self._enter(call, module, args, kwargs)
            call.in_user_code = True
            if self.unit.settings.offload_activations or SAVING.unit is not None:
                output = run_offloading(self.unit, function, args, kwargs)
            else:
                output = function(*args, **kwargs)
            call.in_user_code = False
            return self._scheduler.exit(call, output)
        except BaseException as error:
            call.has_failed = True
            self._scheduler.passes.unwind()
            explain_use_of_shard(error)
            raise
