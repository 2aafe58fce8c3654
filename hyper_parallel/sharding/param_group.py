"""Parameters that share a flat buffer, and so are gathered and reduced together."""

from collections.abc import Iterable, Sequence
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any

import torch

from hyper_parallel.comm.order import Order
from hyper_parallel.comm.transport import CustomTransport, Transport
from hyper_parallel.device.lanes import InFlight, lanes_of
from hyper_parallel.device.pinned import HostLoan
from hyper_parallel.layout.buckets import own_bucket_size, plan_layout
from hyper_parallel.sharding.all_reduce import AllReduceParamGroup
from hyper_parallel.sharding.edits import Edits
from hyper_parallel.sharding.flat import Flat
from hyper_parallel.sharding.gather import FlatGather, Gather
from hyper_parallel.sharding.gradient_plan import GradientPlan
from hyper_parallel.sharding.host_mirror import HostMirror
from hyper_parallel.sharding.param import HSDPParamV2
from hyper_parallel.sharding.shards import Shards
from hyper_parallel.sharding.subclass_gather import SubclassGather
from hyper_parallel.sharding.tracing import traced
from hyper_parallel.torch_internals.modules import own_parameters

if TYPE_CHECKING:
    from hyper_parallel.sharding.state import HSDPStateV2

_requires_grad = attrgetter("requires_grad")


def groups_of(units: Iterable["HSDPStateV2"]) -> list["HSDPParamGroup"]:
    """Each once, though a tied weight's group belongs to several units."""
    return list({group: None for unit in units for group in unit.param_groups})


