"""The record of each outermost forward, and where a backward will enter it.

Note [Backward entry nodes]
A gradient need not pass through a unit's outputs: an auxiliary loss may have been left on the
module, or the outputs may hide in an object of any kind. But autograd numbers nodes as they are
made, so the nodes of a call are a known range of numbers, and the engine runs the highest first.
One pass over the graph finds that node. It costs far less than saved-tensor hooks would.

Each thread numbers its nodes for itself, so a number in the range proves nothing alone. A tape
counts as reached only if the graph has one of its marked nodes, or uses its parameters there.
"""

import bisect
import graphlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.autograd.function import BackwardCFunction

from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.containers import Conversion
from hyper_parallel.sharding.runtime.unit import Unit
from hyper_parallel.torch_internals import autograd
from hyper_parallel.torch_internals.autograd import LEAF_NODE_ID, next_node_id, node_id
from hyper_parallel.torch_internals.modules import frame_not_compiled

# Bounds on what a loop of forwards without a backward can leave behind.
_MOST_CLOSED_TAPES = 64
_MOST_TAPES_WITH_INPUTS = 16
_this_thread = threading.local()


def thread_token() -> object:
    """An object that stands for this thread. Unlike an id, no later thread is given it."""
    return vars(_this_thread).setdefault("token", object())


class Call:
    """One run of a unit. `entered` and `exited` are its places on the tape."""

    groups: Sequence[HSDPParamGroup] = ()
    entered = exited = hooked_node = -1
    nodes = range(0)
    """The numbers of the autograd nodes that it made."""
    is_passive = False
    """It is gathered by other means: as a conditional unit, or for a checkpoint's replay."""
    repeats: "Call | None" = None
    is_reentrant = False
    """It ran inside a reentrant checkpoint, whose own backward will finish its gradients."""
    conversion: Conversion | None = None
    converts_in_hook = False
    """A forward pre-hook converts its inputs, after those that the user has prepended."""
    is_compiled = False
    in_user_code = has_failed = False
    """Set where no exception can come between, so recovery can always trust them."""

    @frame_not_compiled
    def __init__(self, unit: Unit, via_submodule: bool) -> None:
        self.unit, self.via_submodule = unit, via_submodule


class Tape:
    """The calls of one outermost forward, in order, for its backward to walk in reverse.

    Each call appears twice in `events`: where it was entered and where it exited.
    """

    def __init__(self, serial: int, name: str) -> None:
        self.serial, self.name, self.thread = serial, name, thread_token()
        self.events: list[Call] = []
        self.first_call: dict[HSDPParamGroup, Call] = {}
        self.nodes = range(0)
        """Covers the nodes of all the calls that have exited."""
        self.second_order = False
        """A backward has built a graph on it, whose nodes we can neither see nor order."""

    def enter(self, call: Call) -> None:
        call.nodes = range(next_node_id(), 0)
        call.entered = len(self.events)
        self.events.append(call)
        for group in call.groups:
            self.first_call.setdefault(group, call)

    def exit(self, call: Call) -> None:
        call.exited = len(self.events)
        call.nodes = range(call.nodes.start, next_node_id())
        self.nodes = range(self.events[0].nodes.start, call.nodes.stop)
        self.events.append(call)

    def exits(self) -> Iterator[Call]:
        """The calls that have exited, the last first."""
        events = self.events
        return (events[i] for i in range(len(events) - 1, -1, -1) if events[i].exited == i)

    def exit_before(self, place: int, unit: Unit | None = None) -> Call | None:
        """The call, of `unit` if one is given, that backward opens next after `place`."""
        for index in range(place - 1, -1, -1):
            call = self.events[index]
            if call.exited == index and (unit is None or call.unit is unit):
                return call
        return None


class Ticket:
    """Calls `on_drop` when a tape's autograd graph is freed, after which no backward can come.

    The graph holds the only references to it.
    """

    _on_drop: Callable[[Tape], None] | None = None  # until it is built: an interrupt may come first

    def __init__(self, tape: Tape, on_drop: Callable[[Tape], None]) -> None:
        self.tape, self._on_drop = tape, on_drop

    def __del__(self) -> None:
        if self._on_drop is not None:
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
        self._with_inputs: deque[Tape] = deque()
        """Those whose calls hold their inputs, for a checkpoint that will run on them again."""

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def new(self, name: str) -> Tape:
        """Make the tape of a forward that is beginning."""
        thread = thread_token()
        if others := [tape.nodes.stop for tape in list(self._open) if tape.thread is not thread]:
            autograd.skip_node_ids(max(others))  # so that one backward can take them in turn
        return Tape(self.count + 1, name)

    def note_ended(self, tape: Tape) -> None:
        """Use up the tape's serial if it recorded a call. Groups may remember a failed one's."""
        self.count += bool(tape.events)

    def open(self, tape: Tape, *, holds_inputs: bool, is_micro_batch: bool) -> None:
        """Keep the tape of a finished forward until its backward has come, or cannot."""
        self._open[tape] = None
        self.last = tape
        if holds_inputs:
            self._with_inputs.append(tape)
            if not is_micro_batch:  # a pipeline may have any number outstanding
                self.drop_oldest_inputs()

    def drop_oldest_inputs(self) -> None:
        while len(self._with_inputs) > _MOST_TAPES_WITH_INPUTS:
            self._drop_inputs(self._with_inputs[0])

    def _drop_inputs(self, tape: Tape) -> None:
        self._with_inputs.remove(tape)
        for call in tape.events:
            call.conversion = None

    def close(self, tape: Tape) -> None:
        """Note that no backward is expected through the tape's outputs, and drop its inputs."""
        if tape in self._open:
            del self._open[tape]
            self._closed.append(tape)
        if tape in self._with_inputs:
            self._drop_inputs(tape)

    def in_reach(self) -> list[Tape]:
        """The tapes that a backward could still enter."""
        return [*self._open, *self._closed]


