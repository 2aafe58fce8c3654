"""A group's gradients that no `grad` shows yet."""

from collections.abc import Collection, Sequence
from enum import Flag, auto
from typing import NamedTuple

import torch

from hyper_parallel.device.pinned import HostLoan
from hyper_parallel.diagnostics import transition
from hyper_parallel.sharding.grads.outside import OwnReads
from hyper_parallel.sharding.grads.plan import GradientPlan, Gradients
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.torch_internals.autograd import will_get_gradient
from hyper_parallel.torch_internals.tensors import no_torch_function


class Pending(Flag):
    """What earlier micro-batches have left."""

    NONE = 0
    LOCAL = auto()
    """Unsharded gradients, from a backward without gradient sync."""
    SCATTERED = auto()
    """Shards that have been reduce-scattered, but not all-reduced."""
    BOTH = LOCAL | SCATTERED


_TRANSITIONS = {
    Pending.NONE: (Pending.LOCAL, Pending.SCATTERED),
    Pending.LOCAL: (Pending.NONE, Pending.BOTH),
    Pending.SCATTERED: (Pending.NONE, Pending.BOTH),
    Pending.BOTH: (Pending.NONE, Pending.LOCAL, Pending.SCATTERED),
}


class Scattered(NamedTuple):
    """A bucket of gradients that has been reduce-scattered, and awaits its all-reduce."""

    plan: GradientPlan
    bucket: torch.Tensor
    missing: set[int]
    """The gradients that this rank lacked in every one of these micro-batches."""


