"""The second half of a backward that a pipeline schedule has split.

The stage starts the engine once for each weight, in the middle of a graph that the first half has
walked already, and assigns the results. No cursor could follow that, so the stage stays gathered
throughout, as the schedules intend, and its gradients are taken at the end.
"""

from collections.abc import Collection, Iterable, Sequence

from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.containers import Conversion
from hyper_parallel.sharding.runtime.backward import Backward
from hyper_parallel.sharding.runtime.reduction import ReduceQueue
from hyper_parallel.sharding.runtime.tape import Call, Tape, Tapes
from hyper_parallel.sharding.runtime.unit import Unit


class WeightBackward(Backward):
    def __init__(
        self,
        forward_id: int,
        tapes: Tapes,
        queue: ReduceQueue,
        units: Collection[Unit],
        groups: Sequence[HSDPParamGroup],
        conversions: Sequence[Conversion],
    ) -> None:
        """`conversions` are the forward's, for checkpoints that run again on its inputs."""
        super().__init__(forward_id, tapes, queue, units, (), reduces=True)
        self._groups, self._conversions, self._thread = groups, conversions, None

    def begin(self) -> None:
        self._unshard(self._groups)
        for group in self._groups:
            group.residency.enter(self)
        for unit in self._units:
            unit.enter(self, backward=True)
        for conversion in self._conversions:
            conversion.swap(back=False)

    def outermost_units(self) -> Iterable[Unit]:
        return self._units

    def reach(self, tape: Tape, place: int) -> None:
        """The first half's hooks are still on the graph."""

    def replay(self, unit: Unit) -> Call:
        return Call(unit, via_submodule=False)  # with no groups, since all are gathered

    def restore_inputs(self) -> None:
        for conversion in reversed(self._conversions):
            conversion.swap(back=True)

    def finish(self) -> None:
        self.restore_inputs()
        for unit in self._units:
            unit.leave(self)
        for group in self._groups:
            group.residency.leave(self)
            group.residency.end_backward(self._tapes.count, retains_graph=True)
        self._postponed.update(dict.fromkeys(self._groups))
        super().finish()
