"""What units do around any optimizer's `step` and `zero_grad`."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.comm.regions import check_is_own
from hyper_parallel.device.discovery import HOST
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.interop.autograd import meshes_trained_with
from hyper_parallel.sharding.interop.owners import groups_and_schedulers
from hyper_parallel.sharding.params.origin import derived
from hyper_parallel.sharding.params.param import (
    HSDPParamV2,
    param_of,
)
from hyper_parallel.sharding.params.step_log import steps
from hyper_parallel.sharding.runtime.scheduler import Scheduler
from hyper_parallel.sharding.unit.averaging import check_gradients_agree, unaveraged
from hyper_parallel.sharding.unit.offload import move_tensors
from hyper_parallel.sharding.unit.state import state_of
from hyper_parallel.torch_internals.tensors import no_torch_function, version_of


class _Stepped:
    """An optimizer's parameters, sorted into our shards, other forms of those, and the rest."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.ids = list(map(id, tensors))
        found = [(tensor, param_of(tensor)) for tensor in tensors]
        self.params = [p for tensor, p in found if p is not None and tensor is p.sharded_param]
        self.stale = [(t, p) for t, p in found if p is not None and t is not p.sharded_param]
        """Tensors that stand for one of ours, but are not its shard."""
        self.with_main_grad = [param for param in self.params if param.policy.main_grad]
        self.any_offloaded = any(param.policy.offload for param in self.params)
        self.times_moved = 0
        self.state_id = 0
        """That of the optimizer's `state` at its last step. A load replaces it."""
        self.unchecked = [t for t, p in found if p is None and not isinstance(t, DTensor)]
        """Those of no unit, until a step finds them trainable."""
        self._unaveraged: dict[MeshInfo, list[tuple[str, torch.Tensor]]] = {}
        self._is_new = True

    def check_averaging(self, schedulers: Sequence[Scheduler]) -> None:
        """Raise if the step would train a parameter of no unit differently on different ranks."""
        if self._is_new:
            self._is_new = False
            for unit in (unit for scheduler in schedulers for unit in scheduler.units):
                for listing in state_of(unit).members.listings:
                    if (problem := listing.problem(unit.name, after_backward=True)) is not None:
                        raise RuntimeError(problem)
        if trained := [tensor for tensor in self.unchecked if tensor.requires_grad]:
            self.unchecked = [tensor for tensor in self.unchecked if not tensor.requires_grad]
            meshes = {}
            for tensor in trained:
                beside = [p.mesh_info for p in self.params] or meshes_trained_with(tensor)
                widest = max(beside, key=lambda each: each.size, default=None)
                if widest is not None and widest.size > 1:
                    meshes[tensor] = widest
            for name, tensor in unaveraged(list(meshes)):
                self._unaveraged.setdefault(meshes[tensor], []).append((name, tensor))
        for mesh_info, named in self._unaveraged.items():
            check_gradients_agree(named, mesh_info.ranks)


_stepped: weakref.WeakKeyDictionary[Optimizer, _Stepped] = weakref.WeakKeyDictionary()


def _stepped_by(optimizer: Optimizer) -> _Stepped:
    tensors = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
    known = _stepped.get(optimizer)
    if known is None or known.ids != list(map(id, tensors)):
        known = _stepped[optimizer] = _Stepped(tensors)
    return known


def _has_closure(args: Any, kwargs: Any) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _take_up_state(optimizer: Optimizer, params: Sequence[HSDPParamV2]) -> None:
    """Mark state that may have been loaded as its shards', and refuse another rank's."""
    for param in params:
        for key, value in optimizer.state.get(shard := param.sharded_param, {}).items():
            check_is_own(f"The state {key!r} of {param.name}", value, shard)
            derived(value, shard)


def _onload_state(optimizer: Optimizer, params: Sequence[HSDPParamV2]) -> None:
    """Move state to its parameters' device: a load while they were away put it on the host."""
    counters_too = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    kind = torch.Tensor if counters_too else DTensor
    for param in params:
        state = optimizer.state.get(param.sharded_param, {}).values()
        move_tensors([value for value in state if isinstance(value, kind)], param.storage_device)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    with no_torch_function():
        stepped = _stepped_by(optimizer)
        _check_step(optimizer, stepped, args, kwargs)
        if stepped.params and isinstance(flag := vars(optimizer).get("found_inf"), torch.Tensor):
            # A scaler adds up the flags of devices and ranks, but fused kernels skip only at 1.
            vars(optimizer)["found_inf"] = flag.clamp(max=1).reshape(())
        if stepped.any_offloaded:
            _prepare_fused_step_on_host(optimizer)
    watched = _with_watched_closure(optimizer, args, kwargs) if _has_closure(args, kwargs) else None
    steps.note_begun(optimizer)
    return watched


