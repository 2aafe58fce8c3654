"""The memory model: one rank's allocations in a step, in the order that training makes them.

`Step` mirrors sharding/runtime/{forward,backward,reduction}.py, and `_optimizer` optim/swap.py.
When they change, tests/planner/test_planner_accuracy.py says whether this must.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from hyper_parallel.layout.pinning import pack
from hyper_parallel.planner.footprint import Footprint
from hyper_parallel.planner.inventory import Inventory
from hyper_parallel.planner.timeline import Event, Load
from hyper_parallel.sharding import ALL_REDUCES_IN_FLIGHT, OVERLAPPED_SHARE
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


class Step:
    """`peak` is what each part holds at the fullest moment of a step."""

    def __init__(
        self,
        inventory: Inventory,
        sizes: Sequence[Footprint],
        timeline: Sequence[Event],
        setup: Setup,
    ) -> None:
        self._units, self._sizes, self._setup = inventory.units, sizes, setup
        self._on_host = setup.offload == "all"
        self.gathers: list[Footprint] = []
        self.reductions: list[Footprint] = []
        """Both are those of one micro-batch."""
        self._accumulates = setup.micro_batches > 1 and not self._on_host
        resident, stepping, self.swapped = _optimizer(inventory, sizes, setup.offload)
        self._held = dict.fromkeys(PARTS, 0) | {"optimizer": resident}
        self._held["shards"] = inventory.buffer_bytes
        if not self._on_host:
            self._held["shards"] += sum(size.shard for size in sizes)
        if self._accumulates:  # the last micro-batch is the fullest
            self._held["gradients"] = sum(size.gradient for size in sizes)
        self.peak: Mapping[str, int] = dict(self._held)
        self._load = Load(0, 0)
        self._arriving: set[int] = set()
        self._whole: set[int] = set()
        self._scattering: list[Footprint] = []
        self._scattered: list[Footprint] = []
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
                self._gather(groups)
                self._request(self._units[queue[0]] if queue else ())
            elif event.action == "gradient":
                self._room -= event.numel
                if self._room < 0:
                    self._wait_for_scatter()
            elif event.action == "close":
                self._release(event.complete)
                self._reduce([self._sizes[g] for g in event.complete if self._sizes[g].reduced])
            elif event.unit:  # the root stays whole, and so does what it shares
                self._release([group for group in groups if group not in self._units[""]])
        self._wait_for_scatter()
        self._all_reduce()

    def _full(self, size: Footprint) -> int:
        same = size.group.dtype == size.group.compute_dtype
        return 0 if self._setup.shard == 1 and same and not self._on_host else size.full

    def _request(self, groups: Sequence[int]) -> None:
        for group in groups:
            if group not in self._arriving and group not in self._whole:
                size = self._sizes[group]
                self._arriving.add(group)
                self.gathers.append(size)
                self._hold(size.gather_staging + size.receives_in_place * self._full(size))

    def _gather(self, groups: Sequence[int]) -> None:
        self._request(groups)
        for group in groups:
            if group in self._arriving:
                size = self._sizes[group]
                self._hold(0 if size.receives_in_place else self._full(size))
                self._hold(-size.gather_staging)
                self._arriving.remove(group)
                self._whole.add(group)

    def _release(self, groups: Sequence[int]) -> None:
        for group in self._whole.intersection(groups):
            self._whole.remove(group)
            self._hold(-self._full(self._sizes[group]))

    def _reduce(self, sizes: list[Footprint]) -> None:
        if not sizes:
            return
        self._wait_for_scatter()
        self._scattering = sizes
        for size in sizes:
            self.reductions.append(size)
            # Parameters that the batch did not use have no gradient to give up.
            freed = min(size.whole_gradients, self._load.whole_gradients)
            self._load = self._load._replace(whole_gradients=self._load.whole_gradients - freed)
            self._pass_through(size.copying if self._setup.shard > 1 else size.reduced)
            self._hold(size.reduce_inputs - freed)
            self._hold(size.reduced)
            if self._setup.replicate == 1:
                self._hold(-self._deliver(size))
        if self._setup.shard == 1:
            self._wait_for_scatter()
        self._all_reduce()
        sent = sum(size.gradient_layout.numel for size in sizes) * self._setup.shard
        self._room = OVERLAPPED_SHARE * sent

    def _wait_for_scatter(self) -> None:
        self._hold(-sum(size.reduce_inputs for size in self._scattering))
        self._scattered += self._scattering
        self._scattering, self._room = [], math.inf

    def _all_reduce(self) -> None:
        sizes, self._scattered = self._scattered, []
        if sizes and self._setup.replicate > 1:
            if len(self._all_reducing) == ALL_REDUCES_IN_FLIGHT:
                self._hold(-self._all_reducing.popleft())
            self._all_reducing.append(sum(map(self._deliver, sizes)))

    def _deliver(self, size: Footprint) -> int:
        """Returns the bytes of the reduced buffer that are to be freed."""
        casts = size.group.reduce_dtype != size.group.grad_dtype
        if self._on_host or self._accumulates:
            self._pass_through(casts * size.gradient)
            return size.reduced
        self._hold(0 if casts else -size.reduced)
        self._hold(size.gradient, "gradients")
        return casts * size.reduced


def _optimizer(
    inventory: Inventory, sizes: Sequence[Footprint], offload: Offload
) -> tuple[int, int, list[int]]:
    """AdamW's bytes on the device: always, and during a step. Then its swapped tensors' sizes."""
    if offload == "all":
        return 0, 0, []
    config, resident, states = SwapOptimizerConfig(), 0, []
    for group, place in inventory.stepped:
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
        pageable += 2 << (max(size.reduced for size in sizes) - 1).bit_length()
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
