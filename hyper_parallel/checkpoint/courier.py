"""Moves lists of tensors between ranks, in buckets, through a bounded amount of staging.

Both ends list tensors of the same shapes and dtypes, on any device and with any strides. They cut
their lists into messages by shape and dtype alone, so the messages match. All travels as bytes,
which every backend takes.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm import groups
from hyper_parallel.device.discovery import HOST

_ALIGNMENT = 16  # the widest dtype
_ALONE_BYTES = 128 << 10  # on the host, a message of its own costs less than copying this much
_TAG = 0x5354  # keeps these messages apart from others on the same group


@dataclass
class _Message:
    pieces: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    nbytes: int = 0

    def next_offset(self) -> int:
        return -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT

    def add(self, piece: torch.Tensor) -> "_Message":
        offset = self.next_offset()
        self.pieces.append((offset, piece))
        self.nbytes = offset + piece.nbytes
        return self

    def in_place(self, device: torch.device) -> torch.Tensor | None:
        """The message's own bytes, if they can travel as they lie."""
        piece = self.pieces[0][1]
        if len(self.pieces) > 1 or piece.device != device or not piece.is_contiguous():
            return None
        return piece.as_strided((piece.numel(),), (1,)).view(torch.uint8)

    def slots(self, staging: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for offset, piece in self.pieces:
            yield piece, staging[offset : offset + piece.nbytes].view(piece.dtype).view(piece.shape)


def _cut(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Views of at most `limit` bytes that cover `tensor`."""
    if tensor.nbytes <= limit:
        yield tensor
    elif len(tensor) == 1:
        yield from _cut(tensor[0], limit)
    else:
        for rows in tensor.split(max(limit // (tensor.nbytes // len(tensor)), 1)):
            yield from _cut(rows, limit)


def _messages(tensors: Iterable[torch.Tensor], device: torch.device) -> Iterator[_Message]:
    limit = groups.STAGING_BYTES
    bucket = _Message()
    for piece in (p for t in tensors if t.numel() for p in _cut(t.detach(), limit)):
        if device == HOST and piece.nbytes >= _ALONE_BYTES:
            yield _Message().add(piece)
            continue
        if bucket.next_offset() + piece.nbytes > limit:
            yield bucket
            bucket = _Message()
        bucket.add(piece)
    if bucket.pieces:
        yield bucket


class Courier:
    """Starts transfers on a group, and waits only to keep staging within `STAGING_BYTES`.

    Peers are global ranks. Nothing is known to have arrived, or left, until `finish` returns.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self._device = groups.carrier(group)
        self._flying: deque[tuple[Any, torch.Tensor, _Message | None, int]] = deque()
        self._staged_bytes = 0

    def send(self, tensors: Iterable[torch.Tensor], peer: int) -> None:
        self._start(tensors, lambda data: dist.isend(data, peer, self._group, _TAG), incoming=False)

    def receive(self, tensors: Iterable[torch.Tensor], peer: int) -> None:
        self._start(tensors, lambda data: dist.irecv(data, peer, self._group, _TAG), incoming=True)

    def broadcast(self, tensors: Iterable[torch.Tensor], source: int) -> None:
        self._start(
            tensors,
            lambda data: dist.broadcast(data, source, self._group, async_op=True),
            incoming=dist.get_rank() != source,
        )

    def send_object(self, value: Any, peers: Iterable[int]) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for peer in peers:
            self.send([torch.tensor(len(data), device=HOST)], peer)
            self.send([data], peer)
        self.finish()

    def receive_object(self, peer: int) -> Any:
        length = torch.tensor(0, device=HOST)
        self.receive([length], peer)
        self.finish()
        data = bytearray(int(length))
        self.receive([torch.frombuffer(data, dtype=torch.uint8)], peer)
        self.finish()
        return pickle.loads(data)

    def finish(self) -> None:
        while self._flying:
            self._land_oldest()

    def _start(
        self,
        tensors: Iterable[torch.Tensor],
        launch: Callable[[torch.Tensor], Any],
        *,
        incoming: bool,
    ) -> None:
        for message in _messages(tensors, self._device):
            # A call of its own, so that no variable here keeps landed staging alive.
            self._start_one(message, launch, incoming)

    def _start_one(
        self, message: _Message, launch: Callable[[torch.Tensor], Any], incoming: bool
    ) -> None:
        data = message.in_place(self._device)
        if data is not None:
            self._flying.append((launch(data), data, None, 0))
            return
        while self._staged_bytes + message.nbytes > groups.STAGING_BYTES:
            self._land_oldest()
        staging = torch.empty(message.nbytes, dtype=torch.uint8, device=self._device)
        if not incoming:
            for piece, slot in message.slots(staging):
                slot.copy_(piece)
        self._staged_bytes += message.nbytes
        self._flying.append((launch(staging), staging, message if incoming else None, len(staging)))

    def _land_oldest(self) -> None:
        work, data, to_unpack, staged_bytes = self._flying.popleft()
        work.wait()
        if to_unpack is not None:
            for piece, slot in to_unpack.slots(data):
                piece.copy_(slot)
        self._staged_bytes -= staged_bytes
