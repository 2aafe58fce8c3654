"""The host copy from which a non-blocking save is written.

Note [Warm staging]
Copying into fresh memory costs many times the copy itself, in page faults. So the memory of one
save serves the next, as torch's cache of pinned memory does for a device. It is not marked free in
between, since the kernel would then take it in preference to the page cache.
"""

import contextlib
import mmap
from collections import defaultdict

import torch

from hyper_parallel.checkpoint.format.version_2 import HeldPiece
from hyper_parallel.device.pinned import pinned_views

_ALIGNMENT = 64
_spare: list[mmap.mmap] = []
"""At most one, which no save is using."""


class HostCopy:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def copy(self, pieces: list[HeldPiece]) -> None:
        """Rebind each piece to a copy that training cannot change, valid until `release`."""
        by_device = defaultdict(list)
        for piece in pieces:
            by_device[piece.data.device].append(piece)
        for device, group in by_device.items():
            on_host = device.type == "cpu"
            sizes = [max(1, -(-piece.data.nbytes // _ALIGNMENT)) * _ALIGNMENT for piece in group]
            slots = self._pageable_slots(sizes) if on_host else pinned_views(sizes)
            for piece, slot in zip(group, slots, strict=True):
                source = piece.data if on_host else piece.data.contiguous()
                piece.data = slot[: source.nbytes].view(source.dtype).view(source.shape)
                piece.data.copy_(source, non_blocking=True)
            if not on_host:
                torch.get_device_module(device.type).current_stream(device).synchronize()

    def _pageable_slots(self, sizes: list[int]) -> list[torch.Tensor]:
        total = sum(sizes)
        self._memory = _spare.pop() if _spare else None
        if self._memory is None or len(self._memory) < total:
            self._memory = None  # the old goes before the new comes
            # Untouched pages cost nothing, and leave room for an `extra` that grows.
            self._memory = mmap.mmap(-1, total + total // 8, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # not every kernel knows it
                self._memory.madvise(getattr(mmap, "MADV_HUGEPAGE"))  # noqa: B009
        return list(torch.frombuffer(self._memory, dtype=torch.uint8, count=total).split(sizes))

    def release(self) -> None:
        if self._memory is not None:
            _spare[:], self._memory = [self._memory], None
