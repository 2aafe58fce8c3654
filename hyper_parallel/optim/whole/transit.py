"""Carries buckets along their routes, and has the owners work on them in between.

A bucket's journey is a generator that pauses after starting each collective. Several are under way
at once, so the next bucket arrives, and the last one leaves, while the owners work on this one.
Every kernel runs on the current stream, and only the collectives beside it.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.comm.groups import carrier
from hyper_parallel.layout.owners import BUCKET_BYTES
from hyper_parallel.optim.whole.route import Coordinate, Hop, Piece, Route, Side

Groups = Sequence[dist.ProcessGroup]
Held = Mapping[Piece, Sequence[Tensor]]
"""The values of each piece: one for each tensor that makes the journey under its number."""


class Errand(NamedTuple):
    """What is to be done for each tensor. All take its number first."""

    read: Sequence[Callable[[int], Tensor]]
    """Each gives a shard of this rank's, which is not changed."""
    work: Callable[..., Any]
    """On the owner, with a new whole tensor for each of `read`. Returns a whole tensor."""
    write: Callable[[int, Tensor], object] | None
    """With this rank's shard of the result, on any device, unless that is empty."""


def carry(routes: Sequence[Route], groups: Groups, errand: Errand) -> None:
    """All ranks of the mesh call this, with a group for each of its dimensions."""
    waiting = deque(_journey(route, groups, errand) for route in routes)
    under_way: list[Iterator[bool]] = []
    while waiting or under_way:
        # The youngest goes first, since a collective starts after all that the stream already has.
        turns = [waiting.popleft(), *under_way] if waiting else under_way
        under_way = [journey for journey in turns if next(journey, False)]


def _journey(route: Route, groups: Groups, errand: Errand) -> Iterator[bool]:
    held: Held = {}
    if errand.read:
        held = {piece: [read(piece.number) for read in errand.read] for piece in route.at_home}
        for hop in route.hops:
            held, works = _cross(route, groups, hop, hop.near, hop.far, held, len(errand.read))
            yield from _pause(works)
    wholes = _put_together(route, held, len(errand.read))
    del held
    results = {number: errand.work(number, *wholes.pop(number)) for number in route.owned}
    if errand.write is None:
        return
    held = {piece: [piece.region.of(results[piece.number])] for piece in route.at_owner}
    del results
    for hop in reversed(route.hops):
        held, works = _cross(route, groups, hop, hop.far, hop.near, held, 1)
        yield from _pause(works)
    yield from _deliver(route, groups, held, errand.write)


def _pause(works: list[Any]) -> Generator[bool, None, None]:
    """All ranks pause alike, busy or not, so that they start their collectives in one order."""
    yield True
    while works:
        works.pop().wait()


def _put_together(route: Route, held: Held, count: int) -> dict[int, list[Tensor]]:
    wholes = {
        number: [
            torch.empty(route.cargo[number].shape, dtype=route.dtype, device=route.device)
            for _ in range(count)
        ]
        for number in route.owned
    }
    for piece, values in held.items():
        for whole, value in zip(wholes[piece.number], values, strict=True):
            piece.region.of(whole).copy_(value)
    return wholes


def _staging(
    route: Route, group: dist.ProcessGroup, pieces: Sequence[Piece], count: int, filled_from: Held
) -> tuple[Tensor, Held]:
    """A buffer's bytes, which every backend takes, and each piece's places in it."""
    sizes = [count * piece.region.numel for piece in pieces]
    buffer = torch.empty(sum(sizes), dtype=route.dtype, device=carrier(group, route.device))
    slots = {
        piece: part.view(count, *piece.region.sizes).unbind()
        for piece, part in zip(pieces, buffer.split_with_sizes(sizes), strict=True)
    }
    for piece, values in filled_from.items():
        for slot, value in zip(slots[piece], values, strict=True):
            slot.copy_(value)
    return buffer.view(torch.uint8), slots


def _cross(
    route: Route, groups: Groups, hop: Hop, leaving: Side, arriving: Side, held: Held, count: int
) -> tuple[Held, list[Any]]:
    if hop.is_idle:
        return {}, []
    group, width = groups[hop.dim], count * route.dtype.itemsize
    sent, _ = _staging(route, group, leaving.pieces, count, held)
    received, slots = _staging(route, group, arriving.pieces, count, {})
    ins, outs = ([width * elements for elements in side.counts] for side in (arriving, leaving))
    return slots, [dist.all_to_all_single(received, sent, ins, outs, group=group, async_op=True)]


def _deliver(
    route: Route, groups: Groups, held: Held, write: Callable[[int, Tensor], object]
) -> Iterator[bool]:
    """Every replica has results for all the others, so only a few broadcasts fly at a time."""
    flying: deque[tuple[Any, Held, int]] = deque()

    def land_oldest() -> None:
        work, slots, _ = flying.popleft()
        if work is not None:
            work.wait()
        for piece, (shard,) in slots.items():
            write(piece.number, shard)

    if not route.replicated_dims:
        flying.append((None, held, 0))
    else:
        for source, pieces in route.by_replica:
            while sum(nbytes for *_, nbytes in flying) > BUCKET_BYTES:
                land_oldest()
            flying.append(_broadcast(route, groups, source, pieces, held))
        del held
        yield True
    while flying:
        land_oldest()


def _broadcast(
    route: Route, groups: Groups, source: Coordinate, pieces: Sequence[Piece], held: Held
) -> tuple[Any, Held, int]:
    """From the rank at `source`, along one replicated dimension after another."""
    dims = route.replicated_dims
    mine = held if pieces[0] in held else {}  # all of them, or none
    data, slots = _staging(route, groups[dims[0]], pieces, 1, mine)
    # In each dimension, only the groups take part that have a rank with the values by then.
    behind = itertools.takewhile(lambda dim: groups[dim].rank() == source[dim], reversed(dims[1:]))
    work = None
    for dim in dims[-1 - len(list(behind)) :]:
        if work is not None:
            work.wait()
        work = dist.broadcast(data, group=groups[dim], group_src=source[dim], async_op=True)
    return work, slots, len(data)
