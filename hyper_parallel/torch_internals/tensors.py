"""Tensors, their storages, and the stream that they are made on."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

copy_each = torch._foreach_copy_
add_each = torch._foreach_add_

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
bump_versions: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version
get_grad: Callable[[torch.Tensor], Any] = vars(torch._C.TensorBase)["grad"].__get__
"""`tensor.grad`, even if a subclass has put a property in front."""
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")

no_torch_function = torch._C.DisableTorchFunctionSubclass
"""A context in which tensor subclasses are not asked whether they want to step in."""
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView
"""A context in which a view is quicker to make: it gets no base, and its own version counter."""
torch_function_is_on = torch._C._is_torch_function_enabled
with_torch_function = torch._C._EnableTorchFunction

CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


swap_memory: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
"""Exchanges two storages' memory, one of them empty. Needs `CAN_SWAP_MEMORY`."""

Switch = Callable[[], None]
CAN_EXPLAIN_ACCESS = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")
"""Only torch's builds for CUDA bind the calls that forbid access to a storage, with a message."""


@cache
def _offset_of_access_flags() -> int | None:
    """Where a `StorageImpl` keeps the three flags that those calls set, which all builds obey.

    They are four bools in a row: check at all, throw on writes, throw on reads, and warn. Every
    build can set the others than the third, which shows where they are. `None` for another layout.
    """

    def changed_by(name: str) -> list[int]:
        tensor = torch.ones(1, device="cpu")
        address = tensor.untyped_storage()._cdata
        before = ctypes.string_at(address, 72)
        getattr(torch._C, name, id)(tensor)
        return [at for at, byte in enumerate(ctypes.string_at(address, 72)) if byte != before[at]]

    throws = changed_by("_set_throw_on_mutable_data_ptr")
    warns = changed_by("_set_warn_deprecated_on_mutable_data_ptr")
    first = min(throws, default=0)
    return first if (throws, warns) == ([first, first + 1], [first, first + 3]) else None


def access_switches(storage: torch.UntypedStorage, message: str) -> tuple[Switch, Switch] | None:
    """A call that makes any access to the emptied `storage` raise, and one that ends that.

    `None` where torch leaves no way. The caller must keep `storage` alive.
    """
    if CAN_EXPLAIN_ACCESS:
        return (
            partial(torch._C._set_storage_data_ptr_access_error_msg, storage._cdata, message),
            partial(torch._C._clear_storage_data_ptr_access_error_msg, storage._cdata),
        )
    if storage.device.type != "cpu" or (offset := _offset_of_access_flags()) is None:
        return None
    flags = (ctypes.c_char * 3).from_address(storage._cdata + offset)
    return partial(setattr, flags, "raw", b"\1\1\1"), partial(setattr, flags, "raw", bytes(3))


def storage_id(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share a storage, whether or not it holds memory just now."""
    try:
        return tensor.untyped_storage()._cdata
    except (NotImplementedError, RuntimeError):  # sparse tensors and the like have none
        return None


def storage_key(tensor: torch.Tensor) -> object:
    """Like `storage_id`, but to keep: no later storage gets it. It keeps no memory alive.

    A weak reference to the tensor itself would stop `Module.to` from swapping it.
    """
    return None if storage_id(tensor) is None else StorageWeakRef(tensor.untyped_storage())


def tensors_on(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` itself counts too


def watch_storage(storage: torch.UntypedStorage) -> Callable[[], bool]:
    """A test of whether the last tensor on `storage` is gone."""
    return StorageWeakRef(storage).expired


def interleave_chunks(tensors: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Row r of `out` gets chunk r of each tensor's first dimension, padded with zeros."""
    torch._chunk_cat(list(tensors), 0, out.shape[0], out=out)


def keeping_version(tensor: torch.Tensor) -> Any:
    """A context in which writes to `tensor` do not count as changes."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def as_class(kind: type, tensor: torch.Tensor, requires_grad: bool) -> Any:
    """A leaf of class `kind` on `tensor`'s memory, made without running the class's constructor."""
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this class keep their values elsewhere than in their own storage."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


class Shortcut(property):
    """A quicker way for a subclass to read one of Tensor's attributes, with the same result.

    It compares equal to torch's own descriptor. The compiler therefore does not take it for an
    override, and traces the attribute through `__torch_function__` as usual.
    """

    def __init__(self, name: str, read: Callable[[Any], Any]) -> None:
        self._original = original = getattr(torch.Tensor, name)
        super().__init__(read, original.__set__, original.__delete__)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    __hash__ = property.__hash__


def on_own_storage(tensor: torch.Tensor, *, is_live: bool = False) -> torch.Tensor:
    """An alias, with the same version counter, whose storage is only the tensor's own bytes.

    One that `is_live` refuses to move to shared memory, where it would stop following `tensor`.
    """
    if type(tensor) is not torch.Tensor or tensor.is_meta or not tensor.is_contiguous():
        return tensor
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    if tensor.grad_fn is not None or storage.nbytes() <= tensor.nbytes:
        return tensor
    alias, own = tensor.detach(), storage[start : start + tensor.nbytes]
    if not tensor.is_cpu and hasattr(storage, method := f"_share_{tensor.device.type}_"):
        setattr(own, method, partial(_share_slice, getattr(storage, method), start, tensor.nbytes))
    if tensor.is_cpu and is_live:
        vars(own).update(_share_fd_cpu_=_refuse_to_share, _share_filename_cpu_=_refuse_to_share)
    alias.data = tensor.new_empty(0).set_(own, 0, tensor.shape, tensor.stride())
    return alias


def _refuse_to_share(*_: Any) -> None:
    raise RuntimeError(
        "This tensor is a slice of a unit's flat buffer. Shared with another process it would "
        "become a copy, and stop following the parameter. Send its clone() after each step."
    )


def _share_slice(share_whole: Callable[[], Any], start: int, nbytes: int) -> tuple[Any, ...]:
    """Describe a slice of a device's storage to another process, as a part of the whole storage.

    The allocator gives a handle only for the first address of a block. The receiver caches storages
    by that handle and an offset, so a slice at the very start must have the size of the whole. An
    empty slice goes as the whole too, or the receiver would never let go of it.
    """
    device, handle, size, offset, *rest = share_whole()
    if start and nbytes:
        size, offset = nbytes, offset + start
    return device, handle, size, offset, *rest


def current_stream_id(device: torch.device) -> int:
    """Identifies an accelerator's current stream, in a tenth of `current_stream`'s time."""
    return torch._C._accelerator_getStream(device.index).stream_id
