"""Copies tensors between the host and a device, one storage at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.events import awaiting_copies
from hyper_parallel.device.pinned import flat_tensor


def copy_and_wait(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each `(target, source)`. The host waits once, after the last."""
    with awaiting_copies({tensor.device for pair in pairs for tensor in pair} - {HOST}):
        for target, source in pairs:
            target.copy_(source, non_blocking=True)


def tensor_on(storage: UntypedStorage, like: Tensor) -> Tensor:
    """A tensor over `storage` with the dtype, offset, shape and strides of `like`."""
    result = torch.empty(0, dtype=like.dtype, device=storage.device)
    return result.set_(storage, like.storage_offset(), like.shape, like.stride())


def copies_on(
    device: torch.device,
    tensors: Sequence[Tensor],
    allocate: Callable[[list[int]], list[UntypedStorage]] | None = None,
) -> list[Tensor]:
    """Copies of `tensors` on `device`. Those that share a storage travel, and stay, together.

    `allocate` turns sizes in bytes into the storages to fill, in place of new ones.
    """
    storages = [
        each.untyped_storage() if type(each) is Tensor and each.layout == torch.strided else None
        for each in tensors
    ]
    sources = [storage for storage in dict.fromkeys(storages) if storage is not None]
    sizes = [source.nbytes() for source in sources]
    if allocate is None:
        targets = [
            torch.empty(n, dtype=torch.uint8, device=device).untyped_storage() for n in sizes
        ]
    else:
        targets = allocate(sizes)
    target_of = dict(zip(sources, targets, strict=True))
    copy_and_wait(
        [(flat_tensor(t, torch.uint8), flat_tensor(s, torch.uint8)) for s, t in target_of.items()]
    )
    return [
        tensor.to(device) if storage is None else tensor_on(target_of[storage], tensor)
        for tensor, storage in zip(tensors, storages, strict=True)
    ]
