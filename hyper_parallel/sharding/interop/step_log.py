"""Each optimizer's latest step, so that a save can tell that it would take half of one."""

import weakref
from dataclasses import dataclass
from itertools import count

from torch.optim import Optimizer


@dataclass
class StepRecord:
    """When a step began, and whether it may have left weights or state half updated.

    The flags stay set if an exception cuts the step short, until a load replaces what it tore.
    """

    began: int
    tears_weights: bool
    tears_state: bool


class StepLog:
    """The latest step of every optimizer in the process."""

    def __init__(self) -> None:
        self.latest: weakref.WeakKeyDictionary[Optimizer, StepRecord] = weakref.WeakKeyDictionary()
        self.clock = count()
        """Puts steps, loads and saves in order."""

    def note_begun(self, optimizer: Optimizer, *, may_tear: bool) -> None:
        self.latest[optimizer] = StepRecord(next(self.clock), may_tear, may_tear)

    def note_ended(self, optimizer: Optimizer) -> None:
        if (step := self.latest.get(optimizer)) is not None:
            step.tears_weights = step.tears_state = False


steps = StepLog()
