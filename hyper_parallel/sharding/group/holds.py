"""Why a group stays gathered, what each reason asks for, and what outlives them all.

To add a reason: give it a place in `Reason`, list it in the sets below if they apply, and call the
group's `keep` and `release` where it begins and ends.
"""

from collections.abc import Collection
from enum import IntEnum, auto


class Reason(IntEnum):
    """Each keeps the gathered values. Where one holder gives two, the later one here counts."""

    POSSIBLE_BACKWARD = auto()
    """A backward that may never come: its graph seems gone, or another backward has built it."""
    BACKWARD = auto()
    """The backward of a forward that did not reshard."""
    NEXT_FORWARD = auto()
    """The user's `prefetch()` or `set_reshard_after_backward(False)`."""
    UNSHARD = auto()
    """The user's `unshard()`."""
    RUNNING = auto()
    """A call of a unit, forwards or backwards. Only this one cannot be overridden."""


# Looking a member up on its enum is slow, and these are asked many times for each unit.
POSSIBLE_BACKWARD, BACKWARD, NEXT_FORWARD, UNSHARD, RUNNING = Reason
USER = "the user"
"""The holder of what the user has asked for. Other holders are calls, and the serials of tapes."""

_REUSED_BY_LATER_FORWARDS = frozenset({NEXT_FORWARD, UNSHARD, RUNNING})
_REGISTERED_ON_MODULES = frozenset({UNSHARD, RUNNING})


class Holds(dict[object, Reason]):
    """The reason that each holder has given. While there is none, the values may be freed."""

    budgeted_on = 0
    """Over how many ranks the budget keeps them then: 1 is whole, and 0 not at all."""
    until_backward = False
    """Whether they stay whole then in any case, until a backward has used them."""

    @property
    def kept_on(self) -> int:
        """Over how many ranks they outlive their use. See Note [Keeping weights]."""
        return 1 if self.until_backward else self.budgeted_on

    @property
    def is_running(self) -> bool:
        return RUNNING in self.values()

    @property
    def allow_reuse(self) -> bool:
        """Whether a forward may use values that were gathered for an earlier one."""
        return not _REUSED_BY_LATER_FORWARDS.isdisjoint(self.values())

    @property
    def show_unsharded(self) -> bool:
        """Whether the modules must hold the unsharded parameters, and not the shards."""
        return not _REGISTERED_ON_MODULES.isdisjoint(self.values())

    def override(self) -> None:
        """Drop every hold but those of running calls."""
        for holder, reason in list(self.items()):
            if reason is not RUNNING:
                del self[holder]

    def drop_calls_except(self, running: Collection[object]) -> None:
        for holder, reason in list(self.items()):
            if reason is RUNNING and holder not in running:
                del self[holder]
