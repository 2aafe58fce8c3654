"""The class of shards, and of what the user computes from them.

Note [Watched tensors]
A DTensor refuses to meet a plain tensor, and in a few places quietly does what a whole tensor would
not. A subclass of our own sees each operation first. It lets DTensor do whatever it does rightly,
and steps in for the rest: see reads.py and writes.py. What optimizers do goes straight to the local
tensors: see local.py. The library's own loops run under `no_torch_function`.
"""

import functools
import weakref
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import check_torch_can_cut, redistributed
from hyper_parallel.host.guards import PLAIN_CLASSES, GuardableTensor, give_class, release
from hyper_parallel.sharding.dispatch import reads, writes
from hyper_parallel.sharding.dispatch.local import Route, local_route
from hyper_parallel.sharding.dispatch.operation import Operation
from hyper_parallel.sharding.dispatch.routes import names
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.origin import (
    Origin,
    derived,
    is_from_state_dict,
    param_behind,
    successor_or_self,
    view_behind,
)
from hyper_parallel.sharding.params.param import ORIGIN, UserHook, param_aliased_by, param_of
from hyper_parallel.torch_internals import autograd, dtensor, patches
from hyper_parallel.torch_internals.modules import never_compiled
from hyper_parallel.torch_internals.tensors import (
    Shortcut,
    get_grad,
    no_torch_function,
    on_own_storage,
    torch_function_is_on,
    version_of,
)

_CHANGE_NO_VALUE = names("requires_grad_ detach_ share_memory_ rename_")
_VIEW_ATTRIBUTES = names("T mT H mH real imag")
_NO_ARITHMETIC = names(
    "size dim ndimension numel stride element_size is_floating_point is_complex is_contiguous "
    "is_pinned is_inference __len__ untyped_storage storage_offset retain_grad"
)


@never_compiled
def _watched_grad(tensor: torch.Tensor) -> Any:
    """`tensor.grad`, marked as computed from it."""
    if not torch_function_is_on():
        return get_grad(tensor)
    with no_torch_function():
        grad = get_grad(tensor)
    if type(grad) in PLAIN_CLASSES and (param := param_behind(tensor)) is not None:
        grad.__dict__[ORIGIN] = Origin(weakref.ref(param), True)
        give_class(grad, WatchedTensor)
    return grad


class WatchedTensor(GuardableTensor):
    """The class of a shard for all its life. See Note [Watched tensors]."""

    __slots__ = ()

    # Optimizers read these two several times for each parameter, so they skip `__torch_function__`.
    grad: Any = Shortcut("grad", _watched_grad)
    is_sparse: Any = Shortcut("is_sparse", never_compiled(lambda _: False))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and not _suits_dtensor(func, args):
            return _uncompiled(func, args, kwargs or {})
        with no_torch_function():
            return (_call_as_it_is if is_compiling else _route_of(func))(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        """An alias whose changes autograd does not see. Assigning to it changes the shard."""
        with no_torch_function():
            writes.refresh(self)
            if (origin := vars(self).get(ORIGIN)) and origin.is_apart and not self.requires_grad:
                return derived(self.detach(), self)  # its version tells a kept index of a write
            alias = dtensor.wrap(patches.get_data(release(self)), dtensor.spec_of(self))
            return derived(alias, self, patches.get_data)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with no_torch_function():
            assign_data(self, value)

    def __getattr__(self, name: str) -> Any:
        """Look `name` up among the properties of the user's class of parameter."""
        param = param_of(self)
        member = None if param is None else getattr(param.own_class, name, None)
        if isinstance(member, property):
            return member.__get__(self)
        return object.__getattribute__(self, name)

    def to_local(self, **options: Any) -> torch.Tensor:
        """This rank's part, as a plain tensor on the same memory.

        That of a shard's `detach()` or `data`, as of a state dict's value, gets a storage of its
        own, since savers take tensors on one storage for ties.
        """
        if (successor := successor_or_self(self)) is not self:
            return successor
        with no_torch_function():
            writes.refresh(self)
        local = super().to_local(**options)
        if (origin := vars(self).get(ORIGIN)) and origin.is_apart:
            return local
        alias = on_own_storage(local, is_live=True) if origin else local
        if (param := param_behind(self)) is not None:
            param.history.note_aliased(alias)
        return alias

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **more: Any) -> DTensor:
        with no_torch_function():
            writes.refresh(self)
        result = redistributed(self, placements, device_mesh=device_mesh, **more)
        return derived(result, self) if is_from_state_dict(self) else result

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """The whole tensor, on every rank. Collective.

        Its gradient is the ranks' mean, where DTensor would take each rank's own for that of all.
        """
        with no_torch_function():
            if (successor := successor_or_self(self)) is not self:
                return successor
            param = param_behind(self) if autograd.needs_graph([self]) else None
            if grad_placements is None and param and not param.sharding_spec.is_model_parallel:
                return reads.whole_of(self, param, [], announces=False).to(self.device)
            whole = super().full_tensor(grad_placements=grad_placements)
            return on_own_storage(whole) if is_from_state_dict(self) else whole

    def data_ptr(self) -> int:
        """0, as for any wrapper. It raises in custom autograd code, whose kernel would crash."""
        if autograd.in_custom_code() and (param := param_behind(self)) is not None:
            raise RuntimeError(
                f"A custom kernel was given the shard of {param.name}. Pass it "
                "weight.contiguous() from inside its autograd.Function, which gathers it, or leave "
                "its module in the unit that reads it."
            )
        return 0

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        check_torch_can_cut(self, "Unlike hp.save_checkpoint, torch.distributed.checkpoint")
        return super().__create_write_items__(fqn, object)

    def __create_chunk_list__(self) -> Any:
        check_torch_can_cut(self, "Unlike hp.load_checkpoint, torch.distributed.checkpoint")
        return super().__create_chunk_list__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return derived(super().__deepcopy__(memo), self)

    def _as_plain(self) -> DTensor:
        plain = super()._as_plain()
        vars(plain)[ORIGIN] = None  # which marks it as ours in a file
        return plain

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Any:
        watch(tensor := DTensor.__tensor_unflatten__(*args))
        return tensor


