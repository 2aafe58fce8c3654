"""Gradients on their way from autograd to each shard's `grad`."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hyper_parallel.comm.pool import prefer_huge_pages
from hyper_parallel.comm.transport import Tensors, Transport
from hyper_parallel.device.compute_streams import ComputeStreams
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.streams import SideStream, Waitable, Work, streams_of
from hyper_parallel.diagnostics import traced
from hyper_parallel.layout.buckets import PIECE_ALIGNMENT, round_up
from hyper_parallel.layout.sending import Sending
from hyper_parallel.sharding.grads import narrow_wire
from hyper_parallel.sharding.grads.accumulator import GradientAccumulator
from hyper_parallel.sharding.grads.hooks import OwnGradients, own_gradients, vote_for_hooks
from hyper_parallel.sharding.grads.plan import GradientPlan
from hyper_parallel.sharding.grads.widening import Widening
from hyper_parallel.sharding.group.gradient_state import Pending, Scattered
from hyper_parallel.sharding.group.param_group import HSDPParamGroup, group_of
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals.tensors import no_torch_function

_shards_of = attrgetter("mesh_info.shards")
ALL_REDUCES_IN_FLIGHT = 2
"""One on the wire and one behind it keep the slow link full."""


def _travels_narrow(group: HSDPParamGroup, plan: GradientPlan, counts_agree: bool) -> bool:
    """Whether to use the narrow wire. Not if any rank may have accumulated in a wider dtype."""
    shards, settings, forms = group.mesh_info.shards, group.settings, group.registration.unsharded
    return (
        shards is not None
        and narrow_wire.is_chosen(shards.group)
        and settings.custom_reduce_scatter is None
        and Pending.LOCAL not in group.gradients.state
        and (counts_agree or not settings.may_stay_gathered)
        and not (
            group.params[0].has_gather_hooks and any(f.dtype != plan.made_dtype for f in forms)
        )
    )


def _agree_to_reduce(
    group: HSDPParamGroup, counts_agree: bool, is_last: bool
) -> tuple[GradientPlan, Sending] | None:
    """Announce how the group's gradients will be reduced, or keep them here and return `None`."""
    plan, settings = group.gradients.plan(group.registration.with_gradients()), group.settings
    if plan is None:
        return None
    if not settings.sync_gradients:
        with group.streams.at_home():
            group.gradients.keep_local(plan)
            group.streams.wait_for_home()  # that has freed gradients which they made
        return None
    action = f"{'reduces' if settings.all_reduce else 'reduce-scatters'} {group.label.name}"
    if len(plan.params) < len(group.params):
        action += f" (without {plan.left_out})"
    if narrow := group.suits_narrow_wire and _travels_narrow(group, plan, counts_agree):
        action += f" (sent as {plan.made_dtype})"
    group.announce(action)
    return plan, plan.sending(narrow=narrow, is_last=is_last)