class HSDPParamGroup:
    """A unit has one for each mesh, dtype and colour, and one for each weight tied across units.

    Its members are private.
    """

    def __init__(self, params: Sequence[HSDPParamV2]) -> None:
        first = params[0]
        self.params, self.parallel, self.dtype = params, first.parallel, first.dtype
        self.unit: HSDPStateV2 = first.units[0]
        settings, storage, device = self.unit.settings, first.storage, self.parallel.device
        self.dtypes = first.dtypes
        self.compute_dtype, self.reduce_dtype = self.dtypes.compute, self.dtypes.reduce
        self.offloaded = first.home != device
        self.casts_on_host = self.offloaded and self.compute_dtype != self.dtype
        self.casts_on_host &= not (storage.cast_on_device or first.has_gather_hooks)

        shards = self.parallel.shards
        self._own_bucket = own_bucket_size(
            self.compute_dtype.itemsize,
            fusion=settings.fusion,
            splits_units=shards is not None and shards.capabilities.splits_units,
        )
        splits = [param.split for param in params]
        self.layout = plan_layout(splits, self.parallel.shard_count, self._own_bucket)
        self.shards = Shards(params, self.layout, settings.zero_copy)
        self.mirror: HostMirror | None = None
        self.host_gradients: HostLoan | None = None
        replicas = self.parallel.replicas
        self.all_reduce = AllReduceParamGroup(replicas, device) if replicas else None
        self._lane = lanes_of(device).gather
        self._gather: Gather | None = None
        self._plan: GradientPlan | None = None
        self._transports: dict[tuple[Any, bool], Transport] = {}

        self.epoch: int | None = None
        """The outermost forward whose values are gathered or on their way."""
        self._in_flight: InFlight | None = None
        self._arriving = self.shows_full = False
        self.edits: Edits | None = None
        self.last_upload: Any = None
        self.users = 0
        """Calls that are running, forwards or backwards."""
        self.keepers: dict[int, bool] = {}
        """Forwards whose backward counts on finding it gathered, and whether it can still come."""
        self.held = self.unsharded_by_user = False
        """Held: the next forward may use what is gathered, because the user said so."""
        self.has_new_gradients = self.has_unsynced_gradients = False
        self._dropped: set[HSDPParamV2] = set()
        self.parked: dict[str, None] = {}
        """While the shards' device memory is given back, the calls that restore it."""
        self.parking: HostLoan | None = None
        self.times_parked = 0
        for param in params:
            param.group = self
        self.find_slots()

    @property
    def name(self) -> str:
        return self.unit.name

    def _announce(self, action: str) -> None:
        self.parallel.order.announce(f"{action}\0{self.unit.serial} {self.params[0].name}")

    def find_slots(self) -> None:
        params = self.params
        self._slots = [(own_parameters(m), name) for p in params for m, name in p.slots]
        self._slot_shards = [p.sharded_param for p in params for _ in p.slots]
        self._slot_leaves = [p.leaf for p in params for _ in p.slots]
        self._sharded = [param.sharded_param for param in params]
        self.leaves = [param.leaf for param in params if param.leaf is not None]
        self._trainable: list[bool] = []

    def untouched(self) -> bool:
        shown = self._slot_leaves if self.shows_full else self._slot_shards
        found = [table.get(name) for table, name in self._slots]
        return all(map(is_, found, shown)) and (bool(self.parked) or self.shards.untouched())

    def pack(self) -> None:
        if not self.shards.in_place():
            self.detach_from_shards()
        self.shards.pack()

    def _show(self, tensors: Sequence[Any]) -> None:
        for (table, name), tensor in zip(self._slots, tensors, strict=True):
            table[name] = tensor

    def show_full(self) -> None:
        if not self.shows_full:
            self.shows_full = True
            self._show(self._slot_leaves)

    def show_shards(self) -> None:
        if self.shows_full:
            self.shows_full = False
            self._show(self._slot_shards)

    def show_shards_if_idle(self) -> None:
        if not (self.users or self.unsharded_by_user):
            self.show_shards()

    def sync_requires_grad(self) -> None:
        """The user may have frozen either form, whichever the module was showing."""
        known, on_leaves = self._trainable, list(map(_requires_grad, self.leaves))
        on_shards = list(map(_requires_grad, self._sharded))
        if known == on_shards == on_leaves:
            return
        for index, leaf in enumerate(self.leaves):
            if known and on_leaves[index] != known[index]:
                on_shards[index] = on_leaves[index]
                self._sharded[index].requires_grad_(on_leaves[index])
            leaf.requires_grad_(on_shards[index])
        self._trainable = on_shards
        self._plan_is_current = False

    @property
    def is_gathered(self) -> bool:
        return self.epoch is not None and not self._arriving

    @property
    def gathered_storage(self) -> int | None:
        return self._gather.storage if self._gather else None

    def _transport(self, custom: Any, separate: bool = False) -> Transport | None:
        standard = self.parallel.shards
        if standard is None or (custom is None and not separate):
            return standard
        if (custom, separate) not in self._transports:
            transport = self.parallel.neighbours(standard.size) if separate else standard
            if custom is not None:
                transport = CustomTransport(transport.group, self.parallel.device, custom)
            self._transports[custom, separate] = transport
        return self._transports[custom, separate]

    def reduce_transport(self) -> Transport | None:
        settings = self.unit.settings
        return self._transport(settings.custom_reduce_scatter, settings.separate_reduce_group)

    def start_cast(self, epoch: int) -> None:
        if self.mirror is not None and self.shards.flat is not None:
            self.mirror.refresh(self.shards.flat, epoch, self.last_upload)

    def _make_gather(self) -> Gather:
        if self.params[0].has_gather_hooks:
            return SubclassGather(self.params, self.unit.settings, self.compute_dtype)
        if self.parallel.shards is None and not self.offloaded and self.compute_dtype == self.dtype:
            return Gather(self.params)
        return FlatGather(self.params, self.layout, self.compute_dtype)

    def refuse_if_parked(self) -> None:
        if self.parked:
            raise RuntimeError(
                f"{self.params[0].name} has given its device memory back, so {self.name} cannot "
                f"be used. Call {' and '.join(self.parked)} on the model first."
            )

    def start_gather(self, epoch: int, announced_on: Order | None = None) -> None:
        self.refuse_if_parked()
        if announced_on is not self.parallel.order:
            self._announce(f"gathers {self.unit.name}")
        if self.epoch is not None:
            self._settle()
        source: Flat | None = self.shards.flat
        if self.mirror is not None:
            self.start_cast(epoch)
            source = self.mirror.ready()
        assert source is not None
        transport = self._transport(self.unit.settings.custom_all_gather)
        with traced("gather", self.name):
            if self._gather is not None and self._gather.is_planned_for(source):
                self._in_flight = self._gather.start(source, transport, self._lane)
            else:
                self._in_flight = self._plan_and_start(source, transport)
        self.epoch, self._arriving = epoch, True
        if self.offloaded and self._in_flight is not None:
            self.last_upload = self._in_flight.event

    @torch.inference_mode(False)  # what is made here outlives the call
    @torch.no_grad()
    def _plan_and_start(self, source: Flat, transport: Transport | None) -> InFlight | None:
        self._gather = self._gather or self._make_gather()
        self.leaves = []
        return self._gather.start(source, transport, self._lane)

    def wait_for_gather(self) -> None:
        if not self._arriving:
            return
        assert self._gather is not None
        with traced("wait for gather", self.name):
            self._join()
            self._gather.finish()
        if not self.leaves:
            self.find_slots()
            self.sync_requires_grad()
            if self.shows_full:
                self._show(self._slot_leaves)
        self.edits = Edits(self.params, self.leaves)

    def _join(self) -> None:
        in_flight, self._in_flight, self._arriving = self._in_flight, None, False
        if in_flight is not None:
            in_flight.wait()

    def _settle(self) -> None:
        """Make it safe to overwrite or free the gathered values."""
        self._join()
        try:
            self.keep_edits()
        finally:
            self.edits = None

    def keep_edits(self, *, together: bool = True) -> None:
        edited = self.edits is not None and self.edits.write_back(together=together)
        if edited and self.mirror is not None:
            self.mirror.invalidate()

    def release(self, keep_on: int | None = None) -> None:
        """Free the gathered values, but for a share if `keep_on` ranks are to hold them."""
        self.show_shards()
        self.keepers.clear()
        self.held = self.unsharded_by_user = False
        if self._gather is None:
            return
        was_gathered, self.epoch = self.is_gathered, None
        try:
            self._settle()
            if keep_on is not None and was_gathered and self._can_keep_on(keep_on):
                self._gather.keep_share(self.parallel.neighbours(keep_on))
        finally:
            self._gather.release(keep_storage=self.unit.settings.keep_unsharded_storage)

    def _can_keep_on(self, count: int) -> bool:
        return count < self.parallel.shard_count and not self.parallel.shard_count % count

    def make_process_groups(self) -> None:
        """Collective. Those that its settings need beyond the mesh's, which no step may make."""
        settings, parallel = self.unit.settings, self.parallel
        for unit in self.params[0].units:
            for each in (unit, *unit.ancestors()):  # a conditional unit follows the one around it
                count = each.settings.reshard_after_forward
                if type(count) is int and self._can_keep_on(count):
                    parallel.make_neighbours(count)
        if settings.separate_reduce_group and parallel.shards is not None:
            parallel.make_neighbours(parallel.shard_count)

    def drop_share(self) -> None:
        if self._gather is not None:
            self._gather.drop_share()

    def release_if_idle(self) -> None:
        if not (self.users or self.keepers or self.held) and self.epoch is not None:
            self.release()

    def before_shards_change(self) -> None:
        if self.epoch is not None and not self.users:
            self.release()
        self.drop_share()
        self.wait_for_upload()

    def wait_for_upload(self) -> None:
        """Call before the host writes to offloaded shards, which the device may be reading."""
        if self.last_upload is not None and self.mirror is None:
            self.last_upload.synchronize()
            self.last_upload = None

    def detach_from_shards(self) -> None:
        """Call before the shards move or are overwritten."""
        self.release()
        self.drop_share()
        self.wait_for_upload()
        if self._gather is not None:
            self._gather.release(keep_storage=False)
            self._gather.forget_source()

    @property
    def has_pending_gradients(self) -> bool:
        """Whether earlier micro-batches left gradients that no `grad` shows yet."""
        partial = self.all_reduce is not None and self.all_reduce.partial is not None
        return partial or self.has_unsynced_gradients

    def is_due_for_sync(self) -> bool:
        settings = self.unit.settings
        return self.has_pending_gradients and settings.sync_gradients and settings.all_reduce

    def pending_gradients(self) -> list[torch.Tensor]:
        found = [param.unsynced for param in self.params] + [leaf.grad for leaf in self.leaves]
        if self.all_reduce is not None and self.all_reduce.partial is not None:
            found.append(self.all_reduce.partial[1])
        return [tensor for tensor in found if tensor is not None]

    def drop_pending_gradients(self, among: Sequence[HSDPParamV2] | None = None) -> None:
        """`among` is for optimizers that each own a part of the group."""
        dropped = set(self.params).intersection(self.params if among is None else among)
        for param in dropped:
            param.drop_gradient()
        if self.all_reduce is not None:
            self.all_reduce.drop_partial(dropped)
        self._dropped |= dropped
        if self._plan is None or self._dropped.issuperset(self._plan.params):
            self.has_new_gradients = self.has_unsynced_gradients = False
            if self.all_reduce is not None:
                self.all_reduce.partial = None

    def gradient_plan(self) -> GradientPlan | None:
        self.sync_requires_grad()
        if not self._plan_is_current:
            # What is frozen in the middle of an accumulation still gets the gradients so far.
            pending = self._plan.params if self._plan and self.has_pending_gradients else ()
            self._plan_is_current = not pending
            params = [p for p in self.params if p.sharded_param.requires_grad or p in pending]
            for param in set(self.params).difference(params):
                param.drop_gradient()
            if self._plan is None or self._plan.params != params or not self._plan.is_current():
                plan = GradientPlan(params, self._own_bucket, self.reduce_dtype) if params else None
                self._plan = plan
                self.host_gradients = plan.host_loan() if plan and self.offloaded else None
                frozen = [param.name for param in self.params if param not in params]
                self._frozen_note = f" (without {', '.join(frozen)})" if frozen else ""
        return self._plan

    def prepare_reduce(self) -> GradientPlan | None:
        """The plan to reduce by, or `None` if the gradients are to stay here for now."""
        self.has_new_gradients = False
        self._dropped.clear()
        plan, settings = self.gradient_plan(), self.unit.settings
        if plan is None:
            return None
        self.has_unsynced_gradients = not settings.sync_gradients
        if self.has_unsynced_gradients:
            for param in plan.params:
                param.keep_gradient(self.reduce_dtype)
            return None
        verb = "reduces" if settings.all_reduce else "reduce-scatters"
        self._announce(f"{verb} {self.unit.name}{self._frozen_note}")
        return plan
