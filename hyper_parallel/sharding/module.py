"""What a module gains, and what it keeps doing, once it is sharded."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from hyper_parallel.device.lanes import lanes_of
from hyper_parallel.sharding import parking, registry
from hyper_parallel.sharding.blank_buffers import converting_buffers
from hyper_parallel.sharding.host_memory import place_on_host
from hyper_parallel.sharding.param_group import groups_of
from hyper_parallel.sharding.scan import STATE, state_of
from hyper_parallel.sharding.state import HSDPStateV2
from hyper_parallel.sharding.torch_hooks import before_zero_grad
from hyper_parallel.sharding.tree import shards_shown, units_in
from hyper_parallel.torch_internals.autograd import in_backward
from hyper_parallel.torch_internals.fsdp import ReductionHandle
from hyper_parallel.torch_internals.modules import frame_not_compiled


class UnshardHandle(fsdp.UnshardHandle):
    """Returned by `unshard(async_op=True)`."""

    def __init__(self, unit: HSDPStateV2) -> None:
        self._unit: HSDPStateV2 | None = unit

    def wait(self) -> None:
        """Make the module show its whole parameters, ready for the current stream."""
        unit, self._unit = self._unit, None
        if unit is not None:
            unit.wait_for_unshard()


class GradientReductionHandle(ReductionHandle):
    """Returned by `finalize_backward(async_op=True)`."""

    def __init__(self, wait: Callable[[], None] | None) -> None:
        self._wait = wait

    def wait(self) -> None:
        """Put the reduced gradients in place, ready for the current stream. All ranks call it."""
        if self._wait is not None:
            self._wait()
            self._wait = None


def _unit_of(module: object) -> HSDPStateV2:
    if not isinstance(module, HSDPModule):
        raise ValueError(
            f"Expected a module that fully_shard returned, not a {type(module).__name__}."
        )
    return vars(module)[STATE]


def _units(module: "HSDPModule", recurse: bool) -> list[HSDPStateV2]:
    return units_in(cast(nn.Module, module)) if recurse else [_unit_of(module)]


def _set(module: "HSDPModule", recurse: bool, **values: Any) -> None:
    for unit in _units(module, recurse):
        vars(unit.settings).update(values)


def _root(module: "HSDPModule", method: str) -> HSDPStateV2:
    unit = _unit_of(module)
    if unit.parent is not None:
        raise RuntimeError(f"{method} must be called on the root module, not on {unit.name}.")
    return unit


def _plain(module: "HSDPModule") -> Any:
    """The user's class, past torch's `FSDPModule`, whose methods reach into FSDP2."""
    return super(fsdp.FSDPModule, module)


def _cannot_honour(method: str) -> NoReturn:
    raise NotImplementedError(
        f"{method} is not supported: parameters are gathered straight into their final memory. "
        "Remove the call, or allocate in your own set_custom_all_gather and "
        "set_custom_reduce_scatter."
    )


class HSDPModule(fsdp.FSDPModule):
    """A sharded module. Methods that torch's `FSDPModule` has mean the same here."""

    _orig_cls_mro_index = 3

    @frame_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        return self.__dict__[STATE].run(self, call, args, kwargs)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        unit = _unit_of(self)
        unit.unshard(async_op)
        return UnshardHandle(unit) if async_op else None

    def reshard(self) -> None:
        _unit_of(self).shard()

    def prefetch(self) -> None:
        """Start gathering this unit's parameters for its next forward. All ranks must call it."""
        _unit_of(self).prefetch()

    def reset_iter_state(self) -> None:
        _unit_of(self).reset_iter_state()

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        unit = _root(self, "set_manual_backward_finalization")
        if in_backward() and enabled != unit.settings.manual_finalization:
            raise RuntimeError(
                "set_manual_backward_finalization cannot change mode during backward."
            )
        unit.settings.manual_finalization = enabled

    def finalize_backward(self, *, async_op: bool = False) -> GradientReductionHandle | None:
        unit, wait = _root(self, "finalize_backward"), None
        if unit.scheduler.ready:
            if not unit.settings.manual_finalization:
                raise RuntimeError(
                    "finalize_backward requires manual backward finalization. Call "
                    "set_manual_backward_finalization(True) before the forward."
                )
            wait = unit.scheduler.finalize(unit)
        handle = GradientReductionHandle(wait)
        if async_op:
            return handle
        handle.wait()
        return None

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        _set(self, recurse, keep_unsharded_storage=keep)

    def set_unshard_in_current_stream(
        self, unshard_in_current_stream: bool, *, recurse: bool = True
    ) -> None:
        """Has no effect: gathered memory always comes from the compute stream's pool."""

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        return lanes_of(_unit_of(self).parallel.device).gather.stream

    def set_custom_all_reduce(self, comm: Any) -> None:
        unit = _unit_of(self)
        if unit.parallel.shard_dim is not None and unit.parallel.mesh.ndim == 1:
            raise ValueError(
                f"set_custom_all_reduce requires a replication mesh, but {unit.name} is only "
                "sharded. Use set_custom_reduce_scatter, or a 2D mesh."
            )
        unit.settings.custom_all_reduce = comm

    def set_reduce_scatter_input_fn(
        self, fn: Callable[..., Any] | None, /, *, recurse: bool = True
    ) -> None:
        if fn is not None:
            raise NotImplementedError(
                "set_reduce_scatter_input_fn is not supported: large gradients are sent from "
                "where autograd left them, with no input buffer to fill. Remove the call."
            )

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            unit.set_requires_grad_sync(requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        _set(self, recurse, all_reduce=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(
                f"reshard_after_forward must be a bool, not {reshard_after_forward!r}."
            )
        _set(self, recurse, reshard_after_forward=reshard_after_forward)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        _set(self, recurse, reshard_after_backward=reshard_after_backward)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        _set(self, False, unshard_in_backward=unshard_in_backward)

    def set_modules_to_forward_prefetch(self, modules: Sequence[fsdp.FSDPModule]) -> None:
        _unit_of(self).forward_prefetch = list(map(_unit_of, modules)) or None

    def set_modules_to_backward_prefetch(self, modules: Sequence[fsdp.FSDPModule]) -> None:
        _unit_of(self).backward_prefetch = list(map(_unit_of, modules)) or None

    def set_reduce_op_type(self, reduce_op_type: str, *, recurse: bool = True) -> None:
        """Divide the ranks' summed gradients by their number ("avg") or by one ("sum")."""
        for unit in _units(self, recurse):
            unit.set_reduce_op_type(reduce_op_type)

    def set_gradient_scaling_factor(self, factor: float | None, *, recurse: bool = True) -> None:
        """Multiply reduced gradients by `factor`."""
        for unit in _units(self, recurse):
            unit.set_gradient_scaling_factor(factor)

    def set_gradient_divide_factor(self, factor: float) -> None:
        if factor == 0 or not math.isfinite(factor):
            raise ValueError(f"The gradient divide factor must be finite and not 0, not {factor}.")
        _set(self, False, divisor=float(factor))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        _set(self, False, force_sum=enable)

    def set_custom_all_gather(self, comm: Any) -> None:
        _set(self, False, custom_all_gather=comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        _set(self, False, custom_reduce_scatter=comm)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: Any = None
    ) -> None:
        parallel = _unit_of(self).parallel
        if stream is not None and parallel.replicas:
            raise ValueError("set_all_reduce_hook takes no stream on an HSDP mesh.")

        def on_stream(reduced: torch.Tensor) -> None:
            device = torch.get_device_module(parallel.device.type)
            lane = device.current_stream()
            stream.wait_stream(lane)
            with device.stream(stream):
                hook(reduced)
            lane.wait_stream(stream)

        _set(self, False, all_reduce_hook=hook if stream is None else on_stream)

    def set_post_optim_event(self, event: torch.Event) -> None:
        _unit_of(self).scheduler.wait_before_forward = event

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        if type(max_input_buffers) is not int:
            raise TypeError(f"max_input_buffers must be an int, not {max_input_buffers!r}.")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be at least 1, not {max_input_buffers}.")
        _set(self, recurse, reduces_in_flight=max_input_buffers)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        _set(self, recurse, separate_reduce_group=enable)
        if _unit_of(self).scheduler.ready:
            for group in groups_of(_units(self, recurse)):
                group.make_process_groups()

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Has no effect: every backward ends with its gradients in place."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Has no effect: ranks may always use different parameters."""

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """Has no effect: gathered memory always comes from the compute stream."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        if enable:
            _cannot_honour("set_allocate_memory_from_process_group_for_comm")

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        _cannot_honour("set_symm_mem_for_comm")

    def offload_weights(self) -> None:
        """Move the shards and buffers of this module, and of those inside it, to the host."""
        parking.park(_units(self, True), parking.ONLOAD)

    def onload_weights(self) -> None:
        parking.unpark(_units(self, True), parking.ONLOAD)

    def free_grad_buffers(self) -> None:
        """Drop all gradients and pooled buffers, and refuse a backward until they are built."""
        parking.drop_gradients(_units(self, True))
        parking.forbid_gradients(_units(self, True))

    def build_grad_buffers(self) -> None:
        """Allow a backward again. Its memory is allocated when it is needed."""
        parking.allow_gradients(_units(self, True))

    def clear_param_storage(self, color: str | None = None) -> None:
        """Free the device memory of the parameters of one colour. The host keeps their values."""
        if color is not None:
            parking.park(_units(self, True), parking.RESET, color)

    def reset_param_storage(self) -> None:
        parking.unpark(_units(self, True), parking.RESET)

    def _get_fsdp_state(self) -> Any:
        return _unit_of(self)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        unit = _unit_of(self)
        for group in unit.param_groups:
            group.refuse_if_parked()
        unit.detach_from_shards()
        for param in unit.hsdp_params:
            param.note_grad_dtype(param.sharded_param)
        try:
            with converting_buffers(unit.own_modules):
                return _plain(self)._apply(fn, *(() if recurse else (recurse,)))
        finally:
            unit.resync(keep_ties=True)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        unit = _unit_of(self)
        if unit.settings.storage.offload and not all(g.shards.pinned for g in unit.param_groups):
            # Pin now, or the first forward would move the shards from under this dict.
            place_on_host(unit.scheduler.groups(), for_training=False)
        with shards_shown([unit]):
            return _plain(self).state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        _unit_of(self).before_loading()
        for name, tensor in cast(nn.Module, self).named_parameters(remove_duplicate=False):
            param, value = registry.param_of(tensor), state_dict.get(prefix + name)
            whole = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
            if whole and param is not None and value.shape == param.split.shape:  # type: ignore[union-attr]
                state_dict[prefix + name] = param.shard_of(value)  # type: ignore[arg-type]
        _plain(self)._load_from_state_dict(state_dict, prefix, *rest)

    def zero_grad(self, set_to_none: bool = True) -> None:
        units = units_in(cast(nn.Module, self))
        before_zero_grad([param for unit in units for param in unit.hsdp_params], set_to_none)
        with shards_shown(units):
            _plain(self).zero_grad(set_to_none)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPModule":
        twin = memo[id(self)] = object.__new__(type(self))
        unit = _unit_of(self)
        with shards_shown([unit]):
            twin_unit = copy.deepcopy(unit, memo)
            twin.__setstate__(copy.deepcopy(_plain(self).__getstate__(), memo))  # type: ignore[attr-defined]
        if twin_unit.modules and all(map(state_of, twin_unit.modules)):
            twin_unit.resync()
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "A sharded module cannot be pickled. Use save_checkpoint, or save its state dict."
        )


FSDPModule = HSDPModule


def refuse_unknown_methods() -> None:
    """A method that a newer torch adds to `FSDPModule` would reach for state that we lack."""
    for name in vars(fsdp.FSDPModule).keys() - vars(HSDPModule).keys():
        if not name.startswith("_"):
            setattr(HSDPModule, name, functools.partialmethod(_unknown_method, name))


def _unknown_method(module: HSDPModule, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"FSDPModule.{name} of torch {torch.__version__} is not supported by this version of "
        "hyper_parallel. Remove the call, or upgrade hyper_parallel."
    )


def after_load(module: nn.Module, incompatible_keys: Any) -> None:
    _unit_of(module).resync(keep_ties=True)


@functools.cache
def sharded_class(plain: type[nn.Module]) -> type:
    """Keeps the class's name, by which libraries such as transformers recognise a module."""

    @functools.wraps(plain.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.__dict__[STATE].running:
            return plain.forward(self, *args, **kwargs)
        return self.__dict__[STATE].run(self, plain.forward, (self, *args), kwargs)

    # The compiler keeps a bounded cache for each code object, so each class needs its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    namespace = {
        "forward": forward,
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__doc__": plain.__doc__,
    }
    return type(plain)(plain.__name__, (HSDPModule, plain), namespace)  # type: ignore[misc]


class _ForwardMethod:
    """An object, not a closure, so that `deepcopy` binds it to the copy."""

    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        self._module = module
        functools.update_wrapper(self, method, updated=())

    @frame_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__  # type: ignore[attr-defined]
        return self._module.__dict__[STATE].run(self._module, method, args, kwargs)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gather `module`'s parameters around this method too. Does nothing if it is not sharded."""
    if not isinstance(module, HSDPModule):
        return
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}.")
    setattr(module, method_name, _ForwardMethod(module, getattr(module, method_name)))


def share_comm_ctx(modules: Iterable[fsdp.FSDPModule]) -> None:
    """Schedule several sharded models as one, so that they share the buffers in flight."""
    units = list(map(_unit_of, modules))
    for unit in units[1:]:
        units[0].scheduler.merge(unit.scheduler)
