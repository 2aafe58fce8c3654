"""Parameters that share a flat buffer, and so are gathered and reduced together."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hyper_parallel.comm.order import Order
from hyper_parallel.comm.transport import CustomTransport, Transport
from hyper_parallel.device.compute_streams import ComputeStreams
from hyper_parallel.diagnostics import traced
from hyper_parallel.host.groups import OFFLOADED_GROUPS
from hyper_parallel.host.guards import jobs_on
from hyper_parallel.host.shards import RESIDENT, HostShards
from hyper_parallel.layout.buckets import FlatLayout, own_bucket_size, plan_layout
from hyper_parallel.sharding.all_gather.gather import FlatGather, Gather
from hyper_parallel.sharding.all_gather.subclass_gather import SubclassGather
from hyper_parallel.sharding.grads import narrow_wire
from hyper_parallel.sharding.grads.all_reduce import AllReduceParamGroup
from hyper_parallel.sharding.grads.plan import GradientPlan
from hyper_parallel.sharding.group.autograd_hooks import GradientListener, hook_parameters
from hyper_parallel.sharding.group.gradient_state import GradientState
from hyper_parallel.sharding.group.holds import (
    BACKWARD,
    NEXT_FORWARD,
    POSSIBLE_BACKWARD,
    RUNNING,
    UNSHARD,
    USER,
    Holds,
    Reason,
)
from hyper_parallel.sharding.group.residency import (
    GATHERING,
    PARTLY_SHARDED,
    SHARDED,
    UNSHARDED,
    Registration,
    Residency,
)
from hyper_parallel.sharding.params.flat import Flat, Shards
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.policies import Settings
from hyper_parallel.torch_internals.tensors import version_of


def group_of(param: HSDPParamV2) -> "HSDPParamGroup | None":
    return None if param.group is None else param.group()


@dataclass
class Label:
    """A unit's name, and a number that tells it from a like-named unit on every rank."""

    name: str
    serial: int


def _make_gather(
    params: Sequence[HSDPParamV2], layout: FlatLayout, settings: Settings, is_offloaded: bool
) -> Gather:
    shard, compute, *_ = params[0].dtypes
    if params[0].has_gather_hooks:
        return SubclassGather(params, settings, compute)
    if layout.world == 1 and not is_offloaded and compute == shard:
        return Gather(params)
    return FlatGather(params, layout, compute)


