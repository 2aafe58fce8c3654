"""Gathers and sums by reading the peers' memory. See Note [Meeting].

Shards lie in shared memory, and are read there. Autograd leaves gradients in private memory, so a
rank copies the peers' pieces into its outbox, from where they sum them. The outbox is bounded, and
what does not fit goes in rounds.

The cores that compute also do the copying, so nothing would be gained by returning early: every
call is complete when it returns.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.direct import DirectTransport
from hyper_parallel.comm.groups import state_of
from hyper_parallel.comm.shared.connect import agree_on_gloo, connect, is_switched_on
from hyper_parallel.comm.shared.link import Link
from hyper_parallel.comm.shared.memory import ARENA, obstacle
from hyper_parallel.comm.transport import Issue, PairUp, Read, Tensors, as_real
from hyper_parallel.device.streams import Waitable
from hyper_parallel.torch_internals.tensors import copy_each

OUTBOX_BYTES = 8 << 20
"""The most that an outbox grows to. Short rounds are slow: they pass lines from cache to cache."""
_CACHE_LINE = 64
_READ, _GATHER, _REDUCE, _GROW = range(4)
_PRIVATE, _NO_ROOM = -1, -2  # in place of a block's offset

Round = list[tuple[int, int, int, int]]
"""Parts: the index of a tensor, the part's start and stop in it, and its start in a lane."""


@functools.lru_cache(maxsize=1024)
def _rounds(lengths: tuple[int, ...], lane: int) -> list[Round]:
    """Divide tensors of these lengths into rounds that each fit a lane of an outbox."""
    rounds: list[Round] = []
    used = lane
    for index, length in enumerate(lengths):
        start = 0
        while start < length:
            if used >= lane:
                rounds.append([])
                used = 0
            count = min(length - start, lane - used)
            rounds[-1].append((index, start, start + count, used))
            start, used = start + count, used + count
    return rounds


def _sum(total: torch.Tensor, own: torch.Tensor, terms: Tensors, scale: float) -> None:
    """Set `total` to the scaled sum, in the order of gloo's transport, to give the same bits."""
    if scale == 1:
        torch.add(terms[0], own, out=total)
    else:  # the one kernel that scales both its operands, which saves a pass over memory
        torch.addr(terms[0][None], own.new_ones(1), own, beta=scale, alpha=scale, out=total[None])
    for term in terms[1:]:
        total.add_(term, alpha=scale)


class _Outboxes:
    """The blocks in which each rank leaves what its peers are to read. All are equally large."""

    def __init__(self, everyone: Tensors) -> None:
        self._everyone, self.nbytes = everyone, everyone[0].nbytes
        self._lanes: dict[tuple[torch.dtype, int], list[Tensors]] = {}

    def lanes(self, dtype: torch.dtype, count: int) -> list[Tensors]:
        """Each rank's outbox, cut into `count`."""
        if (dtype, count) not in self._lanes:
            size = self.nbytes // count // _CACHE_LINE * _CACHE_LINE
            with torch.inference_mode(False):
                rows = [box[: size * count].view(dtype).view(count, -1) for box in self._everyone]
                self._lanes[dtype, count] = [[each[i] for i in range(count)] for each in rows]
        return self._lanes[dtype, count]


