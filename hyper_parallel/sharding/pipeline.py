"""The reductions that are in flight during a backward."""

import math
from collections import deque
from collections.abc import Sequence

from hyper_parallel.device.discovery import HOST
from hyper_parallel.sharding.delivery import Delivery
from hyper_parallel.sharding.param import HSDPParamV2
from hyper_parallel.sharding.param_group import HSDPParamGroup
from hyper_parallel.sharding.reduction import Reduction

ALL_REDUCES_IN_FLIGHT = 2
OVERLAPPED_SHARE = 0.45


class Pipeline:
    """After a unit's backward: wait for the last unit's reduce-scatter, issue this one's, then
    issue the last one's all-reduce. So the slow link works while the fast one and the computation
    go on, and the number of buffers in flight is bounded.
    """

    def __init__(self) -> None:
        self.delivery = Delivery()
        self.room = math.inf
        """How many more elements of gradient may appear before `make_room` is due."""
        self._scattering: deque[list[Reduction]] = deque()
        self._scattered: list[Reduction] = []
        self._all_reducing: deque[list[Reduction]] = deque()

    def push(self, groups: Sequence[HSDPParamGroup]) -> None:
        """Reduce one unit's groups."""
        plans = [(group, plan) for group in groups if (plan := group.prepare_reduce()) is not None]
        if not plans:
            return
        limit = groups[0].unit.settings.reduces_in_flight
        if limit > 1 and any(each.group in groups for unit in self._scattering for each in unit):
            limit = 1  # a group has one staging buffer
        self._wait_for_scatters(limit - 1)
        started: list[Reduction] = []
        self._scattering.append(started)
        started.extend(Reduction(group, plan, self.delivery) for group, plan in plans)
        if all(group.parallel.shards is None for group in groups):
            self._wait_for_scatters(0)  # nothing was sent, so the all-reduce need not wait its turn
        self._start_all_reduces()
        if limit == 1 and groups[0].parallel.device != HOST:
            sent = sum(plan.layout.numel * plan.layout.world for _, plan in plans)
            self.room = OVERLAPPED_SHARE * sent

    def make_room(self) -> None:
        """Free the last unit's gradients before this one's are all there, to peak below FSDP2.

        It costs overlap only on a link that is nearly full, since the link has to carry the next
        gather too during this same backward. On the CPU the peak is below FSDP2's without it.
        """
        self._wait_for_scatters(0)

    def _wait_for_scatters(self, keep: int) -> None:
        self.room = math.inf
        while len(self._scattering) > keep:
            for reduction in self._scattering[0]:
                reduction.wait_for_scatter()
            self._scattered += [r for r in self._scattering.popleft() if r.needs_all_reduce]

    def _start_all_reduces(self) -> None:
        if self._scattered:
            self._wait_for_all_reduces(ALL_REDUCES_IN_FLIGHT - 1)
            self._all_reducing.append(self._scattered)
            self._scattered = []
            for reduction in self._all_reducing[-1]:
                reduction.start_all_reduce()

    def _wait_for_all_reduces(self, keep: int) -> None:
        while len(self._all_reducing) > keep:
            for reduction in self._all_reducing[0]:
                reduction.wait_for_all_reduce()
            self._all_reducing.popleft()

    def before_direct_gradient(self, param: HSDPParamV2) -> None:
        """Let what has been delivered arrive, and keep this gradient even if no forward used it."""
        self._wait_for_scatters(0)
        self._wait_for_all_reduces(0)
        self.delivery.wait_for_host()
        self.delivery.confirm(param)

    def issue_all(self) -> None:
        """Leave nothing for `drain` but to wait."""
        if any(each.needs_all_reduce for unit in self._scattering for each in unit):
            self._wait_for_scatters(0)
        self._start_all_reduces()

    def drain(self) -> bool:
        """Returns whether the host has waited for the device."""
        self._wait_for_scatters(0)
        self._start_all_reduces()
        self._wait_for_all_reduces(0)
        return self.delivery.finish()

    def abandon(self) -> None:
        """After a failed backward: let what was sent arrive, and deliver no more."""
        units = [*self._scattering, self._scattered, *self._all_reducing]
        self._scattering, self._scattered, self._all_reducing = deque(), [], deque()
        for unit in units:
            for reduction in unit:
                reduction.abandon()
        self.delivery.wait_for_host()
        self.delivery.forget()
