"""The record of one outermost forward, which backward walks in reverse."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hyper_parallel.sharding.param_group import HSDPParamGroup
from hyper_parallel.torch_internals.autograd import next_node_id

if TYPE_CHECKING:
    from hyper_parallel.sharding.state import HSDPStateV2


class Call:
    """One run of a unit. `entered` and `exited` are its places on the tape."""

    def __init__(
        self, unit: "HSDPStateV2", groups: Sequence[HSDPParamGroup], via_submodule: bool
    ) -> None:
        self.unit, self.groups, self.via_submodule = unit, groups, via_submodule
        self.entered = self.exited = -1
        self.nodes = range(0)
        """The numbers of the autograd nodes that it made."""
        self.hooked_node = -1
        self.is_open = False
        """Whether the running backward is inside it."""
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

    def exit_before(self, place: int, unit: "HSDPStateV2 | None" = None) -> Call | None:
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
