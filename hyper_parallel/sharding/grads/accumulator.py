"""From a reduced flat buffer to the parameters' `grad`."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import repeat
from operator import is_
from typing import cast

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.pool import prefer_huge_pages
from hyper_parallel.comm.regions import redistributed
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.events import record_event
from hyper_parallel.device.kernels import foreach_norm
from hyper_parallel.device.pinned import HostLoan
from hyper_parallel.diagnostics import OUTSIDE_UNITS, traced
from hyper_parallel.host.guards import guard, guard_of
from hyper_parallel.host.norm import host_norm
from hyper_parallel.host.worker import on_host_after
from hyper_parallel.sharding.grads.hooks import (
    OwnGradients,
    run_accumulation_hooks,
    run_gradient_hooks,
)
from hyper_parallel.sharding.grads.plan import GradientPlan
from hyper_parallel.sharding.params.flat import Flat
from hyper_parallel.sharding.params.param import HSDPParamV2, newly_frozen
from hyper_parallel.torch_internals.dtensor import local_tensor, wrap, wrap_each
from hyper_parallel.torch_internals.tensors import (
    add_each,
    bump_versions,
    get_grad,
    without_view_tracking,
)

_STAGING_BUFFERS = 2


def install_gradient(plan: GradientPlan, index: int, local: torch.Tensor) -> None:
    """Make `local` this rank's part of the `grad` of the plan's parameter `index`."""
    sharded = plan.sharded[index]
    if plan.keeps_main_grad:
        sharded.grad_dtype = None
        sharded.grad = vars(sharded)["main_grad"] = wrap(local, plan.specs[index])
    else:
        sharded.grad = wrap(local, plan.specs[index])


def _existing(plan: GradientPlan, index: int, grad: torch.Tensor) -> torch.Tensor:
    """The local tensor of a `grad` that is to be added to, laid out like its parameter."""
    param = plan.params[index]
    if not param.fits(grad):  # autograd put it there, from a use of the shard itself
        grad = redistributed(grad, param.sharding_spec.placements)  # type: ignore[arg-type]
        param.sharded_param.grad = grad
    if plan.keeps_main_grad:
        vars(param.sharded_param)["main_grad"] = grad
    bump_versions([grad])
    return local_tensor(grad)


def _add(
    plan: GradientPlan, grads: Sequence[torch.Tensor | None], views: Sequence[torch.Tensor]
) -> None:
    """Add each view to its parameter's `grad`, or make it the `grad` where there is none."""
    totals, terms = [], []
    for index, view in enumerate(views):
        if (grad := grads[index]) is None:
            install_gradient(plan, index, view)
        else:
            totals.append(_existing(plan, index, grad))
            terms.append(view)
    if totals:
        add_each(totals, terms)


def _norm_dtype(plan: GradientPlan) -> torch.dtype:
    return torch.promote_types(plan.grad_dtype, torch.float32)


def _note_norms(plan: GradientPlan, norms: Sequence[torch.Tensor]) -> None:
    """Leave each gradient's norm on its guard, where clipping finds it."""
    for sharded, norm in zip(plan.sharded, norms, strict=True):
        guard(cast(DTensor, sharded.grad), norm=norm)