class Graph:
    """The nodes of a backward that is about to start. See Note [Backward entry nodes]."""

    def __init__(self, roots: Sequence[Any]) -> None:
        """`roots` are tensors or gradient edges."""
        starts = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots)
        found = self._found = [node for node in starts if node is not None]
        seen = {None, *found}
        for node in found:
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    found.append(earlier)
        self._is_renumbered = False
        self._index()

    def _index(self) -> None:
        self._nodes = dict(zip(map(node_id, self._found), self._found, strict=True))
        self._numbers = sorted(self._nodes)

    def leaves(self) -> dict[int, Any]:
        """The node of each leaf, by the tensor's id."""
        return {id(node.variable): node for node in self._found if hasattr(node, "variable")}

    def groups_used_outside(
        self, groups: Iterable[HSDPParamGroup], tapes: Sequence[Tape]
    ) -> list[HSDPParamGroup]:
        """The groups whose unsharded parameters the graph uses outside their calls, sorted."""
        owners = {id(t): group for group in groups for t in group.registration.unsharded}
        spans: dict[HSDPParamGroup, list[range]] = defaultdict(list)
        for call in (call for tape in tapes for call in tape.events):
            for group in call.groups:
                stop = call.nodes.stop if call.exited >= 0 else LEAF_NODE_ID
                spans[group].append(range(call.nodes.start, stop))
        used = set()
        for node in self._found:
            for edge, _ in node.next_functions:
                owner = owners.get(id(getattr(edge, "variable", None)))
                if owner is not None and not any(node_id(node) in span for span in spans[owner]):
                    used.add(owner)
        return sorted(used, key=lambda group: (group.label.serial, group.params[0].name))

    def _highest_in(self, span: range) -> int | None:
        """The highest number of a node in `span`, which is the first that the engine will run."""
        numbers = self._numbers
        index = bisect.bisect_left(numbers, span.stop)
        return numbers[index - 1] if index and numbers[index - 1] in span else None

    def tapes_reached(self, tapes: Sequence[Tape]) -> list[Tape]:
        """Those of `tapes` that this backward will enter."""
        candidates = [tape for tape in tapes if self._highest_in(tape.nodes) is not None]
        reached = [tape for tape in candidates if self._has_mark_of(tape)]
        for tape in sorted(set(candidates).difference(reached), key=lambda tape: -tape.serial):
            claimed = [other.nodes for other in reached if other.thread is not tape.thread]
            if any(self._enters(tape, call, claimed) for call in tape.exits()):
                reached.append(tape)
        if not self._is_renumbered and any(tape.thread is not thread_token() for tape in reached):
            self._number_in_order()
        return reached

    def _has_mark_of(self, tape: Tape) -> bool:
        """Whether the graph has a node that one of the tape's calls hooked."""
        nodes = (self._nodes.get(call.hooked_node) for call in tape.exits())
        return any(node is not None and tape in node.metadata for node in nodes)

    def _enters(self, tape: Tape, call: Call, claimed: Sequence[range]) -> bool:
        """Whether the nodes in the call's range are its own, and not another thread's."""
        start, stop = (
            bisect.bisect_left(self._numbers, n) for n in (call.nodes.start, call.nodes.stop)
        )
        numbers = [n for n in self._numbers[start:stop] if not any(n in each for each in claimed)]
        unsharded = (t for group in call.groups for t in group.registration.unsharded)
        trainable = {id(tensor) for tensor in unsharded if tensor.requires_grad}
        if not trainable:
            return bool(numbers) and tape.thread is thread_token()
        edges = (edge for number in numbers for edge, _ in self._nodes[number].next_functions)
        return any(id(getattr(edge, "variable", None)) in trainable for edge in edges)

    def _number_in_order(self) -> None:
        """Renumber the nodes so that each is above its inputs, as another thread's may not be."""
        inputs = {
            node: [
                e for e, _ in node.next_functions if e is not None and node_id(e) != LEAF_NODE_ID
            ]
            for node in self._found
        }
        for node in graphlib.TopologicalSorter(inputs).static_order():
            if inputs[node] and node_id(node) <= (highest := max(map(node_id, inputs[node]))):
                autograd.set_node_id(node, highest + 1)
        self._is_renumbered = True
        self._index()

    def entry_nodes(self, tape: Tape) -> Iterator[tuple[int, Any]]:
        """Each exit on `tape` that is entered by a node with no hook yet, and that node."""
        for call in tape.exits():
            if (last := self._highest_in(call.nodes)) is None:
                continue
            if self._is_renumbered:  # then two nodes may share a number
                yield from ((call.exited, node) for node in self._found if node_id(node) == last)
            elif last != call.hooked_node:
                yield call.exited, self._nodes[last]

    def nodes_after_calls(self, tape: Tape) -> Iterator[tuple[int, Any]]:
        """Each entry on `tape`, and the first node to run once that call's backward is over."""
        for call in tape.exits():
            last = self._highest_in(range(tape.nodes.start, call.nodes.start))
            if (
                call.is_reentrant
                and last is not None
                and isinstance(self._nodes[last], BackwardCFunction)
            ):
                # That is the checkpoint's own node, inside which the call's backward is to come.
                last = self._highest_in(range(tape.nodes.start, last))
            if last is not None:
                yield call.entered, self._nodes[last]
