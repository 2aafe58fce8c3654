"""Moves lists of tensors between ranks as bytes, through a bounded amount of staging.

Both ends list tensors of the same shapes and dtypes, on any device and with any strides, so their
messages match without a word. A receiver that has no place for a tensor lists one on the meta
device, and is shown the values where they arrive.

Note [No pairwise traffic]
On NCCL and HCCL, a send or receive outside a batch makes a permanent communicator for its two
ranks, of some hundred MiB. NCCL's gather, scatter and all-to-all also connect each pair, with
buffers of their own, and HCCL has no gather. A rank that hears from all others that way runs out of
device memory in a large job. So only gloo sends and receives. Other backends all-gather and
broadcast on the groups that exist, which connect only neighbours in a ring or a tree. The rank that
has or gets everything moves no more bytes that way, and it sets the pace. Owners do use all-to-all,
within one mesh dimension: there every rank needs a different tensor, and an all-gather would
multiply each step's traffic by the number of ranks.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.comm.groups import backend_name, carrier
from hyper_parallel.comm.mesh import transport_for
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import region_of
from hyper_parallel.device.capabilities import capabilities_of
from hyper_parallel.device.discovery import HOST
from hyper_parallel.layout.buckets import round_up

STAGING_BYTES = 64 << 20
"""The most memory that tensors take on their way through a collective."""
ALONE_BYTES = 128 << 10
"""A message of its own costs less than copying this much, where it needs no launch of its own."""
ROW_ALIGNMENT = 16  # the widest dtype
_TAG = 0x5354  # keeps these messages apart from others on the same group

Use = Callable[[list[Tensor]], object]
"""Takes the values of a message's tensors. It may keep them, which keeps their staging."""
Hops = Sequence[tuple[dist.ProcessGroup, int]]
"""The broadcasts that this rank takes part in, first to last: each a group and its sender there."""


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Message:
    """Tensors that lie one after another in a buffer of bytes."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors: list[Tensor] = []
        self._offsets: list[int] = []
        self.nbytes = 0
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        self._offsets.append(round_up(self.nbytes, tensor.itemsize))
        self.nbytes = self._offsets[-1] + tensor.nbytes

    def in_place(self, device: torch.device) -> Tensor | None:
        """The message's own bytes, if they can travel as they lie."""
        tensor = self.tensors[0] if len(self.tensors) == 1 else None
        if tensor is None or tensor.device != device or not tensor.is_contiguous():
            return None
        return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

    def views(self, data: Tensor) -> list[Tensor]:
        """Each tensor's place in the last dimension of `data`, whose other dimensions stay."""
        return [
            data.narrow(-1, offset, tensor.nbytes)
            .view(tensor.dtype)
            .view((*data.shape[:-1], *tensor.shape))
            for offset, tensor in zip(self._offsets, self.tensors, strict=True)
        ]

    def pack(self, data: Tensor) -> None:
        for place, tensor in zip(self.views(data), self.tensors, strict=True):
            place.copy_(tensor)


