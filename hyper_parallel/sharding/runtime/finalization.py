"""`finalize_backward`: from outside any backward, reduce and reshard what earlier ones left."""

import torch

from hyper_parallel.sharding.runtime.passes import BACKWARD_FAILED, FINALIZING, IDLE
from hyper_parallel.sharding.runtime.scheduler import Scheduler, communicates
from hyper_parallel.sharding.runtime.unit import Unit, groups_of


class Finalization:
    """The reductions of one call. Making it starts them, and `wait` ends them. Collective."""

    def __init__(self, scheduler: Scheduler, root: Unit) -> None:
        self._scheduler, self.orders = scheduler, scheduler.orders
        scheduler.refuse_if_finalizing()
        if scheduler.passes.phase is not IDLE:
            raise RuntimeError("finalize_backward must be called after backward completes.")
        scheduler.passes.enter_phase(FINALIZING)
        scheduler.finalization = self._token = object()
        try:
            scheduler.between_passes()
            self._start(root.subtree())
        except BaseException:
            scheduler.passes.enter_phase(BACKWARD_FAILED)
            raise

    @communicates
    @torch.no_grad()
    def _start(self, units: list[Unit]) -> None:
        scheduler = self._scheduler
        for group in groups_of(unit for unit in units if unit.settings.reshard_after_backward):
            if group.is_gathered and scheduler.tapes.any_open:
                scheduler.expose([group])
            group.reshard()
        scheduler.tapes.drop_oldest_inputs()
        for unit in reversed(units):
            scheduler.queue.push([group for group in unit.groups if group.is_due_for_sync()])
        scheduler.queue.issue_all()

    @communicates
    @torch.no_grad()
    def wait(self) -> None:
        """Put the gradients in place."""
        scheduler, passes = self._scheduler, self._scheduler.passes
        if passes.phase is not FINALIZING or scheduler.finalization is not self._token:
            raise RuntimeError("This gradient reduction handle was invalidated by a reset.")
        passes.enter_phase(BACKWARD_FAILED)  # unless it gets to the end
        scheduler.queue.drain()
        for experts in scheduler.experts:
            experts.complete_gradients()
        scheduler.between_passes(ends_cycle=True)
        passes.enter_phase(IDLE)