class GradientAccumulator:
    """Adds one module tree's reduced gradients to each `grad`. `finish` ends a backward."""

    def __init__(self) -> None:
        self.sent: list[GradientPlan] = []
        """Those of the reductions that this backward has started."""
        self.hooked: dict[GradientPlan, int] = {}
        """Those whose accumulation hooks have yet to run, each with its unit's serial."""
        self._unconfirmed: dict[HSDPParamV2, list[tuple[torch.Tensor, int]]] = {}
        self._downloaded_from: torch.device | None = None
        self._staging: deque[tuple[torch.Tensor, Future[None]]] = deque()

    def accumulate(
        self,
        plan: GradientPlan,
        flat: torch.Tensor,
        missing: set[int],
        host: HostLoan | None,
        hooked_as: int | None,
        own: OwnGradients,
        with_norms: bool,
    ) -> None:
        """Add the reduced buffer `flat` to each `grad`. Call it on the stream that reduced it.

        `missing` has the indices of the gradients that this rank lacked, and `host` the memory for
        offloaded ones. `hooked_as` is the unit's serial if the user has hooks to run, some of
        which may need `own`. `with_norms` spares clipping a pass over offloaded gradients: see Note
        [Guarded tensors].
        """
        grads = list(map(get_grad, plan.sharded))
        if hooked_as is not None:
            self.hooked[plan] = hooked_as
        if missing or self._unconfirmed:
            self._note_use(plan, flat, missing, grads)
        first = all(map(is_, grads, repeat(None)))
        if flat.dtype != plan.grad_dtype:  # the host adds unlike dtypes eight times slower
            converted = torch.empty_like(flat, dtype=plan.grad_dtype)
            prefer_huge_pages(converted)
            flat = converted.copy_(flat)
        if hooked_as is not None:
            self._run_gradient_hooks(plan, flat, missing, hooked_as, own)
        reduced = Flat([(0, flat)])
        norms: Sequence[torch.Tensor] = ()
        if host is not None:
            self._downloaded_from = flat.device
            if not first:
                self._add_on_host(plan, flat, grads, with_norms)
                return
            on_device, reduced = reduced, Flat.on_host(plan.layout, host.lend(), plan.grad_dtype)
            reduced.copy_from(on_device, non_blocking=True)
            if with_norms:
                norms = foreach_norm(
                    on_device.views(plan.layout, plan.params), 2, dtype=_norm_dtype(plan)
                )
        with without_view_tracking():
            views = reduced.views(plan.layout, plan.params)
        if first and not plan.keeps_main_grad:
            for sharded, whole in zip(plan.sharded, wrap_each(views, plan.specs), strict=True):
                sharded.grad = whole
        else:
            _add(plan, grads, views)
        if norms:
            _note_norms(plan, norms)

    def _run_gradient_hooks(
        self,
        plan: GradientPlan,
        flat: torch.Tensor,
        missing: set[int],
        serial: int,
        own: OwnGradients,
    ) -> None:
        if not any(param.user_hooks(after=False) for param in plan.params):
            return
        newly_frozen.clear()
        views = Flat([(0, flat)]).views(plan.layout, plan.params)
        for index, (param, view) in enumerate(zip(plan.params, views, strict=True)):
            if index not in missing or flat[plan.layout.flags_start + index].item():
                run_gradient_hooks(param, view, serial, own)
        sent = (param for each in self.sent for param in each.params) if newly_frozen else ()
        if frozen := [param.name for param in sent if param in newly_frozen]:
            raise RuntimeError(
                f"A parameter's gradient hook has frozen {frozen[0]}, whose gradient was sent "
                "already: such hooks run after their unit's backward. Freeze it before or after "
                "the backward, or from a hook on an activation."
            )

    def _note_use(
        self,
        plan: GradientPlan,
        flat: torch.Tensor,
        missing: set[int],
        grads: Sequence[torch.Tensor | None],
    ) -> None:
        """Remember the flags of the gradients that this rank lacked. See Note [Used flags]."""
        used = flat[plan.layout.flags_start : plan.layout.numel] != 0 if missing else flat
        for index, param in enumerate(plan.params):
            if index not in missing:
                self._unconfirmed.pop(param, None)
            elif grads[index] is None or param in self._unconfirmed:
                self._unconfirmed.setdefault(param, []).append((used, index))

    def _add_on_host(
        self,
        plan: GradientPlan,
        flat: torch.Tensor,
        grads: Sequence[torch.Tensor | None],
        with_norms: bool,
    ) -> None:
        """Download `flat`, and have the worker thread add it to the gradients on the host."""
        # One without a guard has been touched, so the user may hold a view and change it later.
        with_norms &= all(grad is None or guard_of(grad) for grad in grads)
        norms = torch.empty(len(grads) * with_norms, dtype=torch.float64, device=HOST).unbind()
        totals = []
        for index, (param, grad) in enumerate(zip(plan.params, grads, strict=True)):
            if grad is None:
                totals.append(torch.zeros(param.local_shape, dtype=plan.grad_dtype, device=HOST))
                install_gradient(plan, index, totals[-1])
            else:
                totals.append(_existing(plan, index, grad))
        values = flat[: plan.layout.flags_start]
        memory = self._free_staging(values.nbytes, plan.params[0].policy.pin_memory)
        staged = memory[: values.nbytes].view(values.dtype).copy_(values, non_blocking=True)
        terms = Flat([(0, staged)]).views(plan.layout, plan.params)

        def add() -> None:
            add_each(totals, terms)
            for norm, total in zip(norms, totals, strict=False):
                norm.copy_(host_norm([total], 2, _norm_dtype(plan)))
            totals.clear()  # or they would look as if the user held them

        self._staging.append((memory, on_host_after(flat.device, record_event(flat.device), add)))
        if norms:
            _note_norms(plan, norms)

    def _free_staging(self, nbytes: int, pin: bool) -> torch.Tensor:
        """Host memory for a download. When all buffers are in use, it waits for the oldest."""
        if len(self._staging) == _STAGING_BUFFERS:
            self._staging[0][1].result()
            memory, _ = self._staging.popleft()
            if memory.numel() >= nbytes:
                return memory
        return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=pin)

    def wait_for_host(self) -> bool:
        """Block until offloaded gradients are complete, and return whether there were any.

        The current stream must have joined the side streams.
        """
        if (device := self._downloaded_from) is not None:
            with traced("wait for download", OUTSIDE_UNITS):
                record_event(device).synchronize()
                for _, added in self._staging:
                    added.result()
            self._downloaded_from = None
        return device is not None

    def finish(self) -> bool:
        """End a backward: clear the `grad` of what no rank used, and run accumulation hooks.

        Returns whether the host has waited for the device.
        """
        waited = self.wait_for_host()
        self._complete(list(self._unconfirmed), list(self.hooked))
        self.forget()
        return waited

    def finish_early(self, is_complete: Callable[[GradientPlan], bool]) -> None:
        """As `finish`, for the plans with hooks to which this backward will add no more."""
        plans = list(filter(is_complete, self.hooked))
        self._complete([p for plan in plans for p in plan.params if p in self._unconfirmed], plans)

    def _complete(self, params: Sequence[HSDPParamV2], plans: Sequence[GradientPlan]) -> None:
        if unconfirmed := {param: self._unconfirmed.pop(param) for param in params}:
            flags = [used[index] for uses in unconfirmed.values() for used, index in uses]
            verdicts = iter(torch.stack(flags).tolist())
            for param, uses in unconfirmed.items():
                if not sum(next(verdicts) for _ in uses):
                    param.clear_reduced_gradient()
        for plan, serial in [(plan, self.hooked.pop(plan)) for plan in plans]:
            for param in plan.params:
                run_accumulation_hooks(param, serial)

    def forget(self) -> None:
        """Drop what `finish` would have done, as after a failed backward."""
        self._unconfirmed, self.hooked, self.sent = {}, {}, []