class GradientState:
    """Holds a group's gradients between the micro-batches of a step, and their `GradientPlan`."""

    def __init__(
        self, params: Sequence[HSDPParamV2], own_bucket: int | None, *, on_host: bool
    ) -> None:
        self._params, self._own_bucket, self._on_host = params, own_bucket, on_host
        self.state = Pending.NONE
        self._widened: dict[HSDPParamV2, torch.Tensor] = {}
        """Local gradients, where they accumulate in another dtype than autograd gives them."""
        self._outside: dict[HSDPParamV2, torch.Tensor] = {}
        """Shards' gradients from reads outside the unit, which are already the ranks' mean."""
        self.own_reads = OwnReads()
        self.is_read_outside = False
        """Whether such a read may ever have been recorded in a graph."""
        self._scattered: Scattered | None = None
        self._dropped: set[HSDPParamV2] = set()
        self._plan: GradientPlan | None = None
        self._planned_for: list[bool] | None = None
        self.host_loan: HostLoan | None = None
        """Under `CPUOffloadPolicy`, the memory that reduced gradients arrive in."""
        self.is_clipped = False
        """Whether offloaded gradients should come with their norms."""

    @property
    def is_pending(self) -> bool:
        return self.state is not Pending.NONE

    def _enter(self, state: Pending) -> None:
        self.state = transition(self.state, state, _TRANSITIONS)

    def inherit(self, other: "GradientState") -> None:
        """Take over what is pending from a group that some of these parameters were in before."""
        self._widened |= {p: other._widened.pop(p) for p in self._params if p in other._widened}
        self._outside |= {p: other._outside.pop(p) for p in self._params if p in other._outside}
        self.is_clipped |= other.is_clipped
        if Pending.LOCAL in other.state:
            self._enter(self.state | Pending.LOCAL)
        if Pending.SCATTERED in other.state:
            raise RuntimeError(
                f"{self._params[0].name} or a parameter beside it was converted, tied or replaced "
                "while its gradients awaited their all-reduce. Call zero_grad() first, or finish "
                "the accumulation with set_requires_all_reduce(True)."
            )

    def plan(self, trainable: list[bool]) -> GradientPlan | None:
        """The plan for reducing the trainable parameters' gradients, or `None` if all are frozen.

        `trainable` has a flag for each parameter, and must be a new list whenever anything changed.
        """
        if trainable is not self._planned_for:
            # What is frozen in the middle of an accumulation still gets the gradients so far.
            pending = self._plan.params if self._plan and self.is_pending else ()
            flagged = zip(self._params, trainable, strict=True)
            params = [param for param, trains in flagged if trains or param in pending]
            frozen = [param for param in self._params if param not in params]
            self._drop_local(frozen)
            if self._plan is None or self._plan.params != params or not self._plan.is_current():
                dtype = self._params[0].dtypes.reduce
                plan = GradientPlan(params, self._own_bucket, dtype, frozen) if params else None
                self._plan = plan
                for param in params:
                    param.history.has_changed = True
                self.host_loan = plan.host_loan() if plan and self._on_host else None
            self._planned_for = None if pending else trainable
        return self._plan

    def _take(self, param: HSDPParamV2) -> torch.Tensor | None:
        """Remove and return the sum of a parameter's unsharded gradients so far."""
        grad, earlier = param.take_unsharded_gradient(), self._widened.pop(param, None)
        if earlier is None:
            return grad
        return earlier if grad is None else earlier.add_(grad)

    def keep_local(self, plan: GradientPlan) -> None:
        """Keep the unsharded gradients for a later reduction, summed in the plan's dtype.

        Where that is the parameter's dtype, autograd sums them.
        """
        self._dropped.clear()
        self._enter(self.state | Pending.LOCAL)
        for param in plan.params:
            widens = param.unsharded is not None and param.unsharded.dtype != plan.dtype
            if widens and (grad := self._take(param)) is not None:
                self._widened[param] = grad.to(plan.dtype)

    def take_local(self, plan: GradientPlan) -> Gradients:
        """Remove and return each parameter's unsharded gradient since the last reduction."""
        self._dropped.clear()
        if self.is_pending:
            self._enter(self.state & ~Pending.LOCAL)
        take = self._take if self._widened else HSDPParamV2.take_unsharded_gradient
        with no_torch_function():
            return list(map(take, plan.params))

    def add_outside(self, param: HSDPParamV2, local: torch.Tensor) -> None:
        """Keep a shard's gradient from outside the unit, for the next delivery."""
        self.own_reads.note_arrived(param, local)
        earlier = self._outside.get(param)
        self._outside[param] = local if earlier is None else local + earlier.to(param.dtypes.grad)

    def awaits_outside(self) -> bool:
        """Whether the running backward has yet to hand it such a gradient."""
        if not self.is_read_outside:
            return False
        with no_torch_function():
            waiting = (p.sharded_param for p in self._params if p not in self._outside)
            return any(map(will_get_gradient, waiting))

    def take_outside(self) -> dict[HSDPParamV2, torch.Tensor]:
        taken, self._outside = self._outside, {}
        return taken

    def keep_scattered(self, scattered: Scattered) -> None:
        """Keep a reduce-scattered bucket until a later micro-batch all-reduces it."""
        self._scattered = scattered
        self._enter(self.state | Pending.SCATTERED)

    def add_scattered_into(self, new: Scattered) -> Scattered | None:
        """Add the earlier micro-batches into `new`, and return them."""
        old, self._scattered = self._scattered, None
        if old is None:
            return None
        self._enter(self.state & ~Pending.SCATTERED)
        if old.plan is new.plan:
            new.bucket.add_(old.bucket)
            new.missing.intersection_update(old.missing)
            return old
        to, source = new.plan.layout, old.plan.layout
        for was, param in enumerate(old.plan.params):  # something has been unfrozen since
            now, size = new.plan.params.index(param), param.split.slot
            new.bucket.narrow(0, to.offsets[now], size).add_(
                old.bucket.narrow(0, source.offsets[was], size)
            )
            new.bucket[to.flags_start + now].add_(old.bucket[source.flags_start + was])
            if was not in old.missing:
                new.missing.discard(now)
        return old

    def tensors(self) -> list[torch.Tensor]:
        """All that is pending, for moving it to the host and back."""
        grads = [param.unsharded.grad for param in self._params if param.unsharded is not None]
        found = [
            *self._widened.values(),
            *self._outside.values(),
            *(grad for grad in grads if grad is not None),
        ]
        return found if self._scattered is None else [*found, self._scattered.bucket]

    def _drop_local(self, params: Collection[HSDPParamV2]) -> None:
        for param in params:
            self._widened.pop(param, None)
            self._outside.pop(param, None)
            self.own_reads.wholes.pop(param, None)
            if param.unsharded is not None:
                param.unsharded.grad = None

    def drop(self, among: Collection[HSDPParamV2] | None = None) -> None:
        """Drop the pending gradients of all parameters, or of those in `among`.

        `among` is for optimizers that each own a part of the group.
        """
        dropped = set(self._params).intersection(self._params if among is None else among)
        self._drop_local(dropped)
        if self._scattered is not None:
            plan, bucket, missing = self._scattered
            for index, param in enumerate(plan.params):
                if param in dropped:
                    bucket.narrow(0, plan.layout.offsets[index], param.split.slot).zero_()
                    bucket[plan.layout.flags_start + index].zero_()
                    missing.add(index)
        self._dropped |= dropped
        if self._dropped.issuperset(self._params if self._plan is None else self._plan.params):
            self._scattered = None
            self._enter(Pending.NONE)
