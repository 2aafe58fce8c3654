"""The second half of a backward that a pipeline schedule has split.

The stage starts the engine once for each weight, in the middle of a graph that the first half has
walked already, and assigns the results. No cursor could follow that, so the stage stays gathered
throughout, as the schedules intend, and its gradients are taken at the end.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.containers import Conversion
from hyper_parallel.sharding.params.step_log import steps
from hyper_parallel.sharding.runtime.backward import Backward
from hyper_parallel.sharding.runtime.scheduler import Scheduler, communicates
from hyper_parallel.sharding.runtime.tape import Call, Tape
from hyper_parallel.sharding.runtime.unit import Unit


class WeightBackward(Backward):
    """The weight gradients of `groups`, for one micro-batch."""

    follows_tapes = False

    def __init__(
        self,
        scheduler: Scheduler,
        groups: Sequence[HSDPParamGroup],
        conversions: Sequence[Conversion],
    ) -> None:
        """`conversions` are the forward's, for checkpoints that run again on its inputs."""
        parts = scheduler.tapes, scheduler.queue, scheduler.units
        super().__init__(scheduler.forward_id, *parts, (), reduces=True)
        self._scheduler, self.orders = scheduler, scheduler.orders
        self._groups, self._conversions, self._thread = groups, conversions, None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the caller computes and assigns the gradients of the unsharded parameters."""
        self._scheduler.recovered().refuse_if_finalizing()
        try:
            with torch.autograd.set_multithreading_enabled(False):
                self._start()
                yield
            self._scheduler.finish_backward()
        except BaseException:
            self._restore_inputs()
            self._scheduler.passes.interrupt(self)
            raise

    @communicates
    def _start(self) -> None:
        self._scheduler.between_passes()
        self._scheduler.passes.begin_backward(self, end=self)
        self._acquire(self._groups, self)
        for unit in self._units:
            unit.enter(self, backward=True)
        for conversion in self._conversions:
            conversion.swap(back=False)

    def outermost_units(self) -> Iterable[Unit]:
        return self._units

    def reach(self, tape: Tape, place: int) -> None:
        """Do nothing: the first half's hooks are still on the graph."""

    def replay(self, call: Call) -> bool:
        call.is_passive = True  # with no groups, since all are gathered
        return True

    def _restore_inputs(self) -> None:
        for conversion in reversed(self._conversions):
            conversion.swap(back=True)

    def finish(self) -> None:
        self._restore_inputs()
        for unit in self._units:
            unit.leave(self)
        for group in self._groups:
            group.release(self)
            group.end_backward()
        self._postponed.update(dict.fromkeys(self._groups))
        super().finish()
        steps.note_backward_ended()
