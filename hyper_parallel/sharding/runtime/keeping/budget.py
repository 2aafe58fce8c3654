"""How much of a device a memory budget leaves for keeping weights.

It goes by the allocator's figures from passes that have run, not by a plan, so all that the job
allocates counts. What has not run yet, such as a larger batch, is allowed for generously, once.
"""

import functools
import logging
import weakref
from collections.abc import Sequence
from operator import attrgetter

import torch

from hyper_parallel.device import memory
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sizes import RESERVE
from hyper_parallel.text import size_text

_log = logging.getLogger("hyper_parallel")
_kept_bytes = attrgetter("kept_bytes")


class Budget:
    """What the job needs of one device besides kept weights. All its models share it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.groups: weakref.WeakSet[HSDPParamGroup] = weakref.WeakSet()
        """Those that may keep weights in it."""
        self._need = self._most_between_passes = 0
        self._most_kept = 0
        """Since the allocator's peak was restarted."""
        self._has_warned = False
        self.restart()

    @functools.cached_property
    def _available(self) -> int:
        return memory.available(self._device)

    def _kept(self) -> int:
        return sum(map(_kept_bytes, self.groups))

    def restart(self) -> None:
        """Measure afresh, because the weights that are kept have changed."""
        memory.restart_peak(self._device)
        self._most_kept = 0

    def note_pass(self) -> None:
        """Note what is kept at the end of a pass, since that is part of the allocator's peak."""
        self._most_kept = max(self._most_kept, self._kept())

    def room(self, size: int | str, own: Sequence[HSDPParamGroup], growth: float) -> int:
        """The bytes that `own` may keep during the coming forward and its backward.

        `size` is the budget in bytes, or "auto". The inputs are `growth` times the largest that
        have been measured, which is infinite if none like them has.
        """
        size = size if isinstance(size, int) else self._available
        kept, (allocated, peak) = self._kept(), memory.usage(self._device)
        self._need = max(self._need, peak - max(self._most_kept, kept))
        if self._need > size > 0 and not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"The job needs {size_text(self._need)} with no weights kept, which is more than "
                f"its memory budget of {size_text(size)}. Use a smaller batch, or offload."
            )
        now = allocated - kept
        need = self._need + max(0, now - self._most_between_passes)
        self._most_between_passes = max(self._most_between_passes, now)
        if growth > 1:  # attention's scores grow with the square of a sequence's length
            need = int(min(size, need + max(1, self._need - now) * (growth**2 - 1)))
        others = kept - sum(map(_kept_bytes, own))
        return int(size * (1 - RESERVE)) - need - others if peak else 0


@functools.cache
def budget_of(device: torch.device) -> Budget:
    return Budget(device)
