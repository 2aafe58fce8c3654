"""Parameters that share a flat buffer, and so are gathered and reduced together."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.order import Order
from hyper_parallel.comm.transport import CustomTransport, Transport
from hyper_parallel.device.compute_streams import ComputeStreams
from hyper_parallel.diagnostics import traced
from hyper_parallel.host.groups import OFFLOADED_GROUPS
from hyper_parallel.host.guards import jobs_on
from hyper_parallel.host.shards import RESIDENT, HostShards
from hyper_parallel.layout.buckets import FlatLayout, own_bucket_size, plan_layout
from hyper_parallel.layout.sending import Sending
from hyper_parallel.sharding.all_gather.gather import FlatGather, Gather
from hyper_parallel.sharding.all_gather.subclass_gather import SubclassGather
from hyper_parallel.sharding.grads import narrow_wire
from hyper_parallel.sharding.grads.all_reduce import AllReduceParamGroup
from hyper_parallel.sharding.grads.plan import GradientPlan
from hyper_parallel.sharding.group.gradient_state import GradientState, Pending
from hyper_parallel.sharding.group.residency import GATHERING, Residency
from hyper_parallel.sharding.params.flat import Flat, Shards
from hyper_parallel.sharding.params.param import HSDPParamV2, OwnHook
from hyper_parallel.sharding.policies import Settings
from hyper_parallel.torch_internals.autograd import accumulation_hooks, gradient_hooks
from hyper_parallel.torch_internals.tensors import no_torch_function, version_of

_by_param_id: "weakref.WeakValueDictionary[int, HSDPParamGroup]" = weakref.WeakValueDictionary()


def group_of(param: HSDPParamV2) -> "HSDPParamGroup | None":
    return _by_param_id.get(id(param))


@dataclass
class Label:
    """A unit's name, and a number that tells it from a like-named unit on every rank."""

    name: str
    serial: int


class GradientListener(Protocol):
    def on_unsharded_gradient(self, group: "HSDPParamGroup", nbytes: int) -> None:
        """Autograd has accumulated the gradient of one unsharded parameter."""

    def before_sharded_gradient(self, param: HSDPParamV2) -> None:
        """Autograd is about to add to a shard's `grad` itself, as for a penalty on the shard."""


class _Hook(OwnHook):
    """Holds its group weakly: the garbage collector cannot follow a tensor's hooks."""

    __slots__ = ("group", "index", "nbytes")
    group: "weakref.ref[HSDPParamGroup]"
    index: int
    nbytes: int


class _UnshardedHook(_Hook):
    __slots__ = ()

    def __call__(self, unsharded: torch.Tensor) -> None:
        if (group := self.group()) is not None:
            group.note_stream()
            group.listener.on_unsharded_gradient(group, self.nbytes)