def messages(
    tensors: Iterable[Tensor], limit: int | None = None, *, large_alone: bool = False
) -> Iterator[Message]:
    """Messages of at most `limit` bytes, by default `STAGING_BYTES`. A larger tensor is cut."""
    limit, message = limit or STAGING_BYTES, Message()
    for tensor in tensors:
        boxes = list(region_of(tensor).split(limit // tensor.itemsize))
        for piece in [tensor] if len(boxes) == 1 else (box.of(tensor) for box in boxes):
            if large_alone and piece.nbytes >= ALONE_BYTES:
                yield Message([piece])
                continue
            if round_up(message.nbytes, piece.itemsize) + piece.nbytes > limit:
                yield message
                message = Message()
            message.add(piece)
    if message.tensors:
        yield message


def sends_directly() -> bool:
    """Whether two ranks of the world may talk to each other. See Note [No pairwise traffic]."""
    device_type = carrier(None).type
    return capabilities_of(backend_name(None, device_type), device_type).direct_exchange


class Mover:
    """Starts transfers among `ranks`, and waits only to keep its staging within `limit` bytes.

    Staging is on `device` if the ranks can carry that. Nothing is known to have arrived, or left,
    until `finish` returns. Every kernel runs on the current stream, and only collectives beside it.
    """

    def __init__(
        self, ranks: RankSet, device: torch.device = HOST, limit: int | None = None
    ) -> None:
        self._ranks, self.device = ranks, ranks.carrier(device)
        self._limit = limit or STAGING_BYTES
        self._in_flight: deque[tuple[Any, Tensor, Message, Use | None, int]] = deque()

    def send(self, tensors: Iterable[Tensor], peer: int) -> None:
        """To a global rank. Only if `sends_directly()`, as for `receive`."""
        for message in messages(tensors, large_alone=True):
            self._start(message, lambda data: dist.isend(data, peer, tag=_TAG), is_filled=True)

    def receive(self, tensors: Iterable[Tensor], peer: int) -> None:
        for message in messages(tensors, large_alone=True):
            self._start(message, lambda data: dist.irecv(data, peer, tag=_TAG), is_filled=False)

    def broadcast(self, message: Message, hops: Hops, use: Use | None = None) -> None:
        """Fill `message` with the one that the first hop's sender has."""

        def launch(data: Tensor) -> Any:
            work = None
            for group, sender in hops:
                if work is not None:
                    work.wait()
                work = dist.broadcast(data, group=group, group_src=sender, async_op=True)
            return work

        if hops:
            self._start(message, launch, use, is_filled=hops[0][0].rank() == hops[0][1])
        elif use is not None:
            use(message.tensors)

    def all_to_all(
        self,
        group: dist.ProcessGroup,
        outgoing: Sequence[Sequence[Tensor]],
        incoming: Sequence[Sequence[Tensor]],
        use: Use,
    ) -> None:
        """Send a list to each rank of `group`, and fill one from each. All have one dtype."""
        sent, received = (
            Message(t for each in side for t in each) for side in (outgoing, incoming)
        )
        ins, outs = ([sum(t.nbytes for t in each) for each in s] for s in (incoming, outgoing))
        sent.pack(source := self._staging(sent.nbytes))

        def launch(data: Tensor) -> Any:
            return dist.all_to_all_single(data, source, ins, outs, group=group, async_op=True)

        self._start(received, launch, use, is_filled=False)

    def all_gather(self, message: Message, own: Sequence[Tensor]) -> list[Tensor]:
        """Each of the message's tensors from every rank, stacked in the shape of the ranks' grid.

        `own` has this rank's values for each. One that is too small fills the first corner.
        """
        shape, coordinate = self._ranks.shape, self._ranks.coordinate
        rows = self._staging(*shape, round_up(message.nbytes, ROW_ALIGNMENT))
        for place, values in zip(message.views(rows[coordinate]), own, strict=True):
            (place if place.shape == values.shape else region_of(values).of(place)).copy_(values)
        for dim in reversed(range(len(shape))):
            self.all_gather_in_place([rows[coordinate[:dim]]], dim)
        return message.views(rows)

    def all_gather_in_place(self, outputs: Sequence[Tensor], dim: int = 0) -> None:
        """Complete contiguous tensors, of which each rank along `dim` has written an equal part."""
        transport = transport_for(self._ranks.groups[dim], self.device)
        for request in transport.plan_gather([o.view(-1).view(torch.uint8) for o in outputs])():
            request.wait()

    def move_object(self, value: Any, is_sender: bool, move: Callable[..., None], *to: int) -> Any:
        """The sender's `value`. `move(tensors, *to)` starts to send or receive host tensors."""
        data = bytearray(pickle.dumps(value) if is_sender else b"")
        move([length := torch.tensor(len(data), device=HOST)], *to)
        self.finish()
        data = data or bytearray(int(length))
        move([torch.frombuffer(data, dtype=torch.uint8)], *to)
        self.finish()
        return value if is_sender else pickle.loads(data)

    def finish(self) -> None:
        """Wait for all transfers, and hand over what has arrived."""
        while self._in_flight:
            self._finish_oldest()

    def _staging(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def _start(
        self,
        message: Message,
        launch: Callable[[Tensor], Any],
        use: Use | None = None,
        *,
        is_filled: bool,
    ) -> None:
        """`launch` the message's bytes, which hold its values already if it `is_filled`."""
        data, staged_bytes = message.in_place(self.device), 0
        if data is None:
            staged_bytes = message.nbytes
            room = self._limit - staged_bytes
            while self._in_flight and sum(each[-1] for each in self._in_flight) > room:
                self._finish_oldest()
            data = self._staging(staged_bytes)
            if is_filled:
                message.pack(data)
        if is_filled or not staged_bytes:  # nothing to unpack, so it need not keep the tensors
            message = Message(placeholder(t.shape, t.dtype) for t in message.tensors if use)
        self._in_flight.append((launch(data), data, message, use, staged_bytes))

    def _finish_oldest(self) -> None:
        work, data, message, use, _ = self._in_flight.popleft()
        work.wait()
        for tensor, value in zip(message.tensors, values := message.views(data), strict=True):
            if not tensor.is_meta:
                tensor.copy_(value)
        if use is not None:
            use(values)
