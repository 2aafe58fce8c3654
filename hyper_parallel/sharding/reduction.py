"""One group's gradients on their way: reduce-scatter, all-reduce, delivery."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.huge_pages import prefer_huge_pages
from hyper_parallel.device.lanes import InFlight, Waitable, lanes_of
from hyper_parallel.sharding.delivery import Delivery
from hyper_parallel.sharding.gradient_plan import GradientPlan
from hyper_parallel.sharding.tracing import traced

if TYPE_CHECKING:
    from hyper_parallel.sharding.param_group import HSDPParamGroup


class Reduction:
    """Made when the group's backward is over; issues its reduce-scatter at once."""

    def __init__(self, group: "HSDPParamGroup", plan: GradientPlan, delivery: Delivery) -> None:
        self.group, self._plan, self._delivery = group, plan, delivery
        settings, parallel = group.unit.settings, group.parallel
        self._lanes = lanes_of(parallel.device)
        self._stops_early = bool(parallel.replicas) and not settings.all_reduce
        self.needs_all_reduce = bool(parallel.replicas) and settings.all_reduce
        divisor = parallel.size if settings.divisor is None else settings.divisor
        self._scale = settings.scaling_factor / divisor
        self._flat: torch.Tensor | None = None

        grads = [param.take_gradient() for param in plan.params]
        missing = [index for index, grad in enumerate(grads) if grad is None]
        self._missing = set(missing)
        transport = group.reduce_transport()
        with traced("reduce-scatter", group.name):
            if transport is None:
                rows = self._output()[: plan.layout.numel].view(1, -1)
                plan.fuse(plan.layout.buckets[0], grads, missing, rows)
                self._in_flight = self._lanes.reduce.run(list, self._scattered, self._flat)
            else:
                inputs = plan.inputs(grads, missing, transport.needs_padding)
                self._in_flight = self._scatter(transport, inputs)

    def _output(self) -> torch.Tensor:
        if self._flat is None:
            plan, group = self._plan, self.group
            if group.all_reduce is not None:
                self._flat = group.all_reduce.allocate(plan)
            else:
                self._flat = torch.empty(
                    plan.layout.numel, dtype=plan.dtype, device=group.parallel.device
                )
            prefer_huge_pages(self._flat.untyped_storage())
        return self._flat

    def _choose_op(self, transport: Transport, inputs: list[torch.Tensor]) -> Any:
        wants_sum = self._scale == 1 or self.group.unit.settings.force_sum
        if transport.averages(self._plan.dtype) and not wants_sum:
            self._scale *= transport.size
            return dist.ReduceOp.AVG
        if self._plan.dtype == torch.float16:
            # Divide first, or the sum could overflow where the mean fits. A power of two is exact.
            headroom = 1 << (transport.size - 1).bit_length()
            self._scale *= headroom
            for index, bucket in enumerate(self._plan.layout.buckets):
                # A large gradient may be a view of one that autograd is still passing on.
                whole = inputs[index]
                inputs[index] = whole / headroom if bucket.in_place else whole.div_(headroom)
        return dist.ReduceOp.SUM

    def _scatter(self, transport: Transport, inputs: list[torch.Tensor]) -> InFlight:
        plan, layout = self._plan, self._plan.layout
        op = self._choose_op(transport, inputs)
        size = transport.scratch_size(layout.numel)
        scratch = plan.scratch(size) if size else None
        # An output that becomes the gradient comes from the compute stream's pool. One that is
        # only passed on comes from the lane's, which can have it back without waiting for a join.
        lasts = self.group.host_gradients is None and plan.dtype == plan.grad_dtype
        held = (inputs, self._output() if lasts else None)

        def issue() -> Sequence[Waitable]:
            flat = self._output()
            for start, stop in layout.unsent(
                transport.rank, padding_travels=transport.needs_padding
            ):
                flat[start:stop].zero_()
            outputs = [flat[bucket.start : bucket.stop] for bucket in layout.buckets]
            return transport.reduce_scatter(outputs, inputs, op, scratch)

        return self._lanes.reduce.run(issue, self._scattered, held)

    def _scattered(self) -> None:
        plan, flat, all_reduce = self._plan, self._output(), self.group.all_reduce
        if self._scale != 1:
            flat[: plan.layout.flags_start].mul_(self._scale)
        if all_reduce is None:
            self._deliver()
            return
        self._earlier = all_reduce.partial  # held until the join, like all that a lane reads
        self._missing = all_reduce.add_partial(plan, flat, self._missing)
        if self._stops_early:
            all_reduce.partial = (plan, flat, self._missing)

    def _deliver(self) -> None:
        flat, self._flat = self._output(), None
        if (hook := self.group.unit.settings.all_reduce_hook) is not None:
            hook(flat[: self._plan.layout.flags_start])
        self._delivery.deliver(self._plan, flat, self._missing, self.group.host_gradients)

    def wait_for_scatter(self) -> None:
        with traced("wait for reduce-scatter", self.group.name):
            self._in_flight.wait()
        self._plan.release()

    def start_all_reduce(self) -> None:
        all_reduce, flat = self.group.all_reduce, self._output()
        assert all_reduce is not None
        with traced("all-reduce", self.group.name):
            lane, custom = self._lanes.all_reduce, self.group.unit.settings.custom_all_reduce
            self._in_flight = lane.run(lambda: all_reduce.issue(flat, custom), self._deliver, flat)

    def wait_for_all_reduce(self) -> None:
        with traced("wait for all-reduce", self.group.name):
            self._in_flight.wait()

    def abandon(self) -> None:
        self._in_flight.forget_follow_up()
        self._in_flight.wait()
        self._plan.release()