def _cut(outputs: Tensors, inputs: Tensors, count: int) -> Iterator[tuple[Tensors, Tensors]]:
    """Divide a reduce-scatter into `count` smaller ones, each for a part of every rank's piece."""
    if count == 1:
        yield outputs, inputs
        return
    pieces: list[Iterable[tuple[torch.Tensor, torch.Tensor]]] = []
    for output, whole in zip(outputs, inputs, strict=True):
        size = round_up(-(-output.numel() // count), PIECE_ALIGNMENT)
        rows = whole.view(-1, output.numel())
        pieces.append(zip(output.split(size), rows.split(size, 1), strict=True))
    for pairs in itertools.zip_longest(*pieces):
        yield [out for out, _ in filter(None, pairs)], [rows for _, rows in filter(None, pairs)]


class Launch(NamedTuple):
    """The collectives of a stage that go onto its stream together."""

    issue: Callable[[], Sequence[Waitable]]
    held: object
    """What must live until it has been joined."""


class Stage(NamedTuple):
    """One collective of a reduction, with the local work around it."""

    name: str
    stream: SideStream
    before: Callable[[], Sequence[Launch]]
    """Runs on the compute stream."""
    after: Sequence[Callable[[], None]]


class Reduction:
    """One group's gradients: pack, scatter, scale, all-reduce, deliver. See `_plan_stages`."""

    def __init__(
        self,
        group: HSDPParamGroup,
        plan: GradientPlan,
        sending: Sending,
        accumulator: GradientAccumulator,
        is_unfinished: bool,
    ) -> None:
        """If the gradient `is_unfinished`, it is kept once it is scattered, for a later one."""
        self.group, self._plan, self._accumulator = group, plan, accumulator
        self.sending, self._factor = sending, group.gradient_factor
        with no_torch_function():
            if has_hooks := plan.has_user_hooks():
                vote_for_hooks(plan.params, group.label.serial)
        self._hooked_as = group.label.serial if has_hooks else None
        self._own: OwnGradients = {}
        accumulator.sent.append(plan)
        self._transport = group.reduce_transport()
        self._flat: torch.Tensor | None = None
        # An output that becomes the gradient comes from the compute stream's pool. One that is
        # only passed on comes from the side stream's, which can have it back without a join.
        self._output_lasts = group.gradients.host_loan is None and plan.dtype == plan.grad_dtype
        self._missing: set[int] = set()
        self._earlier: Scattered | None = None
        self._widening: Widening | None = None
        self._outside: dict[HSDPParamV2, torch.Tensor] = {}
        self._stages = self._plan_stages(is_unfinished)
        self._stage_name = ""
        self._running: deque[Work] = deque()

    def _plan_stages(self, is_unfinished: bool) -> deque[Stage]:
        """List the collectives, each with the local steps before and after it."""
        group, streams = self.group, streams_of(self.group.mesh_info.device)
        after_scatter: list[Callable[[], None]] = [self._scale, self._add_earlier]
        stages = deque([Stage("reduce-scatter", streams.reduce, self._pack, after_scatter)])
        if is_unfinished or not (group.all_reduce is None or group.settings.all_reduce):
            after_scatter.append(self._keep_for_later)
            return stages
        self._outside = group.gradients.take_outside()
        if group.all_reduce is None:
            after_scatter.append(self._deliver)
        else:
            stages.append(Stage("all-reduce", streams.all_reduce, self._bucket, [self._deliver]))
        return stages

    @property
    def has_next_stage(self) -> bool:
        return bool(self._stages)

    def start_next_stage(self) -> None:
        stage = self._stages.popleft()

        def after() -> None:
            for step in stage.after:
                step()

        self._stage_name = stage.name
        with traced(stage.name, self.group.label), self.group.streams.at_home():
            try:
                launches = stage.before()
            except torch.OutOfMemoryError:
                self.group.mesh_info.order.give_up()
                raise
            self.group.streams.wait_for_home()  # packing has freed gradients that they made
            for launch in launches:
                then = after if launch is launches[-1] else None
                self._running.append(stage.stream.run(launch.issue, then, launch.held))

    @property
    def held_bytes(self) -> int:
        """The size of the reduce-scatter's inputs that it still holds."""
        return sum(self.sending.held[len(self.sending.held) - len(self._running) :])

    def _join_one(self) -> None:
        with traced(f"wait for {self._stage_name}", self.group.label):
            self._running[0].wait()
        self._end_launch()

    def _end_launch(self) -> None:
        """Order after the oldest launch every stream whose memory it used, and let go of it."""
        if (event := self._running[0].event) is not None:
            self.group.streams.wait_for_home(event)
            if self._stage_name == "all-reduce" and not self._output_lasts:
                streams_of(self.group.mesh_info.device).reduce.stream.wait_event(event)
        self._running.popleft()

    def make_room(self) -> int:
        """Join the oldest launch unless it is the only one. Returns the bytes that this frees."""
        held = self.held_bytes
        if len(self._running) > 1:
            self._join_one()
        return held - self.held_bytes

    def wait(self) -> None:
        """Join the stage that is running."""
        while self._running:
            self._join_one()
        if self._stage_name == "reduce-scatter":
            self._plan.release()

    def finish(self) -> None:
        """Join the stage that is running, and run any that are left."""
        self.wait()
        while self._stages:
            self.start_next_stage()
            self.wait()

    def abandon(self) -> None:
        """Let what was sent arrive, and do no more with it."""
        self._stages.clear()
        while self._running:
            self._running[0].abandon()
            self._end_launch()
        self._widening = None
        self._plan.release()

    def _output(self) -> torch.Tensor:
        """The flat buffer that this rank's reduced gradients arrive in, made at its first use."""
        if self._flat is None:
            plan, group = self._plan, self.group
            if group.all_reduce is not None:
                self._flat = group.all_reduce.allocate(plan)
            else:
                self._flat = torch.empty(
                    plan.layout.numel, dtype=plan.dtype, device=group.mesh_info.device
                )
            prefer_huge_pages(self._flat)
        return self._flat

    def _pack(self) -> list[Launch]:
        """Take the unsharded gradients, and lay them out as the reduce-scatter's inputs."""
        plan, transport = self._plan, self._transport
        grads = self.group.gradients.take_local(plan)
        missing = [index for index, grad in enumerate(grads) if grad is None]
        self._missing = set(missing)
        outside = self.group.gradients.own_reads.take() if self._outside else {}
        if self._hooked_as is not None:
            self._own = own_gradients(plan.params, grads, outside)
        if transport is None:
            rows = self._output()[: plan.layout.numel].view(1, -1)
            plan.fuse(plan.layout.buckets[0], grads, missing, rows)
            return [Launch(tuple, self._flat)]
        inputs = plan.inputs(grads, missing, transport.needs_padding, self.sending)
        op = None if self.sending.narrow else self._choose_op(transport, inputs)
        size = transport.scratch_size(plan.layout.numel)
        scatter = functools.partial(
            self._scatter, transport, op, plan.scratch(size) if size else None
        )
        output = self._output() if self._output_lasts else None
        if copies := self.sending.wide_copies:
            self._widening = Widening(self.group.mesh_info.device, plan.dtype, copies)
        return [
            Launch(functools.partial(scatter, part, inputs[part]), (inputs[part], output))
            for part in self.sending.launches
        ]

    def _choose_op(self, transport: Transport, inputs: list[torch.Tensor]) -> Any:
        """Choose between AVG and SUM, and leave the rest of the scaling to `_scale`."""
        wants_sum = self._factor == 1 or self.group.settings.force_sum
        if transport.averages(self._plan.dtype) and not wants_sum:
            self._factor *= transport.size
            return dist.ReduceOp.AVG
        if self._plan.dtype == torch.float16:
            # Divide first, or the sum could overflow where the mean fits. A power of two is exact.
            headroom = 1 << (transport.size - 1).bit_length()
            self._factor *= headroom
            for index, bucket in enumerate(self._plan.layout.buckets):
                # A large gradient may be a view of one that autograd is still passing on.
                whole = inputs[index]
                inputs[index] = whole / headroom if bucket.in_place else whole.div_(headroom)
        return dist.ReduceOp.SUM

    def _scatter(
        self,
        transport: Transport,
        op: Any,
        scratch: torch.Tensor | None,
        part: slice,
        inputs: list[torch.Tensor],
    ) -> Sequence[Waitable]:
        plan, flat = self._plan, self._output()
        for start, stop in () if part.start else plan.unsent[transport.needs_padding]:
            flat[start:stop].zero_()
        outputs = [flat]
        if len(plan.layout.buckets) > 1 or flat.numel() > plan.layout.numel:
            outputs = [flat[bucket.start : bucket.stop] for bucket in plan.layout.buckets[part]]
        if not (self.sending.narrow or self._widening):
            return transport.reduce_scatter(outputs, inputs, op, scratch)
        for some_outputs, some_inputs in _cut(outputs, inputs, self.sending.cuts):
            if self._widening is None:
                transport.exchange_and_sum(some_outputs, some_inputs)
            else:
                some_inputs = self._widening.next_launch(some_inputs)
                transport.reduce_scatter(some_outputs, some_inputs, op, scratch)
        if self._widening is not None and part.stop is None:
            self._widening.finish()
        return ()

    def _scale(self) -> None:
        if self._factor != 1:
            self._output()[: self._plan.layout.flags_start].mul_(self._factor)

    def _add_earlier(self) -> None:
        """Add what earlier micro-batches have scattered but not all-reduced."""
        scattered = Scattered(self._plan, self._output(), self._missing)
        # Held until the join, like all that a side stream reads.
        self._earlier = self.group.gradients.add_scattered_into(scattered)

    def _keep_for_later(self) -> None:
        self.group.gradients.keep_scattered(Scattered(self._plan, self._output(), self._missing))

    def _bucket(self) -> list[Launch]:
        return [Launch(self._all_reduce, self._output())]

    def _all_reduce(self) -> Sequence[Waitable]:
        assert self.group.all_reduce is not None
        return self.group.all_reduce.issue(self._output(), self.group.settings.custom_all_reduce)

    def _deliver(self) -> None:
        """The one exit of a gradient: add what came from outside, run hooks, and add to `grad`."""
        flat, self._flat = self._output(), None
        for index, param in enumerate(self._plan.params) if self._outside else ():
            if (part := self._outside.get(param)) is not None:
                start = self._plan.layout.offsets[index]
                flat.narrow(0, start, part.numel()).add_(part.reshape(-1).to(flat.device))
                self._missing.discard(index)
        if self.group.settings.zeros_for_unused:
            self._missing.clear()
        if (hook := self.group.settings.all_reduce_hook) is not None:
            hook(flat[: self._plan.layout.flags_start])
        host, with_norms = self.group.gradients.host_loan, self.group.gradients.is_clipped
        with no_torch_function():
            self._accumulator.accumulate(
                self._plan, flat, self._missing, host, self._hooked_as, self._own, with_norms
            )


class ReduceQueue:
    """The reductions in flight.

    After a unit's backward: wait for the last unit's reduce-scatter, issue this one's, then issue
    the last one's all-reduce. So the slow link works while the fast one and the computation go on,
    and the number of buffers in flight is bounded.
    """

    def __init__(self) -> None:
        self._accumulator = GradientAccumulator()
        self.room: float | None = None
        """How many more bytes of gradient may appear before the reduce-scatter is awaited."""
        self._scattering: deque[list[Reduction]] = deque()
        self._scattered: list[Reduction] = []
        self._all_reducing: deque[list[Reduction]] = deque()
        self._streams: dict[ComputeStreams, None] = {}
        """Those of the groups that were pushed, on which their reductions are joined."""

    def push(
        self,
        groups: Sequence[HSDPParamGroup],
        counts_agree: bool = False,
        is_last: bool = False,
        unfinished: Sequence[HSDPParamGroup] = (),
    ) -> None:
        """Reduce one unit's groups. No computation follows the unit that `is_last`.

        `counts_agree` says that all ranks are known to have run equally many micro-batches.
        The gradients of the `unfinished` groups are not delivered yet.
        """
        for group in groups:
            if group.streams.has_streams:
                self._streams[group.streams] = None
        plans = [(g, *how) for g in groups if (how := _agree_to_reduce(g, counts_agree, is_last))]
        if not plans:
            return
        limit = groups[0].settings.reduces_in_flight
        packing = limit + (is_last and 0 < self.held_bytes <= sum(each.slack for *_, each in plans))
        if packing > 1 and any(each.group in groups for unit in self._scattering for each in unit):
            limit = packing = 1  # a group has one staging buffer
        self._wait_for_scatters(packing - 1)
        started: list[Reduction] = []
        self._scattering.append(started)
        for arguments in plans:
            started.append(Reduction(*arguments, self._accumulator, arguments[0] in unfinished))
            started[-1].start_next_stage()
        if not any(map(_shards_of, groups)):
            self._wait_for_scatters(0)  # nothing was sent, so the all-reduce need not wait its turn
        elif packing > limit:
            self._wait_for_scatters(limit)
        self._start_all_reduces()
        if limit == 1 and self._scattering and groups[0].mesh_info.device != HOST:
            self.room = sum(each.sending.room for each in started)

    @property
    def held_bytes(self) -> int:
        return sum(each.held_bytes for unit in self._scattering for each in unit)

    def note_gradient(self, nbytes: int) -> None:
        """Free the last unit's gradients as this one's appear, to peak below FSDP2.

        A launch is awaited long after a full link would have carried it, unless it is the only
        one. On the CPU the peak is below FSDP2's without this.
        """
        if self.room is None:
            return
        self.room -= nbytes
        for reduction in self._scattering[0]:
            while self.room < 0 and (freed := reduction.make_room()):
                self.room += freed
        if self.room < 0:
            self._wait_for_scatters(0)

    def _wait_for_scatters(self, keep: int) -> None:
        self.room = None
        while len(self._scattering) > keep:
            for reduction in self._scattering[0]:
                reduction.wait()
            self._scattered += [each for each in self._scattering.popleft() if each.has_next_stage]

    def _start_all_reduces(self) -> None:
        if self._scattered:
            self._wait_for_all_reduces(ALL_REDUCES_IN_FLIGHT - 1)
            self._all_reducing.append(self._scattered)
            self._scattered = []
            for reduction in self._all_reducing[-1]:
                reduction.start_next_stage()

    def _wait_for_all_reduces(self, keep: int) -> None:
        while len(self._all_reducing) > keep:
            for reduction in self._all_reducing[0]:
                reduction.finish()
            self._all_reducing.popleft()

    def _join_streams(self) -> None:
        for streams in self._streams:
            streams.join()

    @property
    def has_hooks_to_run(self) -> bool:
        return bool(self._accumulator.hooked)

    def run_hooks(self, complete: set[HSDPParamGroup]) -> None:
        """Run the accumulation hooks of those `complete` groups whose gradients have arrived.

        Call it just after `push`, where all ranks have joined the same reductions.
        """
        units = (*self._scattering, self._scattered, *self._all_reducing)
        arrived = complete.difference(each.group for unit in units for each in unit)
        self._join_streams()
        with no_torch_function():
            self._accumulator.finish_early(lambda plan: group_of(plan.params[0]) in arrived)

    def issue_all(self) -> None:
        """Start every stage that is left, so that `drain` has only to wait."""
        if any(each.has_next_stage for unit in self._scattering for each in unit):
            self._wait_for_scatters(0)
        self._start_all_reduces()

    def drain(self) -> bool:
        """Finish every reduction. Returns whether the host has waited for the device."""
        self._wait_for_scatters(0)
        self._start_all_reduces()
        self._wait_for_all_reduces(0)
        self._join_streams()
        self._streams = {}
        with no_torch_function():
            return self._accumulator.finish()

    def abandon(self) -> None:
        """After a failed backward: let what was sent arrive, and deliver no more."""
        units = [*self._scattering, self._scattered, *self._all_reducing]
        self._scattering, self._scattered, self._all_reducing = deque(), [], deque()
        self.room = None
        for unit in units:
            for reduction in unit:
                reduction.abandon()
        self._join_streams()
        self._accumulator.wait_for_host()
        self._accumulator.forget()