class _ShardedHook(_Hook):
    __slots__ = ()

    def __call__(self, grad: torch.Tensor) -> torch.Tensor | None:
        if (group := self.group()) is None:
            return None
        if not group.residency.registration.trainable()[self.index]:  # frozen since the forward
            return None
        group.listener.before_sharded_gradient(param := group.params[self.index])
        if isinstance(grad, DTensor) and not param.fits(grad):  # an optimizer would refuse it
            return grad.redistribute(placements=param.sharding_spec.placements)
        return None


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

    Its constructor and members are private.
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
        device, shards, replicas = (
            self.mesh_info.device,
            self.mesh_info.shards,
            self.mesh_info.replicas,
        )
        own_bucket = own_bucket_size(
            self.dtypes.compute.itemsize,
            fusion=settings.fusion,
            splits_units=shards is not None and shards.capabilities.splits_units,
        )
        splits = [param.split for param in params]
        self.layout = plan_layout(splits, self.mesh_info.shard_count, own_bucket)
        self.shards = Shards(params, self.layout, settings.zero_copy)
        self.host: HostShards[Flat] = HostShards(device)
        # Nothing inside points back at the group, so a replaced one frees its memory at once.
        make_gather = functools.partial(
            _make_gather, params, self.layout, settings, self.is_offloaded
        )
        self.streams = ComputeStreams(device)
        self.residency = Residency(
            params, settings, self.streams, make_gather, self.host.forget_cast
        )
        self.gradients = GradientState(params, own_bucket, on_host=self.is_offloaded)
        self.all_reduce = AllReduceParamGroup(replicas, device) if replicas else None
        is_widened = self.dtypes.compute.itemsize < self.dtypes.reduce.itemsize
        self._could_narrow = is_widened and shards is not None and device.type != "cpu"
        self._transports: dict[tuple[Any, bool], Transport] = {}
        self.arbiter: Callable[[HSDPParamGroup, Callable[[], None]], object] | None = None
        """Inside `hp.join`, it says when a gather may start."""
        for param in params:
            if (earlier := group_of(param)) is not None:
                self.gradients.inherit(earlier.gradients)
            _by_param_id[id(param)] = self
        if self.is_offloaded and self.shards.is_plain:
            OFFLOADED_GROUPS.add(self)

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def is_offloaded(self) -> bool:
        """Whether `CPUOffloadPolicy` keeps the shards off the device that they are gathered on."""
        return self.params[0].policy.offload and self.mesh_info.device.type != "cpu"

    @property
    def casts_on_host(self) -> bool:
        first = self.params[0]
        casts = self.is_offloaded and self.dtypes.compute != self.dtypes.shard
        return casts and not (first.policy.cast_on_device or first.has_gather_hooks)

    @functools.cached_property
    def most_rows(self) -> int:
        return max((p.split.shape[0] for p in self.params if len(p.split.shape) > 1), default=0)

    @property
    def gradient_factor(self) -> float:
        """What the sum of the ranks' gradients is multiplied by."""
        settings = self.settings
        return settings.scaling_factor / (settings.divisor or self.mesh_info.size)

    def sharded_params(self) -> list[torch.Tensor]:
        return [param.sharded_param for param in self.params if group_of(param) is self]

    def shards_are_private(self) -> bool:
        return self.shards.are_private(self.residency.views_of(self.shards.flat))

    def expect_clipping(self) -> None:
        self.gradients.is_clipped = True

    def note_stream(self) -> None:
        """Note that the current stream uses the unsharded parameters or their gradients."""
        if self.streams.has_streams:
            self.streams.add_current()

    def _announce(self, action: str) -> None:
        self.mesh_info.order.announce(f"{action}\0{self.label.serial} {self.params[0].name}")

    def is_untouched(self) -> bool:
        """Whether the user has left the modules' parameters, and their memory, in place."""
        return self.residency.registration.is_untouched() and (
            not self.host.is_resident or self.shards.untouched()
        )

    def refresh(self) -> None:
        """Take up replaced parameters, and bring shards that have moved back into the buffer."""
        self.residency.registration.refresh()
        self._install_hooks()
        if self.host.is_resident:
            if not self.shards.in_place():
                self.detach_from_shards()
            self.shards.pack()

    def _install_hooks(self) -> None:
        with no_torch_function():
            self._point_hooks_here()

    def _point_hooks_here(self) -> None:
        for index, param in enumerate(self.params):
            for tensor, kind, hooks_of, register in (
                (param.sharded_param, _ShardedHook, gradient_hooks, "register_hook"),
                (
                    param.unsharded,
                    _UnshardedHook,
                    accumulation_hooks,
                    "register_post_accumulate_grad_hook",
                ),
            ):
                if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
                    continue
                hook = next((h for h in (hooks_of(tensor) or {}).values() if type(h) is kind), None)
                if hook is None:  # a frozen parameter takes no hook, but may be thawed later
                    hook, trainable = kind(), tensor.requires_grad
                    getattr(tensor.requires_grad_(True), register)(hook)
                    tensor.requires_grad_(trainable)
                hook.group, hook.index = weakref.ref(self), index
                hook.nbytes = param.split.numel * self.dtypes.compute.itemsize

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
        """Collective. Whatever it needs beyond the mesh's groups, which no step may make."""
        self.mesh_info.connect()
        if self._could_narrow and (shards := self.mesh_info.shards) is not None:
            narrow_wire.choose(shards.group, self.mesh_info.device)
        if type(reshard_after_forward) is int and self._can_keep_on(reshard_after_forward):
            self.mesh_info.make_subgroup(reshard_after_forward)
        if self.settings.separate_reduce_group and self.mesh_info.shards is not None:
            self.mesh_info.make_subgroup(self.mesh_info.shard_count)

    def refuse_if_away(self) -> None:
        if not self.host.is_resident:
            raise RuntimeError(
                f"{self.params[0].name} has given its device memory back, so {self.name} cannot "
                f"be used. Call {' and '.join(self.host.calls_to_come_back())} on the model first."
            )

    def start_cast(self, forward_id: int) -> None:
        """Have the worker get the shards ready for their upload: their update, then their cast."""
        for job in jobs_on(self.shards.sharded) if self.is_offloaded else ():
            job.request()
        if self.host.cast_copy is not None and self.shards.flat is not None:
            flat, shards = self.shards.for_gather()
            self.host.start_cast(flat, (forward_id, *map(version_of, shards)))

    def start_gather(self, forward_id: int, mentioned_on: Order | None = None) -> None:
        """`mentioned_on` is an order whose last action has covered this gather."""
        if self.host.state is not RESIDENT:
            self.refuse_if_away()
        if self.residency.has_values:
            self.residency.settle()
        if self.mesh_info.shards is None:
            self._start_gather(forward_id)
        elif self.arbiter is not None:
            self.arbiter(self, functools.partial(self._start_gather, forward_id))
        else:
            if mentioned_on is self.mesh_info.order:
                mentioned_on.announce()
            else:
                self._announce(f"gathers {self.label.name}")
            self._start_gather(forward_id)

    def _start_gather(self, forward_id: int) -> None:
        (source, shards), is_offloaded = self.shards.for_gather(), self.is_offloaded
        if is_offloaded:
            with traced("wait for host step", self.label):
                for job in jobs_on(self.shards.sharded):
                    job.wait()
            with traced("wait for cast", self.label):
                source = self.host.to_upload(source, (forward_id, *map(version_of, shards)))
        transport = self._transport(self.settings.custom_all_gather)
        with traced("gather", self.label):
            event = self.residency.start_gather(source, shards, transport, forward_id)
        if is_offloaded and event is not None:
            self.host.note_upload(event)

    def serve_gather(self) -> None:
        """Take part in a gather that another rank needs."""
        had_values = self.residency.has_values
        self.residency.settle()
        self._start_gather(self.residency.forward_id)
        self.wait_for_gather()
        if not had_values:
            self.residency.reshard()

    def wait_for_gather(self) -> None:
        if self.residency.state is GATHERING:
            with traced("wait for gather", self.label):
                self.residency.finish_gather(self._install_hooks)

    def reshard_to(self, count: int | None) -> None:
        """Reshard over `count` consecutive ranks, or over all."""
        partly = count is not None and self._can_keep_on(count)
        self.residency.reshard(self.mesh_info.subgroup(count) if count and partly else None)

    def before_shards_change(self) -> None:
        """Drop what was gathered from the shards' present values."""
        if self.residency.has_values:
            self.residency.reshard_unless_running()
        self.residency.drop_share()
        self.host.wait_for_upload()

    def before_shard_write(self) -> None:
        self.residency.wait()
        self.residency.keep_edits()
        self.host.wait_for_upload()

    def after_shard_write(self, param: HSDPParamV2, *, breaks_graph: bool) -> None:
        """Collective only if the unsharded parameters are in use, and so must follow at once."""
        self.host.forget_cast()
        is_in_use = self.residency.outdate()
        if breaks_graph:
            param.note_changed()
        if is_in_use:
            self.start_gather(self.residency.forward_id)
            self.wait_for_gather()

    def detach_from_shards(self) -> None:
        """Call before the shards move or are overwritten."""
        self.residency.forget_shards()
        self.host.wait_for_upload()

    def has_unsharded_gradients(self) -> bool:
        """True even if the failure of a backward kept us from hearing of them."""
        return any(tensor.grad is not None for tensor in self.residency.registration.unsharded)

    def is_due_for_sync(self) -> bool:
        settings = self.settings
        return self.gradients.is_pending and settings.sync_gradients and settings.all_reduce

    def gradient_plan(self) -> GradientPlan | None:
        return self.gradients.plan(self.residency.registration.trainable())

    def _travels_narrow(self, plan: GradientPlan, counts_agree: bool) -> bool:
        """Not if this rank, or perhaps another, has accumulated its gradients in a wider dtype."""
        shards, forms = self.mesh_info.shards, self.residency.registration.unsharded
        return (
            shards is not None
            and narrow_wire.is_chosen(shards.group)
            and self.settings.custom_reduce_scatter is None
            and Pending.LOCAL not in self.gradients.state
            and (counts_agree or not self.settings.may_stay_gathered)
            and not (
                self.params[0].has_gather_hooks and any(f.dtype != plan.made_dtype for f in forms)
            )
        )

    def prepare_reduce(
        self, counts_agree: bool, is_last: bool
    ) -> tuple[GradientPlan, Sending] | None:
        """How to reduce the gradients, or `None` if they are to stay here for now."""
        plan = self.gradients.plan(self.residency.registration.with_gradients())
        if plan is None:
            return None
        if not self.settings.sync_gradients:
            with self.streams.at_home():
                self.gradients.keep_local(plan)
                self.streams.wait_for_home()
            return None
        action = f"{'reduces' if self.settings.all_reduce else 'reduce-scatters'} {self.label.name}"
        if len(plan.params) < len(self.params):
            action += f" (without {plan.left_out})"
        if narrow := self._could_narrow and self._travels_narrow(plan, counts_agree):
            action += f" (sent as {plan.made_dtype})"
        self._announce(action)
        return plan, plan.sending(narrow=narrow, is_last=is_last)