class SharedTransport(DirectTransport):
    """Exchanges through shared memory. Ranks that turn out to have none use its base class."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._state = state_of(group)

    def connect(self) -> None:
        super().connect()
        connect(self.group)

    @property
    def blocks(self) -> bool:
        return self._state.link is not None

    def allocate_shards(self, like: torch.Tensor, numel: int) -> torch.Tensor:
        may_share = numel and not self._state.shares_no_memory and is_switched_on()
        shared = ARENA.zeros(numel, like.dtype) if may_share and like.is_cpu else None
        return super().allocate_shards(like, numel) if shared is None else shared

    @torch.inference_mode(False)
    def _map(self, link: Link, own: Any, offsets: list[int]) -> tuple[Tensors, str | None]:
        """Each rank's block. If there are none, some rank has a problem to tell."""
        if _NO_ROOM in offsets:
            return (), ARENA.shortage if offsets[self.rank] == _NO_ROOM else None
        if (problem := obstacle()) is not None:
            return (), problem
        try:
            return link.map(offsets, own), None
        except OSError as error:
            return (), f"could not map {own.nbytes:,} bytes of it ({error.strerror})"

    def _ends_well(self, link: Link, problem: str | None) -> bool:
        """End an exchange. If any rank has a `problem`, all change to gloo and get `False`."""
        return not (any(link.meet(problem is not None)) and agree_on_gloo(self.group, problem))

    def plan_read(self, numel: int, pair_up: PairUp) -> Read:
        planned_for: list[int] = []
        copies: Any = None

        def read(shards: torch.Tensor) -> bool:
            nonlocal planned_for, copies
            ARENA.copies.clear()
            if (link := self._state.link) is None:
                return False
            offset = ARENA.offset_of(shards) if shards.numel() == numel else None
            if offset is None:
                offset = _PRIVATE if ARENA.shortage is None else _NO_ROOM
            with link:
                offsets = link.meet(offset, begins=hash((_READ, numel, shards.itemsize)))
                if _PRIVATE in offsets:
                    return False
                problem = None
                if offsets != planned_for:
                    flats, problem = self._map(link, shards, offsets)
                    if flats:
                        copies, planned_for = pair_up(flats), offsets
                if offsets == planned_for:
                    copy_each(*copies)
                return self._ends_well(link, problem)

        return read

    def _ready(self, lane_bytes: int, lanes: int) -> tuple[Link, _Outboxes] | None:
        """Collective. Grows the outboxes to suit an exchange. `None` leaves it to gloo."""
        if (link := self._state.link) is None:
            return None
        lines = -(-min(lane_bytes * lanes, OUTBOX_BYTES) // (lanes * _CACHE_LINE))  # to a lane
        nbytes = max(lines, 1) * _CACHE_LINE * lanes
        boxes = link.outboxes
        if boxes is None or boxes.nbytes < nbytes:
            with torch.inference_mode(False):
                own: Any = ARENA.zeros(nbytes, torch.uint8)
            offset: Any = _NO_ROOM if own is None else ARENA.offset_of(own)
            with link:
                found, problem = self._map(
                    link, own, link.meet(offset, begins=hash((_GROW, nbytes)))
                )
                if not self._ends_well(link, problem):
                    return None
            everyone = [*found[: self.rank], own, *found[self.rank + 1 :]]
            boxes = link.outboxes = _Outboxes(everyone)
        return link, boxes

    def _gather(self, wholes: Tensors, lengths: tuple[int, ...]) -> bool:
        """All-gather bytes in place, or return `False` to leave that to gloo.

        A rank's piece of each whole has that length, or what is left of the whole.
        """
        if (ready := self._ready(sum(lengths), 1)) is None:
            return False
        link, boxes = ready
        lanes = [lane for (lane,) in boxes.lanes(torch.uint8, 1)]
        signature = hash((_GATHER, lengths, boxes.nbytes))
        for parts in _rounds(lengths, len(lanes[0])):
            targets, sources = [], []
            for index, start, stop, at in parts:
                for rank, lane in enumerate(lanes):
                    first = rank * lengths[index]
                    piece = wholes[index][first + start : first + stop]
                    slot = lane[at : at + piece.numel()]
                    if rank == self.rank:
                        slot.copy_(piece)
                    else:
                        targets.append(piece)
                        sources.append(slot)
            with link:
                link.meet(begins=signature)
                copy_each(targets, sources)
                link.meet()
        return True

    def plan_gather(self, outputs: Tensors) -> Issue:
        by_gloo = super().plan_gather(outputs)
        wholes = [output.view(torch.uint8) for output in outputs]
        lengths = tuple(whole.numel() // self.size for whole in wholes)
        return lambda: [] if self._gather(wholes, lengths) else by_gloo()

    def _reduce(
        self, outputs: Tensors, inputs: Tensors, lengths: tuple[int, ...], scale: float
    ) -> bool:
        """Reduce-scatter through the outboxes, or return `False` to leave that to gloo."""
        rank, size, dtype = self.rank, self.size, inputs[0].dtype
        if (ready := self._ready(sum(lengths) * dtype.itemsize, size - 1)) is None:
            return False
        link, boxes = ready
        lanes = boxes.lanes(dtype, size - 1)
        # A rank's first lane is for the next rank, and so on round the group.
        outgoing = list(zip(self._peers, lanes[rank], strict=True))
        incoming = [lanes[peer][(rank - peer) % size - 1] for peer in self._peers]
        signature = hash((_REDUCE, lengths, dtype.itemsize, boxes.nbytes))
        for parts in _rounds(lengths, incoming[0].numel()):
            for index, start, stop, at in parts:
                whole, length = inputs[index], lengths[index]
                for peer, lane in outgoing:
                    piece = whole[peer * length + start : peer * length + stop]
                    lane[at : at + piece.numel()].copy_(piece)
            with link:
                link.meet(begins=signature)
                for index, start, stop, at in parts:
                    mine = rank * lengths[index]
                    own = inputs[index][mine + start : mine + stop]
                    terms = [lane[at : at + own.numel()] for lane in incoming]
                    _sum(outputs[index][start : start + own.numel()], own, terms, scale)
                link.meet()
        return True

    def scratch_size(self, output_size: int) -> int:
        return 0 if self.blocks else super().scratch_size(output_size)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, op: Any, scratch: torch.Tensor | None
    ) -> list[Waitable]:
        lengths = tuple(map(torch.Tensor.numel, outputs))
        if self._reduce(outputs, inputs, lengths, 1 / self.size if op == dist.ReduceOp.AVG else 1):
            return []
        if scratch is None:  # the memory has only just run out
            scratch = outputs[0].new_empty(super().scratch_size(sum(lengths)))
        return super().reduce_scatter(outputs, inputs, op, scratch)

    def all_reduce(self, tensor: torch.Tensor) -> list[Waitable]:
        """Sum in place. Each rank sums one piece, so all get the same bits."""
        whole = as_real(tensor)
        length = -(-whole.numel() // self.size)
        if not self._reduce([whole[self.rank * length :]], [whole], (length,), 1):
            return super().all_reduce(tensor)
        gathered = self._gather([whole.view(torch.uint8)], (length * whole.itemsize,))
        assert gathered  # the outbox had room for the sum
        return []