class HSDPParamGroup:
    """A unit has one for each mesh, dtype and colour, and one for each weight tied across units.

    Others say what they need of it: they `request` its values, `acquire` or `keep` them for a
    reason, and `release` them. `trim` frees what no reason keeps, and `reshard` overrides reasons.
    Its constructor and members are private to the library.
    """

    def __init__(
        self,
        params: Sequence[HSDPParamV2],
        settings: Settings,
        label: Label,
        listener: GradientListener,
    ) -> None:
        first = params[0]
        self.params, self.settings, self.label, self.listener = params, settings, label, listener
        self.mesh_info, self.dtypes = first.mesh_info, first.dtypes
        device, shards = self.mesh_info.device, self.mesh_info.shards
        self.is_offloaded = first.policy.offload and device.type != "cpu"
        """Whether `CPUOffloadPolicy` keeps the shards off the device that they are gathered on."""
        own_bucket = own_bucket_size(
            self.dtypes.compute.itemsize,
            fusion=settings.fusion,
            splits_units=shards is not None and shards.capabilities.splits_units,
        )
        splits = [param.split for param in params]
        self.layout = plan_layout(splits, self.mesh_info.shard_count, own_bucket)
        self.whole_bytes = self.layout.unsharded_offsets[-1] * self.dtypes.compute.itemsize
        """The size of the gathered values."""
        self.shards = Shards(params, self.layout, settings.zero_copy)
        self.host: HostShards[Flat] = HostShards(device)
        self.streams = ComputeStreams(device)
        self.registration = Registration(params)
        self._holds = Holds()
        # Nothing inside points back at the group, so a replaced one frees its memory at once.
        make_gather = functools.partial(
            _make_gather, params, self.layout, settings, self.is_offloaded
        )
        self._residency = Residency(
            params, self.registration, self.streams, make_gather, self.host.forget_cast
        )
        self.gradients = GradientState(params, own_bucket, on_host=self.is_offloaded)
        replicas = self.mesh_info.replicas
        self.all_reduce = AllReduceParamGroup(replicas, device) if replicas else None
        is_widened = self.dtypes.compute.itemsize < self.dtypes.reduce.itemsize
        self.suits_narrow_wire = is_widened and shards is not None and device.type != "cpu"
        self.is_trailing = False
        """Whether it is used only after its unit's inner units. See Note [Trailing groups]."""
        self._transports: dict[tuple[Any, bool], Transport] = {}
        self.arbiter: Callable[[HSDPParamGroup, Callable[[], None]], object] | None = None
        """Inside `hp.join`, it says when a gather may start."""
        for param in params:
            if (earlier := group_of(param)) is not None:
                self.gradients.inherit(earlier.gradients)
            param.group = weakref.ref(self)
        if self.is_offloaded and self.shards.is_plain:
            OFFLOADED_GROUPS.add(self)

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def copies_shards(self) -> bool:
        """Whether a copy of the shards may exist, or be on its way, which a write would outdate."""
        return self._residency.state is not SHARDED or self.is_offloaded

    @property
    def casts_on_host(self) -> bool:
        first = self.params[0]
        casts = self.is_offloaded and self.dtypes.compute != self.dtypes.shard
        return casts and not (first.policy.cast_on_device or first.has_gather_hooks)

    @functools.cached_property
    def most_rows(self) -> int:
        """The length of its longest matrix."""
        return max((p.split.shape[0] for p in self.params if len(p.split.shape) > 1), default=0)

    # What is gathered, and why

    @property
    def is_gathered(self) -> bool:
        """Whether the whole values are here, or on their way."""
        return self._residency.state is UNSHARDED or self._residency.state is GATHERING

    @property
    def holds_memory(self) -> bool:
        """Whether any of the gathered values are here, if only a share."""
        return self._residency.state is not SHARDED

    @property
    def is_shard(self) -> bool:
        """False while the modules hold the unsharded parameters, or the user has them kept."""
        is_wanted = self.registration.is_unsharded or USER in self._holds
        return not (is_wanted and self._residency.state is UNSHARDED)

    @property
    def fills_ahead(self) -> bool:
        """Whether a prefetch gains by starting before the wait for the gather ahead of it."""
        return self._residency.gather is not None and self._residency.gather.fills_ahead

    @property
    def storage(self) -> int | None:
        """Identifies the memory that resharding frees."""
        gather = self._residency.gather
        return None if gather is None else gather.storage

    def is_fresh(self, forward_id: int | None = None) -> bool:
        """Whether the gathered values can serve that outermost forward, or else a backward.

        Not every change to a shard shows, so an earlier forward's values serve only on request.
        """
        residency = self._residency
        is_trusted = forward_id is None or forward_id == residency.forward_id
        return (is_trusted or self._holds.allow_reuse) and residency.is_current()

    def is_kept(self, holder: object = None) -> bool:
        """Whether `holder`, or else anyone, has given a reason to keep the values."""
        return bool(self._holds) if holder is None else holder in self._holds

    def request(
        self, forward_id: int, mentioned_on: Order | None = None, *, for_backward: bool = False
    ) -> bool:
        """Start gathering, unless the values are fresh. Returns whether it did. Collective then.

        `mentioned_on` is an order whose last action has covered this gather.
        """
        if self.is_fresh(None if for_backward else forward_id):
            return False
        if not for_backward and forward_id != self._residency.forward_id:
            self._residency.drop_share()
        if self.host.state is not RESIDENT:
            self.refuse_if_away()
        if self.is_gathered:
            self._residency.settle()
        if self.mesh_info.shards is None:
            self._start_gather(forward_id)
        elif self.arbiter is not None:
            self.arbiter(self, functools.partial(self._start_gather, forward_id))
        else:
            if mentioned_on is self.mesh_info.order:
                mentioned_on.announce()
            else:
                self.announce(f"gathers {self.label.name}")
            try:
                self._start_gather(forward_id)
            except torch.OutOfMemoryError:
                self.mesh_info.order.give_up()
                raise
        if self.registration.is_unsharded and not for_backward:
            self.show_shards()  # the gather would undo an edit
        return True

    def acquire(self, holder: object, reason: Reason = RUNNING) -> None:
        """Wait for the requested values, keep them, and register them on the modules."""
        if self._residency.state is GATHERING:
            self._finish_gather()
        self._holds[holder] = reason
        self.registration.use_unsharded()

    def keep(self, holder: object, reason: Reason) -> None:
        """Keep whatever is gathered until `release`."""
        self._holds[holder] = max(reason, self._holds.get(holder, reason))

    def release(self, holder: object, reason: Reason | None = None) -> None:
        """Withdraw the holder's reason, or only `reason`. Nothing is freed until `trim`."""
        if holder in self._holds and (reason is None or self._holds[holder] is reason):
            del self._holds[holder]

    def trim(self, keep_on: int | None = None) -> None:
        """Free the gathered values, unless a reason keeps them, but for what is to outlive its use.

        With `keep_on`, each run of that many ranks keeps them between its members.
        """
        if self._holds or not self.is_gathered:
            return
        if (kept_on := self._holds.kept_on) == 1:
            if self._residency.state is GATHERING:
                self._finish_gather()
            self._residency.keep_edits()
            self.show_shards()
        else:
            keep_on = keep_on or kept_on
            partly = keep_on and self._can_keep_on(keep_on)
            self._free(self.mesh_info.subgroup(keep_on) if partly else None)

    def reshard(self) -> None:
        """Free the gathered values, whatever the reasons for them, unless a call is running."""
        if not self._holds.is_running:
            self._holds.override()
            self._free()
            self._residency.drop_share()

    def show_shards(self) -> None:
        """Register the shards on the modules, unless a reason wants the unsharded parameters."""
        if self.registration.is_unsharded and not self._holds.show_unsharded:
            self.registration.trainable()
            self.registration.use_sharded()

    def keep_edits(self, *, on_all_ranks: bool = True) -> None:
        """Copy in-place changes of the unsharded parameters to the shards.

        With `on_all_ranks` that is collective, and raises unless all ranks made the same.
        """
        self._residency.keep_edits(on_all_ranks=on_all_ranks)

    def keep_edits_of(self, param: HSDPParamV2) -> None:
        """As `keep_edits`, for one parameter and on this rank alone."""
        self._residency.keep_edits(param, on_all_ranks=False)

    def sync_requires_grad(self, param: HSDPParamV2) -> None:
        """Give both forms of a parameter the `requires_grad` that was last set on either."""
        whole = param.unsharded
        if whole is not None and whole.requires_grad != param.sharded_param.requires_grad:
            self.registration.trainable()

    def graph_dropped(self, tape: int) -> None:
        """Note that the outputs of a forward are gone.

        When this happens differs between ranks, so it must not change what is gathered.
        """
        if tape in self._holds:
            self._holds[tape] = POSSIBLE_BACKWARD
            if BACKWARD not in self._holds.values():
                self.show_shards()

    def release_calls_except(self, running: Collection[object]) -> None:
        """Release the calls that a failure has cut short. It does not communicate."""
        self._holds.drop_calls_except(running)
        self.show_shards()

    def recover(self) -> None:
        """After a failure at any point, free what is half gathered and what nothing keeps."""
        if self._residency.abandon_unless_complete():
            if self._holds.get(USER) is not UNSHARD:
                self.reshard()
            self._residency.drop_share()
        self.trim()

    def _free(self, keep_on: Transport | None = None) -> None:
        self.registration.use_sharded()
        self._residency.free(keep_on, keep_storage=self.settings.keep_unsharded_storage)

    def start_cast(self, forward_id: int) -> None:
        """Have the worker get the shards ready for their upload: their update, then their cast."""
        for job in jobs_on(self.shards.sharded) if self.is_offloaded else ():
            job.request()
        if self.host.cast_copy is not None and self.shards.flat is not None:
            flat, shards = self.shards.for_gather()
            self.host.start_cast(flat, (forward_id, *map(version_of, shards)))

    def _start_gather(self, forward_id: int) -> None:
        source, shards = self.shards.for_gather()
        if self.is_offloaded:
            with traced("wait for host step", self.label):
                for job in jobs_on(self.shards.sharded):
                    job.wait()
            with traced("wait for cast", self.label):
                source = self.host.to_upload(source, (forward_id, *map(version_of, shards)))
        transport = self._transport(self.settings.custom_all_gather)
        is_from_share = self._residency.state is PARTLY_SHARDED
        with traced("gather", self.label):
            event = self._residency.start_gather(source, shards, transport, forward_id)
        if not is_from_share:
            self.shards.seal(self._views() if self._holds.kept_on else None)
        if self.is_offloaded and event is not None:
            self.host.note_upload(event)

    def _finish_gather(self) -> None:
        with traced("wait for gather", self.label):
            self._residency.finish_gather(functools.partial(hook_parameters, self))

    def note_host_has_waited(self) -> None:
        """Note that the host has waited for the computation, and so for any upload that it used."""
        if self._residency.state is not GATHERING:
            self.host.note_upload(None)

    def end_backward(self, tape: int | None = None) -> None:
        """Free the values, unless the settings, the budget or another forward's backward keep them.

        `tape` is the forward whose backward is over for good, if there is one.
        """
        self._holds.pop(tape, None)
        self._holds.pop(USER, None)
        self._holds.until_backward = False
        if not self.settings.reshard_after_backward and self.is_gathered:
            self._holds[USER] = NEXT_FORWARD
        self.trim()

    # Keeping weights for later forwards. See Note [Keeping weights].

    @functools.cached_property
    def can_keep_weights(self) -> bool:
        """Whether gathering costs anything, and a change to the shards could be seen."""
        moves = self.layout.world > 1 or self.is_offloaded or len({*self.dtypes[:2]}) > 1
        return moves and self.shards.is_plain

    @property
    def is_pinned(self) -> bool:
        """Whether the user has asked for its values to serve the next forward."""
        return USER in self._holds

    @property
    def kept_on(self) -> int:
        """Over how many ranks the budget keeps it: 1 is whole, and 0 not at all."""
        return self._holds.budgeted_on

    @property
    def kept_bytes(self) -> int:
        """The memory that it holds now on account of the budget."""
        count = self._holds.budgeted_on
        return 0 if self._residency.state is SHARDED or not count else self.whole_bytes // count

    def bytes_on(self, count: int) -> int:
        """One rank's part of the gathered values, if `count` ranks share them. For 0, nothing."""
        return count and self.whole_bytes // count

    def keep_weights(self, count: int, *, until_backward: bool = False) -> None:
        """From now on keep the values over `count` ranks after their use. Collective."""
        if count > 1 and count != self.kept_on:
            self.mesh_info.make_subgroup(count)
        self._holds.budgeted_on, self._holds.until_backward = count, until_backward

    def unchanged_form(self) -> int:
        """A number for what it has kept, which is 0 if that is nothing or may be stale."""
        is_kept = self.holds_memory and self.shards.is_sealed() and self._residency.is_unchanged()
        return self._residency.state * is_kept

    def admit(self, forward_id: int | None, *, if_only_once: bool = False) -> None:
        """Let that forward use what was kept, or with `None` drop it. Free what is not to stay.

        With `if_only_once`, values that will not stay still serve this forward.
        """
        if forward_id is not None:
            self._residency.forward_id = forward_id
        if self._holds or not self.holds_memory or (forward_id is not None and if_only_once):
            return
        if forward_id is None or not (kept_on := self._holds.kept_on):
            self.reshard()
        elif kept_on > 1:
            self.trim()

    def give_back(self) -> int:
        """Free what the budget has kept, unless a reason keeps it too. Returns the bytes freed."""
        before = self.kept_bytes
        self.admit(None)
        return before - self.kept_bytes

    # Inside `hp.join`

    def begin_join(self, arbiter: Callable[["HSDPParamGroup", Callable[[], None]], object]) -> None:
        """Let `arbiter` say when to gather, and drop what only some ranks would go on to use."""
        self.keep_weights(0)
        self.admit(None)
        self._residency.drop_share()
        self.host.forget_cast()
        self.arbiter = arbiter

    def serve_gather(self) -> None:
        """Take part in a gather that another rank needs."""
        was_gathered = self.is_gathered
        self._residency.settle()
        self._start_gather(self._residency.forward_id)
        self._finish_gather()
        if not was_gathered:
            self._holds.override()
            self._free()

    def summary(self) -> int:
        """A number that is equal on ranks whose next forward would gather alike."""
        return (1 + self._holds.get(USER, 0)) * self.is_fresh()

    # When the shards change

    def before_shards_change(self) -> None:
        """Before an optimizer's step, drop what was gathered from the shards' present values."""
        # If it does write to frozen ones, that breaks their seal.
        is_frozen = self.kept_on and not self._holds and not any(self.registration.trainable())
        if self.holds_memory and not is_frozen:
            self.reshard()
        self.host.wait_for_upload()

    def written_since_gather(self) -> Iterable[HSDPParamV2]:
        """The parameters that have been written through `to_local()` since the last gather."""
        return self._residency.written_since_gather()

    def before_shard_write(self) -> None:
        """Wait for whatever reads the shards, and bring them up to date."""
        self._residency.wait()
        self._residency.keep_edits()
        self.host.wait_for_upload()

    def after_shard_write(self) -> None:
        """Outdate the gathered values. If they are in use they follow now, which is collective."""
        self.host.forget_cast()
        self._residency.outdate()
        if self.is_gathered and (self.registration.is_unsharded or self._holds.is_running):
            self.request(self._residency.forward_id, for_backward=True)
            self._finish_gather()

    def detach_from_shards(self) -> None:
        """Let go of all that was made from the shards, before they move or are overwritten."""
        self.registration.use_sharded()
        self._holds.override()
        self._residency.forget_shards()
        self.host.wait_for_upload()

    def is_untouched(self) -> bool:
        """Whether the user has left the modules' parameters, and their memory, in place."""
        return self.registration.is_untouched() and (
            not self.host.is_resident or self.shards.untouched()
        )

    def refresh(self) -> None:
        """Take up replaced parameters, and bring shards that have moved back into the buffer."""
        self.registration.refresh()
        hook_parameters(self)
        if self.host.is_resident:
            if not self.shards.in_place():
                self.detach_from_shards()
            self.shards.pack()

    def refuse_if_away(self) -> None:
        if not self.host.is_resident:
            raise RuntimeError(
                f"{self.params[0].name} has given its device memory back, so {self.name} cannot "
                f"be used. Call {' and '.join(self.host.calls_to_come_back())} on the model first."
            )

    def sharded_params(self) -> list[torch.Tensor]:
        """Its shards, but for those that have since joined another group."""
        return [param.sharded_param for param in self.params if group_of(param) is self]

    def shards_are_private(self) -> bool:
        """Whether nothing of the user's shares the shards' memory."""
        return self.shards.are_private(self._views())

    def _views(self) -> Sequence[torch.Tensor]:
        gather = self._residency.gather
        return gather.views_of(self.shards.flat) if gather else ()

    # Gradients

    @property
    def gradient_factor(self) -> float:
        """What the sum of the ranks' gradients is multiplied by."""
        settings = self.settings
        return settings.scaling_factor / (settings.divisor or self.mesh_info.size)

    def expect_clipping(self) -> None:
        """From now on, bring offloaded gradients to the host together with their norms."""
        self.gradients.is_clipped = True

    def has_unsharded_gradients(self) -> bool:
        """Whether autograd has left any, even if a failed backward kept us from hearing of them."""
        return any(tensor.grad is not None for tensor in self.registration.unsharded)

    def is_due_for_sync(self) -> bool:
        """Whether earlier micro-batches have left gradients that the settings now want reduced."""
        settings = self.settings
        return self.gradients.is_pending and settings.sync_gradients and settings.all_reduce

    def gradient_plan(self) -> GradientPlan | None:
        """The layout of the gradients, or `None` if all its parameters are frozen."""
        return self.gradients.plan(self.registration.trainable())

    # Connections

    def announce(self, action: str) -> None:
        """Agree with the other ranks that all are about to do `action` to this group."""
        self.mesh_info.order.announce(f"{action}\0{self.label.serial} {self.params[0].name}")

    def _transport(self, custom: Any, separate: bool = False) -> Transport | None:
        standard = self.mesh_info.shards
        if standard is None or (custom is None and not separate):
            return standard
        if (custom, separate) not in self._transports:
            transport = self.mesh_info.subgroup(standard.size) if separate else standard
            if custom is not None:
                transport = CustomTransport(transport.group, self.mesh_info.device, custom)
            self._transports[custom, separate] = transport
        return self._transports[custom, separate]

    def reduce_transport(self) -> Transport | None:
        settings = self.settings
        return self._transport(settings.custom_reduce_scatter, settings.separate_reduce_group)

    def _can_keep_on(self, count: int) -> bool:
        return count < self.mesh_info.shard_count and not self.mesh_info.shard_count % count

    def connect(self, reshard_after_forward: bool | int | None) -> None:
        """Make the connections that it needs beyond the mesh's, which no step may. Collective."""
        self.mesh_info.connect()
        if self.suits_narrow_wire and (shards := self.mesh_info.shards) is not None:
            narrow_wire.choose(shards.group, self.mesh_info.device)
        if type(reshard_after_forward) is int and self._can_keep_on(reshard_after_forward):
            self.mesh_info.make_subgroup(reshard_after_forward)
        if self.settings.separate_reduce_group and self.mesh_info.shards is not None:
            self.mesh_info.make_subgroup(self.mesh_info.shard_count)


@contextlib.contextmanager
def showing_shards(groups: Iterable[HSDPParamGroup], *, with_edits: bool) -> Iterator[None]:
    """Inside, the groups' modules hold the shards. It does not communicate.

    `with_edits` first copies in-place changes of the unsharded parameters to them.
    """
    were_unsharded = [group for group in groups if group.registration.is_unsharded]
    for group in were_unsharded:
        if with_edits:
            group.keep_edits(on_all_ranks=False)
        group.registration.use_sharded()
    try:
        yield
    finally:
        for group in were_unsharded:
            if group._residency.state is UNSHARDED:
                group.registration.use_unsharded()
