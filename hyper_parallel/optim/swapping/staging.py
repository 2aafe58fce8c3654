"""Streams batches of host state through two device buffers.

Note [Two buffers]
Batch i uses buffer i % 2. Uploads and downloads have a stream each, so the link works both ways at
once. While batch i is updated, i - 1 leaves the other buffer and then i + 1 enters it. The buffers
last for one step, and the host waits once, at its end, so that the state is current whenever
anyone can look at it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hyper_parallel.device.streams import SideStream, Work
from hyper_parallel.optim.mover import padded


class StagedBytes(NamedTuple):
    """Bytes of a pinned run, and their place in a staging buffer."""

    run: Tensor
    offset: int
    nbytes: int
    staged_at: int


class Transfers:
    """The copies of one batch."""

    def __init__(self) -> None:
        self.up: list[StagedBytes] = []
        self.down: list[StagedBytes] = []
        self.nbytes = 0

    def reserve(self, run: Tensor, offset: int, nbytes: int) -> StagedBytes:
        """Give these bytes of `run` the next place in the batch's buffer."""
        span = StagedBytes(run, offset, nbytes, self.nbytes)
        self.nbytes += padded(nbytes)
        return span


class DoubleBuffer:
    """Overlaps one device's uploads, updates and downloads. See Note [Two buffers]."""

    def __init__(self, device: torch.device, packed: bool) -> None:
        self._device, self._packed = device, packed
        self._up, self._down = SideStream(device), SideStream(device)

    def stream(self, batches: Sequence[Transfers], update: Callable[[int, Tensor], None]) -> None:
        """Call `update` with each batch's index and its buffer. It says what is to go down."""
        sizes = [max((batch.nbytes for batch in batches[side::2]), default=0) for side in (0, 1)]
        buffers = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]
        if not any(sizes):
            for index in range(len(batches)):
                update(index, buffers[0])
            return

        def upload(index: int, previous_user: Work | None) -> None:
            if previous_user is not None:
                previous_user.wait()
            for host, staged in self._copies(batches[index].up, buffers[index % 2]):
                staged.copy_(host, non_blocking=True)

        def download(index: int) -> None:
            for host, staged in self._copies(batches[index].down, buffers[index % 2]):
                host.copy_(staged, non_blocking=True)

        leaving = None
        try:
            arriving = self._up.run(partial(upload, 0, None))
            for index in range(len(batches)):
                arrived = arriving
                if index + 1 < len(batches):
                    arriving = self._up.run(partial(upload, index + 1, leaving))
                arrived.wait()
                update(index, buffers[index % 2])
                leaving = self._down.run(partial(download, index))
        finally:
            # After an exception an upload may be under way too, even one that was cut short.
            self._down.run(self._up.run(list).wait).event.synchronize()

    def _copies(self, spans: Sequence[StagedBytes], buffer: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs of pinned and staged bytes. If packed, neighbouring spans are one pair."""
        merged: list[StagedBytes] = []
        for span in spans:
            if self._packed and merged and _continues(merged[-1], span):
                last = merged[-1]
                merged[-1] = last._replace(nbytes=span.offset + span.nbytes - last.offset)
            elif span.nbytes:
                merged.append(span)
        return [
            (run[offset : offset + nbytes], buffer[staged_at : staged_at + nbytes])
            for run, offset, nbytes, staged_at in merged
        ]


def _continues(before: StagedBytes, after: StagedBytes) -> bool:
    """Whether `after` follows `before` both on the host and in the buffer."""
    step = padded(before.nbytes)
    return (
        before.run is after.run
        and before.offset + step == after.offset
        and before.staged_at + step == after.staged_at
    )
