"""Each optimizer's latest step, so that a save can tell that it would take half of one."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from torch.optim import Optimizer

_MOST_PATTERNS = 256
"""A loop that writes at random would otherwise add one at each step."""


@dataclass
class StepRecord:
    """When a step began, and whether it may have left weights or state half updated.

    The flags stay set if an exception cuts the step short, until a load replaces what it tore.
    """

    began: int
    backward: int
    """How many backwards had begun by then."""
    tears_weights: bool
    tears_state: bool
    number: int
    """How many steps its optimizer has begun."""
    usual_writes: set[int]
    """A `_pattern` of the `writes` after each of its optimizer's earlier steps."""
    writes: Counter[int] = field(default_factory=Counter)
    """How often each `History`, by id, saw a write between its end and any optimizer's next."""

    def has_unusual_writes(self) -> bool:
        return _pattern(self.writes) not in self.usual_writes


def _pattern(writes: Counter[int]) -> int:
    return hash(frozenset(writes.items()))


class StepLog:
    """The latest step of every optimizer in the process."""

    def __init__(self) -> None:
        self.latest: weakref.WeakKeyDictionary[Optimizer, StepRecord] = weakref.WeakKeyDictionary()
        self.last_ended: StepRecord | None = None
        """The last step of any optimizer, until another begins."""
        self.clock = count()
        """Puts steps, backwards, writes, loads and saves in order."""
        self.backwards = 0
        """How many have begun, of any sharded model."""
        self.backward_began = -1
        """The clock at the start of the last one."""
        self.backward_is_open = False
        """Whether the last one is running, or was cut short."""

    def note_backward_begun(self) -> None:
        self.backwards, self.backward_is_open = self.backwards + 1, True
        self.backward_began = next(self.clock)

    def note_backward_ended(self) -> None:
        self.backward_is_open = False

    def note_begun(self, optimizer: Optimizer) -> None:
        earlier, self.last_ended = self.latest.get(optimizer), None
        number, usual = (earlier.number + 1, earlier.usual_writes) if earlier else (1, set())
        if earlier and earlier.writes and len(usual) < _MOST_PATTERNS:
            usual.add(_pattern(earlier.writes))
        now = next(self.clock)
        self.latest[optimizer] = StepRecord(now, self.backwards, True, True, number, usual)

    def note_withdrawn(self, optimizer: Optimizer, earlier: StepRecord | None) -> None:
        """Forget a step that failed before it changed anything. `earlier` is the one before it."""
        if earlier is None:
            self.latest.pop(optimizer, None)
        else:
            self.latest[optimizer] = earlier

    def note_ended(self, optimizer: Optimizer) -> None:
        if (step := self.latest.get(optimizer)) is not None:
            step.tears_weights = step.tears_state = False
            step.backward = self.backwards  # a closure's count too
            self.last_ended = step


steps = StepLog()
