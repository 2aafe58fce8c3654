"""Forwards of which ranks run unequal numbers.

Note [Joining]
Inside `hp.join` nothing is agreed in advance. Before each gather, the ranks exchange the group that
each wants, and then all take part in the gathers of all those groups, in one order. A rank that has
finished goes on serving until no rank wants anything.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.sharding.group.param_group import HSDPParamGroup

_FINISHED = -1


class Join:
    """The groups of one outermost `hp.join` block, and the turns in which they are gathered."""

    def __init__(self, mesh_info: MeshInfo) -> None:
        """`mesh_info` has all the ranks that take part."""
        self._mesh_info = mesh_info
        self._groups: list[HSDPParamGroup] = []

    def add(self, groups: Iterable[HSDPParamGroup]) -> None:
        """Have these groups take turns to gather, until `finish`."""
        for group in groups:
            if group.arbiter is None:
                self._groups.append(group)
                group.begin_join(self._take_turns)
        self._suspend(True)

    def _suspend(self, is_suspended: bool) -> None:
        """Stop, or resume, checking that the ranks of these meshes act in one order."""
        for mesh_info in (self._mesh_info, *(group.mesh_info for group in self._groups)):
            mesh_info.order.suspend(is_suspended)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, ranks act together again, as they must to enter a nested block."""
        self._suspend(False)
        try:
            yield
        finally:
            self._suspend(True)

    def _take_turns(self, group: HSDPParamGroup | None, gather: Callable[[], None] | None) -> bool:
        """Run one round of the gathers that any rank wants, and return whether there were any.

        This rank wants `group`, and calls `gather` at its turn. It serves the others.
        """
        mine = _FINISHED if group is None else self._groups.index(group)
        wanted = sorted(set(self._mesh_info.order.exchange(mine)) - {_FINISHED})
        for index in wanted:
            if gather is not None and index == mine:
                gather()
            else:
                self._groups[index].serve_gather()
        return bool(wanted)

    def finish(self) -> None:
        """Serve the other ranks, and then leave the same groups gathered on all."""
        try:
            while self._take_turns(None, None):
                pass
            for group in self._groups:
                group.show_shards()  # as a forward has, on some ranks
            states = [group.summary() for group in self._groups]
            bounds = self._mesh_info.ranks.max([*states, *(-state for state in states)])
            for group, highest, negated_lowest in zip(
                self._groups, bounds, bounds[len(states) :], strict=False
            ):
                if highest != -negated_lowest:
                    group.reshard()
        finally:
            for group in self._groups:
                group.arbiter = None
            self._suspend(False)