def _with_watched_closure(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a step, which is withdrawn if its closure raises before any write."""

    def versions() -> list[int]:
        with no_torch_function():
            return [version_of(p) for group in optimizer.param_groups for p in group["params"]]

    def watched(closure: Any) -> Any:
        @functools.wraps(closure, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            is_untouched = versions() == before
            try:
                return closure(*args, **kwargs)
            except BaseException:
                if is_untouched:
                    steps.note_withdrawn(optimizer, earlier)
                raise

        return run

    before, earlier = versions(), steps.latest.get(optimizer)
    if len(args) > 1 and callable(args[1]):
        return (args[0], watched(args[1]), *args[2:]), kwargs
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": watched(closure)}
    return args, kwargs


def _prepare_fused_step_on_host(optimizer: Optimizer) -> None:
    """Leave torch's fused optimizers no scalar to download: they would read it with no wait."""
    for name in ("grad_scale", "found_inf"):  # GradScaler sets them for this one step
        if isinstance(value := getattr(optimizer, name, None), torch.Tensor):
            setattr(optimizer, name, value.to(HOST))
    updater = getattr(optimizer, "optimizer", optimizer)
    if type(updater).step.__module__.startswith("torch.optim"):
        for group in optimizer.param_groups:
            on_device = group.get("fused") and getattr(group["lr"], "device", HOST) != HOST
            if on_device and any(param.device == HOST for param in group["params"]):
                raise RuntimeError(
                    f"lr is a tensor on {group['lr'].device}, which a fused "
                    f"{type(updater).__name__} cannot read safely for offloaded parameters. "
                    "Pass a float or a CPU tensor."
                )


def _check_step(optimizer: Optimizer, stepped: _Stepped, args: Any, kwargs: Any) -> None:
    """Refuse a step that would train wrongly, and drop what was gathered from the old weights."""
    for tensor, param in stepped.stale:
        is_pending = (group := group_of(param)) is not None and group.gradients.is_pending
        if tensor.grad is None and (is_pending or param.sharded_param.grad is not None):
            raise RuntimeError(
                f"The optimizer holds an unsharded form of {param.name}, so it would train "
                "nothing. Build it after fully_shard, while no backward is pending."
            )
    groups, schedulers = groups_and_schedulers(stepped.params)
    for scheduler in schedulers:
        scheduler.refuse_if_finalizing()
    if stepped.state_id != id(optimizer.state):
        _take_up_state(optimizer, stepped.params)
        stepped.state_id = id(optimizer.state)
    stepped.check_averaging(schedulers)
    for group in groups:
        group.refuse_if_away()
        if group.gradients.is_pending and not _has_closure(args, kwargs):
            raise RuntimeError(
                f"The gradients of {group.name} have not been reduced, so this step would leave "
                "them out. Call set_requires_gradient_sync(True) before the last backward."
            )
        group.before_shards_change()
    graph_is_pending = any(scheduler.tapes.any_open for scheduler in schedulers)
    for param in stepped.params if graph_is_pending else ():
        if param.sharded_param.grad is not None:
            param.note_changed()
    times_moved = sum(group.host.times_moved for group in groups)
    if times_moved != stepped.times_moved and not hasattr(optimizer, "keeps_state_on_host"):
        stepped.times_moved = times_moved
        _onload_state(optimizer, stepped.params)
    if not getattr(optimizer, "supports_main_grad", False):
        for param in stepped.with_main_grad:
            grad = param.sharded_param.grad
            if grad is not None and grad.dtype != param.dtype:
                raise RuntimeError(
                    f"{param.name} is {param.dtype}, with its gradient in main_grad, which "
                    f"{type(optimizer).__name__} does not know. Use hyper_parallel.optim.AdamW, "
                    "keep the shards in float32, or turn apply_grad_on_fp32_main_grad off."
                )


@torch.compiler.disable
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    steps.note_ended(optimizer)
    if _has_closure(args, kwargs):  # which has gathered the old values again
        stepped = _stepped_by(optimizer)
        for group in groups_and_schedulers(stepped.params)[0]:
            group.before_shards_change()
        stepped.check_averaging(())  # the gradients were not there before


def before_zero_grad(params: Sequence[HSDPParamV2], set_to_none: bool) -> None:
    """Clear the gradients that `grad` does not show: unreduced ones, and `main_grad`."""
    groups, schedulers = groups_and_schedulers(params)
    for scheduler in schedulers:
        scheduler.refuse_if_finalizing()
    for group in groups:
        if group.gradients.is_pending or group.has_unsharded_gradients():
            group.gradients.drop(params)
    if set_to_none:
        for param in params:
            if param.policy.main_grad:
                param.clear_reduced_gradient()


@torch.compiler.disable
def before_optimizer_zero_grad(optimizer: Optimizer, set_to_none: bool) -> Any:
    """As `before_zero_grad`. Returns the context for torch's own `zero_grad` to run in."""
    params = _stepped_by(optimizer).params
    before_zero_grad(params, set_to_none)
    return no_torch_function() if params else contextlib.nullcontext()


@functools.cache
def watch_steps() -> None:
    """Hook the `step` of every optimizer in the process, once."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
