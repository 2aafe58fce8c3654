"""Host memory that a device can copy to and from without blocking."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hyper_parallel.layout.pinning import pack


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
