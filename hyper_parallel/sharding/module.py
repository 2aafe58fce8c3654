"""What a module gains, and what it keeps doing, once it is sharded."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from hyper_parallel.device.streams import run_on_stream, streams_of
from hyper_parallel.host.shards import Away
from hyper_parallel.sharding.group.host_memory import place_on_host
from hyper_parallel.sharding.interop.optimizers import before_zero_grad
from hyper_parallel.sharding.params.origin import note_in_state_dict
from hyper_parallel.sharding.params.param import param_of
from hyper_parallel.sharding.unit import offload
from hyper_parallel.sharding.unit.blank_buffers import converting_buffers
from hyper_parallel.sharding.unit.membership import STATE
from hyper_parallel.sharding.unit.state import HSDPStateV2, get_hsdp_state
from hyper_parallel.sharding.unit.tree import groups_in, shards_on_this_rank, states_in
from hyper_parallel.torch_internals.autograd import in_backward
from hyper_parallel.torch_internals.fsdp import ReductionHandle, fsdp_state
from hyper_parallel.torch_internals.modules import frame_not_compiled
from hyper_parallel.torch_internals.tensors import no_torch_function


class UnshardHandle(fsdp.UnshardHandle):
    """Returned by `unshard(async_op=True)`."""

    def __init__(self, state: HSDPStateV2) -> None:
        self._state: HSDPStateV2 | None = state

    def wait(self) -> None:
        """Register the unsharded parameters, ready for the current stream. All ranks call it."""
        state, self._state = self._state, None
        if state is not None:
            state.wait_for_unshard()


class GradientReductionHandle(ReductionHandle):
    """Returned by `finalize_backward(async_op=True)`."""

    def __init__(self, wait: Callable[[], None] | None) -> None:
        self._wait = wait

    def wait(self) -> None:
        """Put the reduced gradients in place, ready for the current stream. All ranks call it."""
        if self._wait is not None:
            self._wait()
            self._wait = None


def _state_of(module: object) -> HSDPStateV2:
    if not isinstance(module, HSDPModule):
        raise ValueError(
            f"Expected a module that fully_shard returned, not a {type(module).__name__}."
        )
    return vars(module)[STATE]


def _states(module: "HSDPModule", recurse: bool) -> list[HSDPStateV2]:
    return states_in(cast(nn.Module, module)) if recurse else [_state_of(module)]


def _set(module: "HSDPModule", recurse: bool, **values: Any) -> None:
    for state in _states(module, recurse):
        vars(state.unit.settings).update(values)


def _root(module: "HSDPModule", method: str) -> HSDPStateV2:
    state = _state_of(module)
    if state.unit.parent is not None:
        raise RuntimeError(f"{method} must be called on the root module, not on {state.unit.name}.")
    return state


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
    """A sharded module. Methods that torch's `FSDPModule` has mean the same here.

    All ranks of its mesh must make the same calls, unless a method says otherwise.
    """

    _orig_cls_mro_index = 3

    @frame_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        return self.__dict__[STATE].run(self, call, args, kwargs)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this unit's parameters, and register them on its modules until `reshard`.

        Args:
            async_op: Only start, and return a handle to `wait()` on.
        """
        state = _state_of(self)
        state.unshard(async_op)
        return UnshardHandle(state) if async_op else None

    def reshard(self) -> None:
        """Free this unit's unsharded parameters, and register the shards."""
        _state_of(self).shard()

    def prefetch(self) -> None:
        """Start gathering this unit's parameters for its next forward."""
        _state_of(self).prefetch()

    def reset_iter_state(self) -> None:
        """Drop all that is gathered or in flight, and unreduced gradients."""
        _state_of(self).reset_iter_state()

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Allow `finalize_backward`. Call it on the root.

        Until that call, what one forward keeps for its backward serves the next forwards too.

        Args:
            enabled: Whether the caller will finalize each backward.
        """
        state = _root(self, "set_manual_backward_finalization")
        if in_backward() and enabled != state.unit.settings.manual_finalization:
            raise RuntimeError(
                "set_manual_backward_finalization cannot change mode during backward."
            )
        state.unit.settings.manual_finalization = enabled

    def finalize_backward(self, *, async_op: bool = False) -> GradientReductionHandle | None:
        """Reduce and reshard what earlier backwards left, as the settings now say.

        Args:
            async_op: Only start, and return a handle to `wait()` on before gradients are read.
        """
        state, wait = _root(self, "finalize_backward"), None
        if state.orders:
            if not state.unit.settings.manual_finalization:
                raise RuntimeError(
                    "finalize_backward requires manual backward finalization. Call "
                    "set_manual_backward_finalization(True) before the forward."
                )
            wait = state.scheduler.finalize(state.unit)
        handle = GradientReductionHandle(wait)
        if async_op:
            return handle
        handle.wait()
        return None

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        """Choose whether resharding keeps the memory, so that its addresses last.

        Args:
            keep: Whether to keep it.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, keep_unsharded_storage=keep)

    def set_unshard_in_current_stream(
        self, unshard_in_current_stream: bool, *, recurse: bool = True
    ) -> None:
        """Has no effect: gathered memory always comes from the compute stream's pool.

        Args:
            unshard_in_current_stream: Ignored.
            recurse: Ignored.
        """

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        """The stream of all gathers and their uploads. One rank may ask alone."""
        return streams_of(_state_of(self).mesh_info.device).gather.stream

    def set_custom_all_reduce(self, comm: Any) -> None:
        """Replace the sum of this unit's gradients over the replicas.

        Args:
            comm: An `AllReduce`, which is always asked for `SUM`, or `None` for the default.
        """
        state = _state_of(self)
        if state.mesh_info.shard_dim is not None and state.mesh_info.mesh.ndim == 1:
            raise ValueError(
                f"set_custom_all_reduce requires a replication mesh, but {state.unit.name} is only "
                "sharded. Use set_custom_reduce_scatter, or a 2D mesh."
            )
        state.unit.settings.custom_all_reduce = comm

    def set_reduce_scatter_input_fn(
        self, fn: Callable[..., Any] | None, /, *, recurse: bool = True
    ) -> None:
        """Not supported.

        Args:
            fn: Must be `None`.
            recurse: Ignored.
        """
        if fn is not None:
            raise NotImplementedError(
                "set_reduce_scatter_input_fn is not supported: large gradients are sent from "
                "where autograd left them, with no input buffer to fill. Remove the call."
            )

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """Choose whether backward reduces gradients.

        Args:
            requires_gradient_sync: With `False`, unsharded gradients accumulate on each rank.
            recurse: Whether it applies to the units inside this one too.
        """
        for state in _states(self, recurse):
            state.set_requires_grad_sync(requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Choose whether backward sums gradients over the replicas.

        Args:
            requires_all_reduce: With `False`, reduce-scattered gradients accumulate.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, all_reduce=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change `fully_shard`'s argument of this name.

        Args:
            reshard_after_forward: With `False`, parameters stay gathered for backward.
            recurse: Whether it applies to the units inside this one too.
        """
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(
                f"reshard_after_forward must be a bool, not {reshard_after_forward!r}."
            )
        _set(self, recurse, reshard_after_forward=reshard_after_forward)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """Choose whether backward frees the unsharded parameters.

        Args:
            reshard_after_backward: With `False`, the next forward uses them again.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, reshard_after_backward=reshard_after_backward, may_stay_gathered=True)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Choose whether backward gathers this unit.

        Args:
            unshard_in_backward: `False` suits a unit whose backward reads no parameter.
        """
        _set(self, False, unshard_in_backward=unshard_in_backward)

    def set_modules_to_forward_prefetch(self, modules: Sequence[fsdp.FSDPModule]) -> None:
        """Replace the default prefetch of the next unit in forward.

        Args:
            modules: The sharded modules to gather while this one runs. Empty for the default.
        """
        states = map(_state_of, modules)
        _state_of(self).unit.forward_prefetch = {s.unit: s.prefetch for s in states} or None

    def set_modules_to_backward_prefetch(self, modules: Sequence[fsdp.FSDPModule]) -> None:
        """Replace the default prefetch of the next unit in backward.

        Args:
            modules: The sharded modules to gather while this one runs. Empty for the default.
        """
        _state_of(self).unit.backward_prefetch = [_state_of(m).unit for m in modules] or None

    def set_reduce_op_type(self, reduce_op_type: str, *, recurse: bool = True) -> None:
        """Choose the divisor of the ranks' summed gradients.

        Args:
            reduce_op_type: "avg" for the number of ranks, or "sum" for one.
            recurse: Whether it applies to the units inside this one too.
        """
        for state in _states(self, recurse):
            state.set_reduce_op_type(reduce_op_type)

    def set_gradient_scaling_factor(self, factor: float | None, *, recurse: bool = True) -> None:
        """Multiply reduced gradients.

        Args:
            factor: A finite number, or `None` for 1.
            recurse: Whether it applies to the units inside this one too.
        """
        for state in _states(self, recurse):
            state.set_gradient_scaling_factor(factor)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Choose the divisor of this unit's summed gradients.

        Args:
            factor: A finite number other than 0.
        """
        if factor == 0 or not math.isfinite(factor):
            raise ValueError(f"The gradient divide factor must be finite and not 0, not {factor}.")
        _set(self, False, divisor=float(factor))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The older name of `set_gradient_divide_factor`.

        Args:
            factor: A finite number other than 0.
        """
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Choose whether this unit's collectives may average.

        Args:
            enable: With `True` they only sum, and the scaling is done apart.
        """
        _set(self, False, force_sum=enable)

    def set_custom_all_gather(self, comm: Any) -> None:
        """Replace this unit's all-gather.

        Args:
            comm: An `AllGather`. Values are copied into and out of the buffers that it allocates.
        """
        _set(self, False, custom_all_gather=comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Replace this unit's reduce-scatter.

        Args:
            comm: A `ReduceScatter`. Values are copied into and out of its buffers.
        """
        _set(self, False, custom_reduce_scatter=comm)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: Any = None
    ) -> None:
        """Run a function on each flat buffer of this unit's reduced gradients.

        Args:
            hook: May change the buffer in place.
            stream: The stream to run it on. Not for an HSDP mesh.
        """
        mesh_info = _state_of(self).mesh_info
        if stream is not None and mesh_info.replicas:
            raise ValueError("set_all_reduce_hook takes no stream on an HSDP mesh.")

        def on_stream(reduced: torch.Tensor) -> None:
            run_on_stream(stream, mesh_info.device, functools.partial(hook, reduced))

        _set(self, False, all_reduce_hook=hook if stream is None else on_stream)

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Make the next forward wait for an event, as well as for the current stream.

        Args:
            event: Recorded after the optimizer's step.
        """
        _state_of(self).scheduler.wait_before_forward(event)

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """Trade memory for overlap in backward.

        Args:
            max_input_buffers: How many units' reduce-scatters may be in flight.
            recurse: Whether it applies to the units inside this one too.
        """
        if type(max_input_buffers) is not int:
            raise TypeError(f"max_input_buffers must be an int, not {max_input_buffers!r}.")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be at least 1, not {max_input_buffers}.")
        _set(self, recurse, reduces_in_flight=max_input_buffers)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Choose whether reduce-scatters have a process group apart from the gathers'.

        Args:
            enable: Whether they do.
            recurse: Whether it applies to the units inside this one too.
        """
        _set(self, recurse, separate_reduce_group=enable)
        if _state_of(self).orders:
            for group in groups_in(_states(self, recurse)):
                group.connect(None)

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Has no effect: every backward ends with its gradients in place.

        Args:
            is_last_backward: Ignored.
        """

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Has no effect: ranks may always use different parameters.

        Args:
            reduce_scatter_unused_params: Ignored.
            recurse: Ignored.
        """

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """Has no effect: gathered memory always comes from the compute stream."""

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Not supported.

        Args:
            enable: Must be `False`.
        """
        if enable:
            _cannot_honour("set_allocate_memory_from_process_group_for_comm")

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """Not supported.

        Args:
            backend: Ignored.
        """
        _cannot_honour("set_symm_mem_for_comm")

    def offload_weights(self) -> None:
        """Move the shards and buffers of this module, and of those inside it, to the host."""
        offload.offload_shards(_states(self, True), Away.OFFLOADED)

    def onload_weights(self) -> None:
        """Undo `offload_weights`."""
        offload.onload_shards(_states(self, True), Away.OFFLOADED)

    def free_grad_buffers(self) -> None:
        """Drop all gradients and pooled buffers, and refuse a backward until they are built."""
        offload.drop_gradients(_states(self, True))
        offload.forbid_gradients(_states(self, True))

    def build_grad_buffers(self) -> None:
        """Allow a backward again. Its memory is allocated when it is needed."""
        offload.allow_gradients(_states(self, True))

    def clear_param_storage(self, color: str | None = None) -> None:
        """Free the device memory of the parameters of one colour. The host keeps their values.

        Args:
            color: As their `color` attribute gives it. `None` does nothing.
        """
        if color is not None:
            offload.offload_shards(_states(self, True), Away.CLEARED, color)

    def reset_param_storage(self) -> None:
        """Undo `clear_param_storage`, for every colour."""
        offload.onload_shards(_states(self, True), Away.CLEARED)

    def _get_fsdp_state(self) -> Any:
        return fsdp_state(cast(nn.Module, self))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        state = _state_of(self)
        for group in state.param_groups:
            group.refuse_if_away()
        state.detach_from_shards()
        for param in state.hsdp_params:
            param.note_attributes(param.sharded_param)
        try:
            with converting_buffers(state.members.modules):
                return _plain(self)._apply(fn, *(() if recurse else (recurse,)))
        finally:
            state.resync(keep_ties=True)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """As for any module. Where only some units are offloaded, each shard goes to its own place.

        Args:
            device: Where everything else goes.
            recurse: Whether it applies to the submodules too.
        """
        states = states_in(cast(nn.Module, self))
        places = {id(p.sharded_param): p.storage_device for s in states for p in s.hsdp_params}
        if len(set(places.values())) < 2:
            return _plain(self).to_empty(device=device, recurse=recurse)
        return self._apply(lambda t: torch.empty_like(t, device=places.get(id(t), device)), recurse)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module, with the live shards as values. One rank may call it alone.

        Args:
            *args: As for `nn.Module.state_dict`.
            **kwargs: As for `nn.Module.state_dict`.
        """
        state = _state_of(self)
        if state.unit.settings.policy.offload and not all(
            g.shards.pinned for g in state.param_groups
        ):
            # Pin now, or the first forward would move the shards from under this dict.
            place_on_host(state.scheduler.groups(), for_training=False)
        with shards_on_this_rank([state]):
            earlier = len(kwargs.get("destination") or ())
            entries = _plain(self).state_dict(*args, **kwargs)
        note_in_state_dict(islice(entries.values(), earlier, None))
        return entries

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        _state_of(self).before_loading()
        for name, tensor in cast(nn.Module, self).named_parameters(remove_duplicate=False):
            param, value = param_of(tensor), state_dict.get(prefix + name)
            whole = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
            if whole and param is not None and value.shape == param.split.shape:  # type: ignore[union-attr]
                state_dict[prefix + name] = param.shard_of(value)  # type: ignore[arg-type]
        _plain(self)._load_from_state_dict(state_dict, prefix, *rest)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As for any module. It also drops the gradients that have not been reduced.

        Args:
            set_to_none: Whether to free the gradients, rather than fill them with zeros.
        """
        states = states_in(cast(nn.Module, self))
        before_zero_grad([param for state in states for param in state.hsdp_params], set_to_none)
        with shards_on_this_rank(states), no_torch_function():
            _plain(self).zero_grad(set_to_none)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPModule":
        twin = memo[id(self)] = object.__new__(type(self))
        state = _state_of(self)
        with shards_on_this_rank([state]):
            twin_state = copy.deepcopy(state, memo)
            twin.__setstate__(copy.deepcopy(_plain(self).__getstate__(), memo))  # type: ignore[attr-defined]
        if twin_state.unit.modules and all(map(get_hsdp_state, twin_state.unit.modules)):
            twin_state.resync()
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
    _state_of(module).resync(keep_ties=True)


@functools.cache
def sharded_class(plain: type[nn.Module]) -> type:
    """Keeps the class's name, by which libraries such as transformers recognise a module."""

    @functools.wraps(plain.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.__dict__[STATE].unit.forward_calls:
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
    """Gather a module's parameters around another method too. All ranks must call it.

    Args:
        module: If it is not sharded, nothing happens.
        method_name: A method that reads parameters itself.
    """
    if not isinstance(module, HSDPModule):
        return
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}.")
    setattr(module, method_name, _ForwardMethod(module, getattr(module, method_name)))


def share_comm_ctx(modules: Iterable[fsdp.FSDPModule]) -> None:
    """Schedule several sharded models as one, so that they share the buffers in flight.

    All ranks must call it.

    Args:
        modules: Their roots.
    """
    states = list(map(_state_of, modules))
    for state in states[1:]:
        states[0].share_scheduler(state)