def watch(tensor: torch.Tensor) -> None:
    """Give a plain DTensor the class of shards."""
    give_class(tensor, WatchedTensor)


def _suits_dtensor(func: Any, args: Any) -> bool:
    """Whether compiled code can leave the call to DTensor, as a compiled optimizer needs to."""
    if func.__name__ == "__get__" or func.__name__ in _NO_ARITHMETIC:
        return True
    plain = [arg for arg in args if type(arg) is torch.Tensor and arg.ndim]
    return not (plain or torch.is_grad_enabled())


@functools.lru_cache(maxsize=1024)
def _route_of(func: Any) -> Route:
    """The function that handles calls of `func`, under `no_torch_function`."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        attribute = func.__self__.__name__
        if attribute in _VIEW_ATTRIBUTES:
            return lambda func, args, kwargs: Operation(func, attribute, args, {}).run()
        if attribute == "grad":  # in compiled code, or through the base class
            return lambda func, args, kwargs: derived(func(*args), args[0])
        return _on_attribute if attribute == "requires_grad" else _call_as_it_is
    if name in _NO_ARITHMETIC:
        return _call_as_it_is
    if name == "__set__" and func.__self__.__name__ == "grad":
        return _set_grad
    if name in ("__set__", "__delete__", *_CHANGE_NO_VALUE):
        return _on_attribute
    if name in ("register_hook", "register_post_accumulate_grad_hook"):
        return _register_hook
    if name in ("to", "detach"):
        return _to if name == "to" else _detach
    if (run_locally := local_route(func)) is None:
        return _operate

    def locally_if_possible(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = run_locally(func, args, kwargs) if args else NotImplemented
        return _operate(func, args, kwargs) if result is NotImplemented else result

    return locally_if_possible


@torch.compiler.disable
def _uncompiled(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with no_torch_function():
        return _route_of(func)(func, args, kwargs)


def _call_as_it_is(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _register_hook(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Leave a shard's hook to delivery, where it sees the sum of all that a backward gives."""
    (tensor, hook), param = args, param_of(args[0])
    if param and getattr(hook, "__qualname__", "").startswith("register_multi_grad_hook."):
        raise RuntimeError(
            f"register_multi_grad_hook would wait for autograd to reach the shard of {param.name}, "
            "which it never does. Use register_post_accumulate_grad_hook on each parameter."
        )
    return func(tensor, UserHook(hook) if param and tensor is param.sharded_param else hook)


def _to(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`Tensor.to`, at once if it moves nothing, as when torch's clipping calls it on each norm."""
    origin = args[0].__dict__.get(ORIGIN)
    is_plain_move = len(args) == 2 and not kwargs and type(args[1]) is torch.device
    if is_plain_move and origin and origin.is_apart and args[0].device == args[1]:
        return args[0]
    return _operate(func, args, kwargs)


def _detach(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`Tensor.detach`, at once on a shard itself, as `state_dict` calls it on each."""
    param = param_of(shard := args[0] if args else kwargs["input"])
    if param is None or successor_or_self(shard) is not param.sharded_param:
        return _operate(func, args, kwargs)
    if (group := group_of(param)) is not None:
        group.keep_edits_of(param)
    writes.refresh(shard)
    return derived(func(shard), shard, func)


def _operate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any call that no quicker route takes."""
    name = getattr(func, "__name__", "")
    if name == "__format__" and args[1] and not args[0].ndim:
        return format(Operation(torch.Tensor.item, "item", args[:1], {}).run(), args[1])
    return Operation(func, name, args, kwargs).run()


def _on_attribute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Get or set such as `requires_grad`, of which both forms of a parameter keep one."""
    if (param := param_of(args[0])) is None or (group := group_of(param)) is None:
        return func(*args, **kwargs)
    group.sync_requires_grad(param)
    result = func(*args, **kwargs)
    group.sync_requires_grad(param)
    return result


def _set_grad(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Assign to `grad`, and of a whole tensor take this rank's part."""
    tensor, grad = args
    is_whole = type(grad) is torch.Tensor and grad.shape == tensor.shape
    return func(tensor, writes.laid_out_like(grad, tensor) if is_whole else grad)


def assign_data(tensor: DTensor, value: torch.Tensor) -> None:
    """Carry out `tensor.data = value`, which torch alone ignores on a DTensor."""
    param = param_behind(tensor)
    if param is None:
        patches.set_data(tensor, value)
        return
    if (aliased := param_aliased_by(value)) is not None:
        value = aliased.sharded_param.detach().clone()  # the gathered memory will not last
    if tensor is not param.sharded_param:
        laid_out = value if isinstance(value, DTensor) else writes.laid_out_like(value, tensor)
        patches.set_wrapper_data(tensor, laid_out)
        vars(tensor)[ORIGIN] = Origin(weakref.ref(param))
        return
    if view_behind(value):
        writes.refresh(cast(DTensor, value))
    local = param.local_from(value)
    if (group := group_of(param)) is not None:
        group.shards.note_moved()
    writes.to_shards([(param, version_of(tensor))], param.move_to, (local,), {}, ())
