"""Moves lists of tensors between ranks, in buckets, through a bounded amount of staging.

Both ends list tensors of the same shapes and dtypes, on any device and with any strides. They cut
their lists into messages by shape and dtype alone, so the messages match. All travels as bytes,
which every backend takes.

Note [No pairwise traffic]: on NCCL and HCCL, a send or receive outside a batch makes a permanent
communicator for its two ranks, of some hundred MiB. NCCL's gather, scatter and all-to-all also
connect each pair, with buffers of their own, and HCCL has no gather. A rank that hears from all
others that way runs out of device memory in a large job. So only gloo sends and receives. Other
backends all-gather and broadcast on the groups that exist, which connect only neighbours in a ring
or a tree. The rank that has or gets everything moves no more bytes that way, and it sets the pace.
The whole-tensor optimizers do use all-to-all, within one mesh dimension: there every rank needs a
different tensor, and an all-gather would multiply each step's traffic by the number of ranks.
"""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm import groups
from hyper_parallel.comm.agreement import Groups, this_rank
from hyper_parallel.comm.regions import region_of
from hyper_parallel.device.capabilities import capabilities_of
from hyper_parallel.device.discovery import HOST
from hyper_parallel.torch_internals.distributed import all_gather_flat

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


def _cut(tensor: torch.Tensor, limit: int) -> Iterable[torch.Tensor]:
    """Views of at most `limit` bytes that cover `tensor`."""
    if tensor.nbytes <= limit:
        return [tensor]
    return (box.of(tensor) for box in region_of(tensor).split(limit // tensor.itemsize))


def _messages(
    tensors: Iterable[torch.Tensor], limit: int, large_alone: bool = False
) -> Iterator[_Message]:
    bucket = _Message()
    for piece in (p for t in tensors if t.numel() for p in _cut(t.detach(), limit)):
        if large_alone and piece.nbytes >= _ALONE_BYTES:
            yield _Message().add(piece)
            continue
        if bucket.next_offset() + piece.nbytes > limit:
            yield bucket
            bucket = _Message()
        bucket.add(piece)
    if bucket.pieces:
        yield bucket


def sends_directly() -> bool:
    """Whether two ranks of the world may talk to each other. See Note [No pairwise traffic]."""
    device_type = groups.carrier(None).type
    return capabilities_of(groups.backend_name(None, device_type), device_type).direct_exchange


def collect(
    mine: Iterable[torch.Tensor],
    places: Callable[[int], Iterable[torch.Tensor]] | None,
    over: Sequence[dist.ProcessGroup],
) -> None:
    """Copy each other rank's tensors into `places(its global rank)`, where `places` is given.

    All ranks of a mesh call this, with a group for each of its dimensions. They all-gather in
    rounds, and divide one staging buffer among them, so its size does not depend on their number.
    """
    ranks = groups.gather_objects(this_rank(), over)  # in the order of their slots
    limit = max(groups.STAGING_BYTES // len(ranks) // _ALIGNMENT, 1) * _ALIGNMENT
    outgoing = list(_messages(mine, limit))
    (rounds,) = groups.max_over([len(outgoing)], over)
    if not rounds:
        return
    outgoing += [_Message()] * (rounds - len(outgoing))
    widths = groups.max_over([message.next_offset() for message in outgoing], over)
    incoming = {
        slot: _messages(places(rank), limit)
        for slot, rank in enumerate(ranks)
        if places is not None and rank != this_rank()
    }
    own = ranks.index(this_rank())
    device = groups.carrier(over[-1])
    staging = torch.empty(len(ranks) * max(widths), dtype=torch.uint8, device=device)
    for message, width in zip(outgoing, widths, strict=True):
        slots = staging[: len(ranks) * width].view(len(ranks), width)
        for piece, place in message.slots(slots[own]):
            place.copy_(piece)
        _all_gather_slots(slots, own, over)
        for slot, messages in incoming.items():
            for piece, place in next(messages, _Message()).slots(slots[slot]):
                piece.copy_(place)


def _all_gather_slots(slots: torch.Tensor, own: int, over: Sequence[dist.ProcessGroup]) -> None:
    """In place. Each dimension of the mesh, from the last, widens the run of filled rows."""
    run = 1
    for group in reversed(over):
        run *= group.size()
        rows = slots[own // run * run :][:run].view(-1)
        staged = rows.to(groups.carrier(group, rows.device))
        all_gather_flat(staged, staged.view(group.size(), -1)[group.rank()], group)
        if staged is not rows:
            rows.copy_(staged)


class Broadcast:
    """From the global rank `source` to all ranks of a mesh, one dimension after another.

    All of them make one, with a group for each dimension, and then make the same calls.
    """

    def __init__(self, source: int, over: Groups) -> None:
        self._is_source = reached = this_rank() == source
        self._hops: list[tuple[dist.ProcessGroup | None, int]] = []
        for group in over:
            if dist.get_world_size(group) > 1:
                # Groups do not know their place in the mesh, so each asks who has the data by now.
                (sender,) = groups.max_over([this_rank() if reached else -1], [group])
                if reached := sender >= 0:
                    self._hops.append((group, sender))

    def tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite `tensors` with the source's."""
        for group, sender in self._hops:
            transfer = Transfer(group)
            transfer.broadcast(tensors, sender)
            transfer.finish()

    def object(self, value: Any) -> Any:
        """The source's `value`."""
        if not self._hops:
            return value
        data = bytearray(pickle.dumps(value) if self._is_source else b"")
        length = torch.tensor(len(data), device=HOST)
        self.tensors([length])
        data = data or bytearray(int(length))
        self.tensors([torch.frombuffer(data, dtype=torch.uint8)])
        return value if self._is_source else pickle.loads(data)

    def stream(
        self, tensors: Iterable[torch.Tensor], use: Callable[[int, torch.Tensor], None]
    ) -> None:
        """Call `use(index, values)` for each of the source's tensors, and keep none of them.

        The other ranks list meta tensors. None may be empty, or larger than `STAGING_BYTES`.
        """
        messages = list(_messages(tensors, groups.STAGING_BYTES))
        if not messages:
            return
        device = groups.carrier(self._hops[0][0])
        staging = torch.empty(max(m.nbytes for m in messages), dtype=torch.uint8, device=device)
        indices = itertools.count()
        for message in messages:
            if self._is_source:
                for piece, slot in message.slots(staging):
                    slot.copy_(piece)
            self.tensors([staging[: message.nbytes]])
            for _, slot in message.slots(staging):
                use(next(indices), slot)


class Transfer:
    """Starts transfers on a group, and waits only to keep staging within `STAGING_BYTES`.

    Peers are global ranks. Nothing is known to have arrived, or left, until `finish` returns.
    Send and receive only if `sends_directly()`.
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

    def send_object(self, value: Any, peer: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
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
        for message in _messages(tensors, groups.STAGING_BYTES, self._device == HOST):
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
