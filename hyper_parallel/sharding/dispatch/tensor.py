"""The class of shards, and of what the user computes from them.

Note [Watched tensors]
A DTensor refuses to meet a plain tensor, and in a few places quietly does what a whole tensor would
not. A subclass of our own sees each operation first. It lets DTensor do whatever it does rightly,
and steps in for the rest: see reads.py and writes.py. The library's own loops run under
`no_torch_function`, and an optimizer steps plain DTensors, so a training step pays nothing for it.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.host.guards import own_class, set_class
from hyper_parallel.sharding.dispatch import reads, writes
from hyper_parallel.sharding.dispatch.operation import Operation, names
from hyper_parallel.sharding.group.host_memory import place_on_host
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.origin import (
    Origin,
    derived,
    is_from_state_dict,
    param_behind,
)
from hyper_parallel.sharding.params.param import ORIGIN, HSDPParamV2, param_aliased_by, param_of
from hyper_parallel.torch_internals import autograd, dtensor, patches
from hyper_parallel.torch_internals.tensors import no_torch_function, on_own_storage

_CHANGE_NO_VALUE = names("requires_grad_ detach_ share_memory_ rename_")
_VIEW_ATTRIBUTES = names("T mT H mH real imag")
_NO_ARITHMETIC = names(
    "size dim ndimension numel stride element_size is_floating_point is_complex is_contiguous "
    "is_pinned is_inference __len__ untyped_storage storage_offset register_hook "
    "register_post_accumulate_grad_hook retain_grad"
)


class WatchedTensor(DTensor):
    """See Note [Watched tensors]."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() and _suits_dtensor(func, args):
            with no_torch_function():
                return func(*args, **(kwargs or {}))
        call = _uncompiled if torch.compiler.is_compiling() else _call
        return call(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        with no_torch_function():
            _settle(self)
            return derived(patches.get_data(self), self, patches.get_data)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with no_torch_function():
            assign_data(self, value)

    def __getattr__(self, name: str) -> Any:
        """A shard has the properties of the user's class of parameter, as it has its attributes."""
        param = param_of(self)
        member = None if param is None else getattr(param.own_class, name, None)
        if isinstance(member, property):
            return member.__get__(self)
        return object.__getattribute__(self, name)

    def to_local(self, **options: Any) -> torch.Tensor:
        """What writes a state dict takes tensors on one storage for ties, and keeps only one."""
        _settle(self)
        local = super().to_local(**options)
        return on_own_storage(local) if is_from_state_dict(self) else local

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        result = super().redistribute(*args, **kwargs)
        return derived(result, self) if is_from_state_dict(self) else result

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """DTensor would take each rank's own gradient for that of all."""
        with no_torch_function():
            param = param_behind(self) if autograd.needs_graph([self]) else None
            if grad_placements is None and param and reads.is_data_parallel_only(param):
                return reads.whole_of(self, param, [], announces=False).to(self.device)
            whole = super().full_tensor(grad_placements=grad_placements)
            return on_own_storage(whole) if is_from_state_dict(self) else whole

    def data_ptr(self) -> int:
        if autograd.in_custom_code() and (param := param_behind(self)) is not None:
            raise RuntimeError(
                f"A custom kernel was given the shard of {param.name}. Pass it "
                "weight.contiguous() from inside its autograd.Function, which gathers it, or leave "
                "its module in the unit that reads it."
            )
        return 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with unwatched([self]):
            twin = copy.deepcopy(self, memo)
        return derived(twin, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain DTensor, which opens without this library."""
        origin = vars(self).pop(ORIGIN, None)
        try:
            with unwatched([self]):
                return self.__reduce_ex__(protocol)
        finally:
            if origin is not None:
                self.__dict__ = {**vars(self), ORIGIN: origin}  # the pickle refers to the old one

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Any:
        tensor = DTensor.__tensor_unflatten__(*args)
        tensor.__class__ = WatchedTensor
        return tensor


WatchedTensor.__name__ = "DTensor"  # by which some libraries recognise one
dtensor.show_inherited_slots(WatchedTensor)


def watch(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is DTensor:
            tensor.__class__ = WatchedTensor
        elif own_class(tensor) is DTensor:
            set_class(tensor, WatchedTensor)


def unwatch(tensors: Iterable[torch.Tensor | None]) -> None:
    for tensor in tensors:
        if type(tensor) is WatchedTensor:
            cast(Any, tensor).__class__ = DTensor
        elif type(tensor) is not DTensor and own_class(tensor) is WatchedTensor:
            set_class(cast(Any, tensor), DTensor)


_resting: list[Sequence[HSDPParamV2]] = []


def rest(params: Sequence[HSDPParamV2], shards: Sequence[torch.Tensor]) -> None:
    """Make the shards and their gradients plain DTensors, for an optimizer's step."""
    _resting.append(params)
    unwatch(shards)
    unwatch([shard.grad for shard in shards])


def watch_again() -> None:
    """After that step or, if it has failed, before the next forward."""
    while _resting:
        watch([param.sharded_param for param in _resting[-1]])
        _resting.pop()


@contextlib.contextmanager
def unwatched(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    unwatch(tensors)
    try:
        yield
    finally:
        watch(tensors)


def _suits_dtensor(func: Any, args: Any) -> bool:
    """Whether compiled code can leave the call to DTensor, as a compiled optimizer needs to."""
    if func.__name__ == "__get__" or func.__name__ in _NO_ARITHMETIC:
        return True
    plain = [arg for arg in args if type(arg) is torch.Tensor and arg.ndim]
    return not (plain or torch.is_grad_enabled())


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    with no_torch_function():
        if name in _NO_ARITHMETIC:
            return func(*args, **kwargs)
        if name == "__get__":
            attribute = func.__self__.__name__
            if attribute == "requires_grad" and (param := param_of(args[0])) is not None:
                _sync_requires_grad(param)
            if attribute in _VIEW_ATTRIBUTES:
                return Operation(func, attribute, args, {}).run()
            return derived(func(*args), args[0]) if attribute == "grad" else func(*args)
        if name in ("__set__", "__delete__", *_CHANGE_NO_VALUE):
            return _change_attribute(func, args, kwargs)
        if name == "__format__" and args[1] and not args[0].ndim:
            return format(Operation(torch.Tensor.item, "item", args[:1], {}).run(), args[1])
        if args and not name.endswith("_"):
            _settle(args[0])
        return Operation(func, name, args, kwargs).run()


def _settle(tensor: Any) -> None:
    """Pin now, or the first forward would move the shard from under an alias of it."""
    param = param_of(tensor) if isinstance(tensor, DTensor) else None
    if param is not None and param.policy.pin_memory and (group := group_of(param)) is not None:
        scheduler: Any = group.listener
        if not (group.shards.pinned or group.shards.flat is None or scheduler.orders):
            place_on_host(scheduler.groups(), for_training=False)


_uncompiled = torch.compiler.disable(_call)


def _sync_requires_grad(param: HSDPParamV2) -> None:
    """The user may have set it on the unsharded form."""
    whole, shard, group = param.unsharded, param.sharded_param, group_of(param)
    if group and whole is not None and whole.requires_grad != shard.requires_grad:
        group.registration.trainable()


def _change_attribute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Both forms of a parameter must have one `requires_grad`, whichever was set last."""
    param = param_of(args[0])
    group = None if param is None else group_of(param)
    is_grad = getattr(getattr(func, "__self__", None), "__name__", "") == "grad"
    if is_grad and type(args[-1]) is torch.Tensor and args[-1].shape == args[0].shape:
        return func(args[0], writes.laid_out_like(args[1], args[0]))
    if group is None or is_grad:
        return func(*args, **kwargs)
    group.registration.trainable()
    result = func(*args, **kwargs)
    group.registration.trainable()
    return result


def assign_data(tensor: DTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, which torch alone ignores on a DTensor."""
    param = param_behind(tensor)
    if param is None:
        patches.set_data(tensor, value)
        return
    if not isinstance(value, DTensor) and (aliased := param_aliased_by(value)) is not None:
        value = aliased.sharded_param.detach().clone()  # the gathered memory will not last
    if tensor is not param.sharded_param:
        if not isinstance(value, DTensor):
            value = writes.laid_out_like(value, tensor)
        patches.set_wrapper_data(tensor, cast(DTensor, value))
        vars(tensor)[ORIGIN] = Origin(param)
        return
    if isinstance(value, DTensor) and not param.fits(value):
        value = value.redistribute(placements=tensor.placements)
    local = dtensor.local_or_self(value).detach()
    if not isinstance(value, DTensor) and local.shape == param.split.shape:
        local = dtensor.local_or_self(param.shard_of(local))
    if local.shape != param.local_shape:
        raise ValueError(
            f"Cannot assign a tensor of shape {tuple(value.shape)} to {param.name}.data: it must "
            f"be whole, {param.split.shape}, or this rank's shard, {param.local_shape}."
        )
    with writes.reaching_the_gathered(tensor, param):
        param.move_to(local)
        if (group := group_of(param)) is not None:
            group.shards.note_moved()
