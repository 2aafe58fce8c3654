"""Host memory that a device can copy to and from without blocking.

Note [Pinned slices]
torch's pinned allocator holds a freed block back until the copies on it are done. It finds a
copy's block by the tensor's storage or by the block's first address, so it misses a copy on a
storage that is a slice. A block that is cut into such slices therefore waits for the streams before
it is freed. Copies that are on no stream are made under `awaiting_copies`.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from hyper_parallel.device.streams import wait_for_streams
from hyper_parallel.layout.pinning import pack
from hyper_parallel.torch_internals.tensors import watch_storage


@dataclass(frozen=True)
class HostRun:
    """Memory for pieces `first` to `stop` of a buffer, side by side."""

    first: int
    stop: int
    storage: torch.UntypedStorage

    def tensor(self, dtype: torch.dtype) -> torch.Tensor:
        return flat_tensor(self.storage, dtype)


def flat_tensor(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _pinned_block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _free_after_copies(block: torch.Tensor, owner: int) -> None:
    """Wait for the streams before `block` is freed, which happens as this returns."""
    if os.getpid() == owner:  # a forked child cannot use the device
        wait_for_streams()


def _block_to_slice(size: int) -> torch.UntypedStorage:
    """A pinned block that outlasts the copies on its slices. See Note [Pinned slices]."""
    block = _pinned_block(size)
    whole = block.untyped_storage()[:]
    weakref.finalize(whole, _free_after_copies, block, os.getpid()).atexit = False
    return whole


def pinned_views(sizes: Sequence[int]) -> list[torch.Tensor]:
    """Pinned byte tensors of these sizes, for memory that the user never sees.

    They share storages, so freeing them never waits.
    """
    packing = pack([sizes])
    blocks = list(map(_pinned_block, packing.block_sizes))
    views: list[torch.Tensor] = []
    for run in packing.runs[0]:
        stretch = blocks[run.block].narrow(0, run.offset, run.nbytes)
        views += stretch.split(list(sizes[run.first : run.stop]))
    return views


def allocate_host(buffers: Sequence[Sequence[int]], *, pin: bool) -> list[list[HostRun]]:
    """Host memory for buffers, each given as the sizes in bytes of its pieces.

    Pinned memory comes from a few large blocks, which wastes little only if all that belongs
    together is asked for in one call. Each run is a storage of its own, so that `torch.save` of a
    view does not write a whole block. A block is freed with its last run.
    """
    if not pin:
        return [
            [HostRun(0, len(pieces), torch.UntypedStorage(sum(pieces), device="cpu"))]
            for pieces in buffers
        ]
    packing = pack(buffers)
    blocks = list(map(_block_to_slice, packing.block_sizes))
    return [
        [
            HostRun(run.first, run.stop, blocks[run.block][run.offset : run.offset + run.nbytes])
            for run in runs
        ]
        for runs in packing.runs
    ]


class HostLoan:
    """Host memory that is lent again and again, but never while the last borrower holds it."""

    def __init__(self, pieces: Sequence[int], pin: bool) -> None:
        self.pieces, self._pin = pieces, pin
        self.runs: Sequence[HostRun] | None = None
        """Set it to allocate several loans together."""
        self._returned: list[Callable[[], bool]] = []

    def lend(self) -> list[HostRun]:
        """The memory again if the last borrower has dropped it, or else new memory."""
        if self.runs is None or not all(returned() for returned in self._returned):
            (self.runs,) = allocate_host([self.pieces], pin=self._pin)
        # A slice is a storage of its own, whose end tells us that no tensor is left on it.
        lent = [HostRun(run.first, run.stop, run.storage[:]) for run in self.runs]
        self._returned = [watch_storage(run.storage) for run in lent]
        return lent
