"""The memory model: one rank's allocations in a step, in the order that training makes them.

`StepMemory` mirrors sharding/runtime/, and `_optimizer` optim/swapping/.
When they change, tests/planner/test_planner_accuracy.py says whether this must.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from hyper_parallel.layout.pinning import pack
from hyper_parallel.planner.footprint import Footprint, sending_of
from hyper_parallel.planner.inventory import Inventory
from hyper_parallel.planner.timeline import Event, Load
from hyper_parallel.sharding import ALL_REDUCES_IN_FLIGHT
from hyper_parallel.swapping.batches import StateSize, plan_batches
from hyper_parallel.swapping.config import SwapOptimizerConfig

Offload = Literal["none", "optimizer", "all"]
OFFLOADS: tuple[Offload, ...] = ("none", "optimizer", "all")
PARTS = ("shards", "gradients", "optimizer", "gathered", "activations")
_LOT_BYTES = 16 << 30


@dataclass(frozen=True)
class Setup:
    replicate: int
    shard: int
    offload: Offload
    micro_batches: int
    on_host: frozenset[int] = frozenset()
    """The groups that are offloaded, where not all are."""
    narrow: bool = False
    """Whether the topology suits the narrow wire."""


class StepMemory:
    """`peak` is what each part holds at the fullest moment of a step."""

    def __init__(
        self,
        inventory: Inventory,
        sizes: Sequence[Footprint],
        timeline: Sequence[Event],
        setup: Setup,
    ) -> None:
        self._units, self._sizes, self._setup = inventory.units, sizes, setup
        self._on_host = frozenset(range(len(sizes))) if setup.offload == "all" else setup.on_host
        on_device = [size for group, size in enumerate(sizes) if group not in self._on_host]
        self.gathers: list[Footprint] = []
        self.reductions: list[Footprint] = []
        """Both are those of one micro-batch."""
        self.scattered = 0
        """The bytes that its reduce-scatters send to each peer."""
        self._accumulates = setup.micro_batches > 1
        stepped = [each for each in inventory.stepped if each[0] not in self._on_host]
        resident, stepping, self.swapped = _optimizer(stepped, sizes, setup.offload)
        self._held = dict.fromkeys(PARTS, 0) | {"optimizer": resident}
        self._held["shards"] = inventory.buffer_bytes + sum(size.shard for size in on_device)
        if self._accumulates:  # the last micro-batch is the fullest
            self._held["gradients"] = sum(size.gradient for size in on_device)
        self.peak: Mapping[str, int] = dict(self._held)
        self._load = Load(0, 0)
        self._arriving: set[int] = set()
        self._whole: set[int] = set()
        self._deferred: Sequence[int] = ()
        self._launches: deque[int] = deque()
        self._scattering: list[int] = []
        self._scattered: list[int] = []
        self._room = math.inf
        self._all_reducing: deque[int] = deque()
        self._replay(timeline)
        self._held |= {"gathered": 0, "activations": 0}
        self._hold(stepping, "optimizer")

    def _hold(self, nbytes: int, part: str = "gathered") -> None:
        self._held[part] += nbytes
        if nbytes >= 0 and sum(self._held.values()) > sum(self.peak.values()):
            self.peak = dict(self._held)

    def _pass_through(self, nbytes: int) -> None:
        self._hold(nbytes)
        self._hold(-nbytes)

    def _carry(self, load: Load) -> None:
        self._held["activations"] = load.activations
        self._held["gathered"] += load.whole_gradients - self._load.whole_gradients
        self._hold(0)
        self._load = load

    def _replay(self, timeline: Sequence[Event]) -> None:
        upcoming = {
            action: deque(event.unit for event in timeline if event.action == action)
            for action in ("enter", "open")
        }
        for event in timeline:
            self._carry(event.peak)
            self._carry(event.now)
            groups = self._units[event.unit]
            if (queue := upcoming.get(event.action)) is not None:
                queue.popleft()
                if event.action == "enter":
                    self._defer_reshard(())
                self._gather(groups)
                self._request(self._units[queue[0]] if queue else ())
            elif event.action == "gradient":
                self._room -= event.nbytes
                while self._room < 0 and len(self._launches) > 1:
                    self._room += self._launches[0]
                    self._hold(-self._launches.popleft())
                if self._room < 0:
                    self._wait_for_scatter()
            elif event.action == "close":
                self._release(event.complete)
                reduced = [group for group in event.complete if self._sizes[group].reduced]
                self._reduce(reduced, is_last=not event.unit)
            elif not event.unit:
                if self._peak_may_follow(event):
                    self._defer_reshard(())
            else:
                # The root stays whole, and so does what it shares.
                self._defer_reshard([group for group in groups if group not in self._units[""]])
                if upcoming["enter"]:
                    self._defer_reshard(())
        self._wait_for_scatter()
        self._all_reduce()

    def _defer_reshard(self, groups: Sequence[int]) -> None:
        self._release(self._deferred)
        self._deferred = groups

    def _peak_may_follow(self, end: Event) -> bool:
        tail = {*self._units[""], *self._deferred}
        rows = [size.most_rows for size in self._sizes]
        body = statistics.median_low([n for g, n in enumerate(rows) if g not in tail] or [0])
        return not end.has_loss and any(rows[group] > body for group in tail)

    def _full(self, group: int) -> int:
        size = self._sizes[group]
        same = size.group.dtype == size.group.compute_dtype
        return 0 if self._setup.shard == 1 and same and group not in self._on_host else size.full

    def _request(self, groups: Sequence[int]) -> None:
        for group in groups:
            if group not in self._arriving and group not in self._whole:
                size = self._sizes[group]
                self._arriving.add(group)
                self.gathers.append(size)
                self._hold(size.gather_staging + size.receives_in_place * self._full(group))

    def _gather(self, groups: Sequence[int]) -> None:
        self._request(groups)
        for group in groups:
            if group in self._arriving:
                size = self._sizes[group]
                self._hold(0 if size.receives_in_place else self._full(group))
                self._hold(-size.gather_staging)
                self._arriving.remove(group)
                self._whole.add(group)

    def _release(self, groups: Sequence[int]) -> None:
        for group in self._whole.intersection(groups):
            self._whole.remove(group)
            self._hold(-self._full(group))

    def _reduce(self, groups: list[int], is_last: bool) -> None:
        if not groups:
            return
        shard, sizes = self._setup.shard, [self._sizes[group] for group in groups]
        sendings = [sending_of(size, self._setup.narrow, is_last) for size in sizes]
        if not 0 < sum(self._launches) <= sum(sending.slack for sending, _ in sendings):
            self._wait_for_scatter()
        for group, size, (sending, copying) in zip(groups, sizes, sendings, strict=True):
            self.reductions.append(size)
            wire = size.group.compute_dtype if sending.narrow else size.group.reduce_dtype
            self.scattered += size.gradient_layout.numel * wire.itemsize
            # Parameters that the batch did not use have no gradient to give up.
            freed = min(size.whole_gradients, self._load.whole_gradients)
            self._load = self._load._replace(whole_gradients=self._load.whole_gradients - freed)
            self._pass_through(copying if shard > 1 else size.reduced)
            self._hold(sum(sending.held) * (shard > 1) - freed)
            self._hold(size.reduced)
            self._pass_through(sending.passing * (shard > 1))
            if self._setup.replicate == 1:
                self._hold(-self._deliver(group))
        self._wait_for_scatter()
        self._scattering = groups
        if shard == 1:
            self._wait_for_scatter()
        else:
            self._launches.extend(held for sending, _ in sendings for held in sending.held)
            self._room = sum(sending.room for sending, _ in sendings)
        self._all_reduce()

    def _wait_for_scatter(self) -> None:
        self._hold(-sum(self._launches))
        self._launches.clear()
        self._scattered += self._scattering
        self._scattering, self._room = [], math.inf

    def _all_reduce(self) -> None:
        groups, self._scattered = self._scattered, []
        if groups and self._setup.replicate > 1:
            if len(self._all_reducing) == ALL_REDUCES_IN_FLIGHT:
                self._hold(-self._all_reducing.popleft())
            self._all_reducing.append(sum(map(self._deliver, groups)))

    def _deliver(self, group: int) -> int:
        """Returns the bytes of the reduced buffer that are to be freed."""
        size = self._sizes[group]
        casts = size.group.reduce_dtype != size.group.grad_dtype
        if group in self._on_host or self._accumulates:
            self._pass_through(casts * size.gradient)
            return size.reduced
        self._hold(0 if casts else -size.reduced)
        self._hold(size.gradient, "gradients")
        return casts * size.reduced


def _optimizer(
    stepped: Sequence[tuple[int, int]], sizes: Sequence[Footprint], offload: Offload
) -> tuple[int, int, list[int]]:
    """AdamW's bytes on the device: always, and during a step. Then its swapped tensors' sizes."""
    if offload == "all":
        return 0, 0, []
    config, resident, states = SwapOptimizerConfig(), 0, []
    for group, place in stepped:
        split, moments = sizes[group].layout.splits[place], sizes[group].moment_bytes
        swaps = offload == "optimizer" and split.numel >= config.min_numel
        resident += 0 if swaps else split.slot * moments
        states.append(StateSize(split.slot, swaps * moments, splittable=True))
    if offload == "none":
        return resident, 0, []
    batches = [
        sum((stop - start) * states[index].bytes_per_element for index, start, stop in batch)
        for batch in plan_batches(states, config.swap_times)
    ]
    # Two staging buffers, and in the first step the state that the optimizer makes beside them.
    stepping = sum(max(some, default=0) for some in (batches[::2], batches[1::2], batches))
    return resident, stepping, [s.nbytes // 2 for s in states if s.nbytes for _ in range(2)]


def host_bytes(sizes: Sequence[Footprint], setup: Setup, swapped: list[int]) -> int:
    """A rank's, with pinned memory in the blocks that it is allocated in."""
    if setup.offload != "all":
        return _pinned([swapped])
    pinned, pageable = [], 0
    for size in sizes:
        group = size.group
        for dtype in dict.fromkeys([group.dtype, group.compute_dtype]):
            pinned.append(size.layout.piece_bytes(dtype.itemsize))
        pinned.append(size.gradient_layout.piece_bytes(group.grad_dtype.itemsize))
        pageable += size.gradient_layout.flags_start * size.moment_bytes
    if setup.micro_batches > 1:  # two buffers in which later gradients arrive
        pageable += 2 << (max(size.gradient for size in sizes) - 1).bit_length()
    return _pinned(pinned) + pageable


def _pinned(buffers: list[list[int]]) -> int:
    """Packing takes quadratic time, so what is very large is packed a lot at a time."""
    lots: defaultdict[int, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    total = 0
    for index, pieces in enumerate(buffers):
        for piece in pieces:
            lots[total // _LOT_BYTES][index].append(piece)
            total += piece
    return sum(sum(pack(list(lot.values())).block_sizes) for lot in lots.values())
