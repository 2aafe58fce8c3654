"""Deals out what one rank has: its boxes of whole tensors to each rank, or an object to all."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import region_of
from hyper_parallel.comm.whole import mover
from hyper_parallel.comm.whole.mover import Hops, Mover, placeholder
from hyper_parallel.torch_internals.dtensor import local_or_self

Key = TypeVar("Key", bound=Hashable)


@torch.no_grad()
def scatter(
    wholes: Mapping[Key, Tensor], targets: Sequence[tuple[Key, Tensor]], source: int, ranks: RankSet
) -> None:
    """Fill each rank's `targets` with its boxes of the `wholes` that the global rank `source` has.

    All of `ranks` call this. They may have different targets, on different meshes. Each has the
    key, shape and dtype of its whole; a plain one gets all of it.
    """
    if not ranks.is_alone:
        deal = _by_sends if mover.sends_directly() else _by_broadcasts
        deal(wholes, targets, source, ranks)
    if ranks.rank == source:
        for key, target in targets:
            local_or_self(target).copy_(region_of(target).of(wholes[key]))


def broadcast_object(value: Any, source: int, ranks: RankSet) -> Any:
    """The `value` that the global rank `source` has. All of `ranks` call this."""
    transfers, hops = Mover(ranks), _hops_from(source, ranks)

    def move(tensors: list[Tensor]) -> None:
        for message in mover.messages(tensors):
            transfers.broadcast(message, hops)

    return transfers.move_object(value, ranks.rank == source or not hops, move)


def _hops_from(source: int, ranks: RankSet) -> Hops:
    """The way from a global rank to this one and on, along one group after another."""
    hops, reached = [], ranks.rank == source
    for group in ranks.groups:
        if group.size() > 1:
            # Groups do not know their place in the mesh, so each asks who has the data by now.
            (sender,) = RankSet([group]).max([group.rank() if reached else -1])
            if reached := sender >= 0:
                hops.append((group, sender))
    return hops


def _by_sends(
    wholes: Mapping[Key, Tensor], targets: Sequence[tuple[Key, Tensor]], source: int, ranks: RankSet
) -> None:
    """Each rank tells the source which boxes it wants, and gets just those."""
    transfers = Mover(RankSet.world())
    if ranks.rank != source:
        wanted = [(key, region_of(target)) for key, target in targets]
        transfers.move_object(wanted, True, transfers.send, source)
        transfers.receive((local_or_self(target) for _, target in targets), source)
    for peer in ranks.ranks if ranks.rank == source else ():
        if peer != source:
            wanted = transfers.move_object(None, False, transfers.receive, peer)
            transfers.send((region.of(wholes[key]) for key, region in wanted), peer)
    transfers.finish()


def _by_broadcasts(
    wholes: Mapping[Key, Tensor], targets: Sequence[tuple[Key, Tensor]], source: int, ranks: RankSet
) -> None:
    """All ranks see each whole that any of them wants go by, and keep their own boxes of it."""
    forms = broadcast_object([(k, w.shape, w.dtype) for k, w in wholes.items()], source, ranks)
    if not forms:
        return
    mine = defaultdict(list)
    if ranks.rank != source:
        wholes = {key: placeholder(shape, dtype) for key, shape, dtype in forms}
        for key, target in targets:
            mine[key].append((region_of(target), local_or_self(target)))
    boxes = [
        (key, box)
        for key, whole in itertools.compress(wholes.items(), ranks.max([k in mine for k in wholes]))
        for box in region_of(whole).split(mover.STAGING_BYTES // whole.itemsize)
    ]
    arriving = iter(boxes)

    def keep(arrived: list[Tensor]) -> None:
        for values, (key, box) in zip(arrived, arriving, strict=False):
            for region, local in mine[key]:
                if (shared := box.overlap(region)).numel:
                    shared.within(region).of(local).copy_(shared.within(box).of(values))

    transfers, hops = Mover(ranks), _hops_from(source, ranks)
    for message in mover.messages(box.of(wholes[key]) for key, box in boxes):
        transfers.broadcast(message, hops, keep)
    transfers.finish()
