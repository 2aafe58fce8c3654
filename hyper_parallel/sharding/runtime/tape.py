"""The record of each outermost forward, and where a backward will enter it.

Note [Backward entry nodes]
A gradient need not pass through a unit's outputs: an auxiliary loss may have been left on the
module, or the outputs may hide in an object of any kind. But autograd numbers nodes as they are
made, so the nodes of a call are a known range of numbers, and the engine runs the highest first.
One pass over the graph finds that node. It costs far less than saved-tensor hooks would.
"""

import bisect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.runtime.unit import Unit
from hyper_parallel.torch_internals.autograd import next_node_id, node_id

# Bounds on what a loop of forwards without a backward can leave behind.
_MOST_RECENT_TAPES = 256
_MOST_CLOSED_TAPES = 64


class Call:
    """One run of a unit. `entered` and `exited` are its places on the tape."""

    def __init__(self, unit: Unit, via_submodule: bool) -> None:
        self.unit, self.groups, self.via_submodule = unit, unit.groups_to_gather(), via_submodule
        self.entered = self.exited = -1
        self.nodes = range(0)
        """The numbers of the autograd nodes that it made."""
        self.hooked_node = -1
        self.is_passive = False
        """It is gathered by other means: as a conditional unit, or for a checkpoint's replay."""


class Tape:
    """Each call appears twice in `events`: where it was entered and where it exited."""

    def __init__(self, serial: int, name: str) -> None:
        self.serial, self.name = serial, name
        self.events: list[Call] = []
        self.first_call: dict[HSDPParamGroup, Call] = {}
        self.second_order = False
        """A backward has built a graph on it, whose nodes we can neither see nor order."""

    def enter(self, call: Call) -> None:
        call.entered = len(self.events)
        call.nodes = range(next_node_id(), 0)
        self.events.append(call)
        for group in call.groups:
            self.first_call.setdefault(group, call)

    def exit(self, call: Call) -> None:
        call.exited = len(self.events)
        call.nodes = range(call.nodes.start, next_node_id())
        self.events.append(call)

    def nodes(self) -> range:
        """Covers the nodes of all the calls that have exited."""
        last = self.exit_before(len(self.events))
        return range(self.events[0].nodes.start, last.nodes.stop) if last else range(0)

    def exit_before(self, place: int, unit: Unit | None = None) -> Call | None:
        """The call, of `unit` if one is given, that backward opens next after `place`."""
        for index in range(place - 1, -1, -1):
            call = self.events[index]
            if call.exited == index and (unit is None or call.unit is unit):
                return call
        return None


class Ticket:
    """What the autograd graph holds of a tape. When the last goes, no backward can come."""

    def __init__(self, tape: Tape, on_drop: Callable[[Tape], None]) -> None:
        self.tape, self._on_drop = tape, on_drop

    def __del__(self) -> None:
        self._on_drop(self.tape)


class Tapes:
    """Owns the tapes of one module tree."""

    def __init__(self) -> None:
        self.count = 0
        self.last: Tape | None = None
        self._open: dict[Tape, None] = {}
        """Those whose backward can still come."""
        self._closed: deque[Tape] = deque(maxlen=_MOST_CLOSED_TAPES)
        """Their outputs are used or gone, but a loss left on a module may still lead into them."""
        self._since_reduction: deque[Tape] = deque(maxlen=_MOST_RECENT_TAPES)
        self._walked_last_time: dict[int, int] = {}
        """By the number of forwards before a backward, how many of them it walked."""

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def new(self, name: str) -> Tape:
        return Tape(self.count + 1, name)

    def note_ended(self, tape: Tape) -> None:
        """Even a failed forward uses up its serial, which groups may remember."""
        self.count += bool(tape.events)

    def open(self, tape: Tape) -> None:
        self._since_reduction.append(tape)
        self._open[tape] = None
        self.last = tape

    def close(self, tape: Tape) -> None:
        if tape in self._open:
            del self._open[tape]
            self._closed.append(tape)

    def in_reach(self) -> list[Tape]:
        return [*self._open, *self._closed]

    def expected(self) -> list[Tape]:
        """Those that the next backward will probably walk."""
        recent = self._since_reduction
        return list(recent)[-self._walked_last_time.get(len(recent), 1) :]

    def note_reduced(self, walked: Sequence[Tape]) -> None:
        recent = self._since_reduction
        self._walked_last_time[len(recent)] = max(sum(tape in walked for tape in recent), 1)
        recent.clear()

    def forget_recent(self) -> None:
        self._since_reduction.clear()


class Graph:
    """The nodes of a backward that is about to start. See Note [Backward entry nodes]."""

    def __init__(self, roots: Sequence[Any]) -> None:
        """`roots` are tensors or gradient edges."""
        starts = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots)
        found = [node for node in starts if node is not None]
        seen = {None, *found}
        for node in found:
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    found.append(earlier)
        self._nodes = dict(zip(map(node_id, found), found, strict=True))
        self._numbers = sorted(self._nodes)

    def _highest_in(self, span: range) -> int | None:
        numbers = self._numbers
        index = bisect.bisect_left(numbers, span.stop)
        return numbers[index - 1] if index and numbers[index - 1] in span else None

    def entry_nodes(self, tape: Tape) -> Iterator[tuple[int, Any]]:
        """Each exit on `tape` that is entered by a node with no hook yet, and that node."""
        if self._highest_in(tape.nodes()) is None:
            return
        for place, call in enumerate(tape.events):
            last = self._highest_in(call.nodes) if call.exited == place else None
            if last is not None and last != call.hooked_node:
                yield place, self._nodes[last]
