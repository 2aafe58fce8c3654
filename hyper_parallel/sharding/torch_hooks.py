"""What units must learn from optimizers and from the rest of torch."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hyper_parallel.comm.groups import carrier
from hyper_parallel.comm.order import announce_call
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.worker import record_event
from hyper_parallel.sharding.dispatch.tensor import WatchedTensor, assign_data, rest, watch_again
from hyper_parallel.sharding.group.param_group import HSDPParamGroup, group_of
from hyper_parallel.sharding.params.param import (
    HSDPParamV2,
    assign_unsharded_data,
    param_of,
    unsharded_data,
)
from hyper_parallel.sharding.params.spec import is_on_our_mesh, mesh_device
from hyper_parallel.sharding.runtime.scheduler import (
    Scheduler,
    hook_entry_nodes,
    trains_beside_a_unit,
)
from hyper_parallel.sharding.unit.averaging import warn_of_unaveraged
from hyper_parallel.sharding.unit.offload import move_tensors
from hyper_parallel.sharding.unit.state import explain_use_of_shard, state_of, states_owning
from hyper_parallel.swapping import is_swap_optimizer
from hyper_parallel.torch_internals import patches
from hyper_parallel.torch_internals.dtensor import allow_in_foreach
from hyper_parallel.torch_internals.modules import has_step_hooks
from hyper_parallel.torch_internals.tensors import no_torch_function


def _recovered(params: Iterable[HSDPParamV2]) -> tuple[list[HSDPParamGroup], list[Scheduler]]:
    """The parameters' groups and schedulers, each once."""
    groups = list(dict.fromkeys(filter(None, map(group_of, params))))
    one_of_each = {group.listener: group.params[0] for group in groups}.values()
    return groups, [state.scheduler for param in one_of_each for state in states_owning(param)[:1]]


