"""Plain tensors and their storage."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

copy_each = torch._foreach_copy_
add_each = torch._foreach_add_

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")

CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange two storages' memory, one of them empty. Needs `CAN_SWAP_MEMORY`."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def storage_id(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share a storage, whether or not it holds memory just now."""
    try:
        return tensor.untyped_storage()._cdata
    except (NotImplementedError, RuntimeError):  # sparse tensors and the like have none
        return None


def watch_storage(storage: torch.UntypedStorage) -> Callable[[], bool]:
    """A test of whether the last tensor on `storage` is gone."""
    return StorageWeakRef(storage).expired


def interleave_chunks(tensors: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Row r of `out` gets chunk r of each tensor's first dimension, padded with zeros."""
    torch._chunk_cat(list(tensors), 0, out.shape[0], out=out)


def keeping_version(tensor: torch.Tensor) -> Any:
    """A context in which writes to `tensor` do not count as changes."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)
