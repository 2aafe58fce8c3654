"""Host memory that a device can copy to and from without blocking."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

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
    blocks = [
        torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
        for size in packing.block_sizes
    ]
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
        if self.runs is None or not all(returned() for returned in self._returned):
            (self.runs,) = allocate_host([self.pieces], pin=self._pin)
        # A slice is a storage of its own, whose end tells us that no tensor is left on it.
        lent = [HostRun(run.first, run.stop, run.storage[:]) for run in self.runs]
        self._returned = [watch_storage(run.storage) for run in lent]
        return lent