class _Stepped:
    """The parameters of ours among an optimizer's."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.ids = list(map(id, tensors))
        found = [(tensor, param_of(tensor)) for tensor in tensors]
        self.params = [p for tensor, p in found if p is not None and tensor is p.sharded_param]
        self.stale = [(t, p) for t, p in found if p is not None and t is not p.sharded_param]
        """Tensors that stand for one of ours, but are not its shard."""
        self.with_main_grad = [param for param in self.params if param.policy.main_grad]
        self.any_offloaded = any(param.policy.offload for param in self.params)
        self.times_moved = 0
        self.unchecked = [t for t, p in found if p is None and not isinstance(t, DTensor)]
        """Those of no unit, until they are first stepped."""
        self.is_new = True

    def check_averaging(self, schedulers: Sequence[Scheduler]) -> None:
        if self.is_new:
            self.is_new = False
            for unit in (unit for scheduler in schedulers for unit in scheduler.units):
                for listing in state_of(unit).members.listings:
                    if (problem := listing.problem(unit.name, after_backward=True)) is not None:
                        raise RuntimeError(problem)
        if stepping := [tensor for tensor in self.unchecked if tensor.grad is not None]:
            self.unchecked = [tensor for tensor in self.unchecked if tensor.grad is None]
            spans_ranks = any(param.mesh_info.size > 1 for param in self.params)
            warn_of_unaveraged([t for t in stepping if spans_ranks or trains_beside_a_unit(t)])


_stepped: weakref.WeakKeyDictionary[Optimizer, _Stepped] = weakref.WeakKeyDictionary()


def _stepped_by(optimizer: Optimizer) -> _Stepped:
    tensors = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
    known = _stepped.get(optimizer)
    if known is None or known.ids != list(map(id, tensors)):
        known = _stepped[optimizer] = _Stepped(tensors)
    return known


def _has_closure(args: Any, kwargs: Any) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _onload_state(optimizer: Optimizer, params: Sequence[HSDPParamV2]) -> None:
    """State that was loaded while its parameter was offloaded has followed it to the host."""
    counters_too = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    kind = torch.Tensor if counters_too else DTensor
    for param in params:
        state = optimizer.state.get(param.sharded_param, {}).values()
        move_tensors([value for value in state if isinstance(value, kind)], param.storage_device)


@dataclass
class Step:
    """The flags stay set if an exception cuts it short, until a load replaces what it tore."""

    began: int
    tears_weights: bool
    tears_state: bool


class _Steps:
    """The latest step of each optimizer, of which a save must not take half."""

    def __init__(self) -> None:
        self.latest: weakref.WeakKeyDictionary[Optimizer, Step] = weakref.WeakKeyDictionary()
        self.clock = count()
        """Puts steps, loads and saves in order."""

    def note_begun(self, optimizer: Optimizer, *, may_tear: bool) -> None:
        self.latest[optimizer] = Step(next(self.clock), may_tear, may_tear)

    def note_ended(self, optimizer: Optimizer) -> None:
        if (step := self.latest.get(optimizer)) is not None:
            step.tears_weights = step.tears_state = False


steps = _Steps()


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    with no_torch_function():
        stepped = _stepped_by(optimizer)
        _check_step(optimizer, stepped, args, kwargs)
        if stepped.params and isinstance(flag := vars(optimizer).get("found_inf"), torch.Tensor):
            # A scaler adds up the flags of devices and ranks, but fused kernels skip only at 1.
            vars(optimizer)["found_inf"] = flag.clamp(max=1).reshape(())
        if stepped.any_offloaded:
            _prepare_fused_step_on_host(optimizer)
        if not _has_closure(args, kwargs) and _is_known_to_suit_dtensor(optimizer):
            rest(stepped.params, [param.sharded_param for param in stepped.params])
    # What a closure raises has changed nothing.
    steps.note_begun(optimizer, may_tear=not _has_closure(args, kwargs))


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


def _is_known_to_suit_dtensor(optimizer: Optimizer) -> bool:
    is_known = type(optimizer).step.__module__.startswith(("torch.optim", "hyper_parallel"))
    return is_known and not has_step_hooks(optimizer)


def _check_step(optimizer: Optimizer, stepped: _Stepped, args: Any, kwargs: Any) -> None:
    for tensor, param in stepped.stale:
        is_pending = (group := group_of(param)) is not None and group.gradients.is_pending
        if tensor.grad is None and (is_pending or param.sharded_param.grad is not None):
            raise RuntimeError(
                f"The optimizer holds an unsharded form of {param.name}, so it would train "
                "nothing. Build it after fully_shard, while no backward is pending."
            )
    groups, schedulers = _recovered(stepped.params)
    for scheduler in schedulers:
        scheduler.refuse_if_finalizing()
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
    if times_moved != stepped.times_moved and not is_swap_optimizer(optimizer):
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
    watch_again()
    if _has_closure(args, kwargs):  # which has gathered the old values again
        for group in _recovered(_stepped_by(optimizer).params)[0]:
            group.before_shards_change()


def before_zero_grad(params: Sequence[HSDPParamV2], set_to_none: bool) -> None:
    """Also clear the gradients that `grad` does not show."""
    groups, schedulers = _recovered(params)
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
def _before_optimizer_zero_grad(optimizer: Optimizer, set_to_none: bool) -> Any:
    params = _stepped_by(optimizer).params
    before_zero_grad(params, set_to_none)
    return no_torch_function() if params else contextlib.nullcontext()


def _assign_dtensor_data(tensor: DTensor, value: torch.Tensor) -> None:
    param = param_of(tensor)
    is_shard = param is not None and tensor is param.sharded_param
    (assign_data if is_shard else assign_unsharded_data)(tensor, value)


def _with_unsharded_forms(inputs: Sequence[Any], accumulates: bool) -> Sequence[Any]:
    """The graph holds the unsharded parameters, so naming the shards would compute nothing."""
    found = [param_of(each) for each in inputs if isinstance(each, torch.Tensor)]
    params = [param for param in found if param is not None and param.unsharded is not None]
    if accumulates:
        for scheduler in _recovered(params)[1]:
            scheduler.select_inputs()
        return [*inputs, *(param.unsharded for param in params)]
    given = set(map(id, inputs))
    for param in params:
        if id(param.sharded_param) in given:
            raise RuntimeError(
                f"torch.autograd.grad cannot return the gradient of {param.name}, which is "
                "sharded. Call backward(inputs=...) and read its grad."
            )
    return inputs


@contextlib.contextmanager
def _unscaling(grads: list[DTensor], found_inf: torch.Tensor) -> Iterator[None]:
    """Wait for GradScaler's scale and flag, and afterwards share the flag among the ranks.

    For offloaded gradients it downloads both, and does not wait. Its own sharing looks at the
    first gradient's placements only, and sends from the host to NCCL.
    """
    if found_inf.device == HOST:
        for device in {mesh_device(grad) for grad in grads if is_on_our_mesh(grad)} - {HOST}:
            record_event(device).synchronize()
    yield
    groups = {
        grad.device_mesh.get_group(dim): None
        for grad in {(g.device_mesh, g.placements): g for g in grads}.values()
        for dim, placement in enumerate(grad.placements)
        if not placement.is_replicate()
    }
    announce_call("unscales gradients", list(groups))
    for group in groups:
        staged = found_inf.to(carrier(group, found_inf.device))
        dist.all_reduce(staged, dist.ReduceOp.MAX, group)
        found_inf.copy_(staged)


@functools.cache
def install() -> None:
    """Once a process, at the first `fully_shard`."""
    patches.let_views_be_pickled(is_on_our_mesh)
    patches.on_zero_grad(_before_optimizer_zero_grad)
    patches.on_dtensor_data(unsharded_data, _assign_dtensor_data)
    prepare = torch.compiler.disable(hook_entry_nodes)
    patches.on_backward(prepare, _with_unsharded_forms, explain_use_of_shard)
    patches.on_unscale(is_on_our_mesh, _unscaling)
    allow_in_foreach(WatchedTensor)
    watch_steps()


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
