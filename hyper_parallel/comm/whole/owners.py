"""Takes each sharded tensor to one rank, its owner, which works on it whole, and back.

Note [Routes]
A shard reaches its owner by one all-to-all for each mesh dimension that cuts it. Each hop takes
it to the rank that has the owner's coordinate in that dimension, so no group is needed beyond the
mesh's own. Only the owner's replica sends. Results come back by the same hops in reverse, and are
then broadcast to the other replicas.

Tensors travel in buckets. A bucket's round trip is a generator that pauses after starting each
collective. Several are under way at once, so the next bucket arrives, and the last one leaves,
while the owners work on this one. All ranks pause alike, busy or not, so that they start their
collectives in one order.
"""

import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import Region, region_at
from hyper_parallel.comm.whole.mover import Hops, Message, Mover, placeholder
from hyper_parallel.layout import owners as sharing
from hyper_parallel.torch_internals.dtensor import local_or_self

Coordinate = tuple[int, ...]


class WholeSpec(NamedTuple):
    """What all ranks know of a tensor that travels."""

    shape: tuple[int, ...]
    placements: tuple[Placement, ...]
    dtype: torch.dtype
    """On the wire."""
    device: torch.device
    """Where its owner works on it."""

    @staticmethod
    def like(tensor: Tensor) -> "WholeSpec":
        """For a tensor that travels in its own dtype, and is worked on where its shard is."""
        placements = tuple(tensor.placements) if isinstance(tensor, DTensor) else ()
        return WholeSpec(
            tuple(tensor.shape), placements, tensor.dtype, local_or_self(tensor).device
        )

    @property
    def kind(self) -> tuple[tuple[bool, ...], torch.dtype, torch.device]:
        """Tensors of one kind can share a bucket."""
        return tuple(each.is_replicate() for each in self.placements), self.dtype, self.device

    def region(self, ranks: RankSet, at: Coordinate | None = None) -> Region:
        """The box of the rank at that coordinate, by default this one's."""
        return region_at(self.shape, self.placements, ranks.shape, at or ranks.coordinate)


class OwnerTask(NamedTuple):
    """What is to be done for each tensor. All three take its number first."""

    read: Sequence[Callable[[int], Tensor]]
    """Each gives a shard of this rank's, which is not changed."""
    work: Callable[..., Any]
    """On the owner, with a new whole tensor for each of `read`. Returns a whole tensor."""
    write: Callable[[int, Tensor], object] | None
    """With this rank's shard of the result, on any device, unless that is empty."""


def plan_routes(
    specs: Mapping[int, WholeSpec], owners: Sequence[int], ranks: RankSet
) -> list["Route"]:
    """Put numbered tensors in buckets. An owner is a position in the ranks' flattened grid."""
    coordinates = list(itertools.product(*map(range, ranks.shape)))
    owner_of = dict(zip(specs, owners, strict=True))
    by_kind: dict[Hashable, list[int]] = defaultdict(list)
    for number, spec in specs.items():
        by_kind[spec.kind].append(number)
    routes = []
    for numbers in by_kind.values():
        costs = [sharing.cost_of(specs[n].shape) for n in numbers]
        nbytes = [math.prod(specs[n].shape) * specs[n].dtype.itemsize for n in numbers]
        for bucket in sharing.plan_buckets(costs, nbytes, [owner_of[n] for n in numbers]):
            places = {numbers[index]: coordinates[owner_of[numbers[index]]] for index in bucket}
            routes.append(Route(specs, places, ranks))
    return routes


def run_on_owners(routes: Sequence["Route"], task: OwnerTask) -> None:
    """Do `task` for every tensor of `routes`. All their ranks call this."""
    waiting = deque(route.round_trip(task) for route in routes)
    under_way: list[Iterator[bool]] = []
    while waiting or under_way:
        # The youngest goes first, since a collective starts after all that the stream already has.
        turns = [waiting.popleft(), *under_way] if waiting else under_way
        under_way = [trip for trip in turns if next(trip, False)]


class _RoutedShard(NamedTuple):
    """The box of tensor `number` that the rank at `home` has. It is never empty."""

    number: int
    home: Coordinate
    region: Region


_Held = dict[_RoutedShard, list[Tensor]]
"""The values of each shard: one for each tensor that travels under its number."""
_ByPeer = list[list[_RoutedShard]]


class _Hop(NamedTuple):
    """One all-to-all. It has no `group` if none of its ranks has anything to send."""

    group: Any
    leaving: _ByPeer
    arriving: _ByPeer


class Route:
    """The way of one bucket, as this rank sees it. It holds no tensors. See Note [Routes]."""

    def __init__(
        self, specs: Mapping[int, WholeSpec], owners: Mapping[int, Coordinate], ranks: RankSet
    ) -> None:
        self._specs, self._owners, self._ranks = specs, owners, ranks
        is_replicated, self._dtype, self._device = specs[next(iter(owners))].kind
        wide = [dim for dim, size in enumerate(ranks.shape) if size > 1]
        self._replicated = [dim for dim in wide if is_replicated[dim]]
        cutting = [dim for dim in wide if not is_replicated[dim]]
        stops = [self._shards_after(cutting[:done]) for done in range(len(cutting) + 1)]
        self._at_home, self._at_owner = stops[0], stops[-1]
        self._owned = self._tensors_after(cutting)

        self._hops: list[_Hop] = []
        for done, dim in enumerate(cutting):
            group = ranks.groups[dim] if self._tensors_after(cutting[:done]) else None
            peers = range(ranks.shape[dim])
            self._hops.append(hop := _Hop(group, [[] for _ in peers], [[] for _ in peers]))
            for shard in stops[done]:
                hop.leaving[owners[shard.number][dim]].append(shard)
            for shard in stops[done + 1]:
                hop.arriving[shard.home[dim]].append(shard)

        by_replica: dict[Coordinate, list[_RoutedShard]] = defaultdict(list)
        for number, owner in owners.items():
            shard = _RoutedShard(number, ranks.coordinate, specs[number].region(ranks))
            if shard.region.numel:
                by_replica[tuple(owner[dim] for dim in self._replicated)].append(shard)
        self._results = [(self._hops_from(at), shards) for at, shards in sorted(by_replica.items())]
        """This rank's shards, by the broadcasts that bring them from their owners' replica."""

    def _tensors_after(self, crossed: Sequence[int]) -> list[int]:
        """Those whose way leads through this rank, after the hops in these dimensions."""
        dims, me = [*self._replicated, *crossed], self._ranks.coordinate
        return [n for n, owner in self._owners.items() if all(owner[d] == me[d] for d in dims)]

    def _shards_after(self, crossed: Sequence[int]) -> list[_RoutedShard]:
        sizes = zip(self._ranks.shape, self._ranks.coordinate, strict=True)
        axes = [range(size) if dim in crossed else [me] for dim, (size, me) in enumerate(sizes)]
        pairs = itertools.product(sorted(self._tensors_after(crossed)), itertools.product(*axes))
        shards = (
            _RoutedShard(n, home, self._specs[n].region(self._ranks, home)) for n, home in pairs
        )
        return [shard for shard in shards if shard.region.numel]

    def _hops_from(self, replica: Coordinate) -> Hops:
        """In each dimension, only the groups take part that have a rank with the values by then."""
        hops = [(self._ranks.groups[d], i) for d, i in zip(self._replicated, replica, strict=True)]
        apart = [index for index, (group, sender) in enumerate(hops) if group.rank() != sender]
        return hops[max(apart, default=0) :]

    def round_trip(self, task: OwnerTask) -> Iterator[bool]:
        """Read, go to the owners, work, come back and write, pausing behind each collective."""
        mover, count = Mover(self._ranks, self._device, sharing.BUCKET_BYTES), len(task.read)
        held: _Held = {}
        if count:
            held = {s: [f(s.number).to(self._dtype) for f in task.read] for s in self._at_home}
            for hop in self._hops:
                held = yield from self._cross(mover, hop, held, count)
        wholes = self._put_together(held, count)
        del held
        results = {number: task.work(number, *wholes.pop(number)) for number in self._owned}
        if task.write is None:
            return
        held = {s: [s.region.of(results[s.number]).to(self._dtype)] for s in self._at_owner}
        del results
        for group, near, far in reversed(self._hops):
            held = yield from self._cross(mover, _Hop(group, far, near), held, 1)
        for hops, shards in self._results:
            write = functools.partial(_write_each, task.write, shards)
            mover.broadcast(Message(self._values(s, held, 1)[0] for s in shards), hops, write)
        del held
        if self._replicated:
            yield True
        mover.finish()

    def _values(self, shard: _RoutedShard, held: _Held, count: int) -> list[Tensor]:
        """Take them out of `held`. If they are elsewhere, stand-ins to receive them with."""
        return held.pop(shard, None) or [placeholder(shard.region.sizes, self._dtype)] * count

    def _cross(self, mover: Mover, hop: _Hop, held: _Held, n: int) -> Generator[bool, None, _Held]:
        """Send all that is `held`, `n` tensors a shard, and return what has arrived for it."""
        arrived: list[Tensor] = []

        def tensors(side: _ByPeer) -> list[list[Tensor]]:
            return [[t for shard in each for t in self._values(shard, held, n)] for each in side]

        if hop.group is not None:
            mover.all_to_all(hop.group, tensors(hop.leaving), tensors(hop.arriving), arrived.extend)
        yield True
        mover.finish()
        shards = itertools.chain.from_iterable(hop.arriving)
        return {shard: arrived[i * n : (i + 1) * n] for i, shard in enumerate(shards)}

    def _put_together(self, held: _Held, count: int) -> dict[int, list[Tensor]]:
        empty = functools.partial(torch.empty, dtype=self._dtype, device=self._device)
        wholes = {n: [empty(self._specs[n].shape) for _ in range(count)] for n in self._owned}
        for shard, values in held.items():
            for whole, value in zip(wholes[shard.number], values, strict=True):
                shard.region.of(whole).copy_(value)
        return wholes


def _write_each(
    write: Callable[[int, Tensor], object], shards: Sequence[_RoutedShard], values: Sequence[Tensor]
) -> None:
    for shard, value in zip(shards, values, strict=True):
        write(shard.number, value)
