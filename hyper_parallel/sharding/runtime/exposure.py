"""Unsharded parameters that the user may have computed with where no tape tells of it.

That happens after `unshard()`, for one. A backward through such a use can need them at any point.
"""

import weakref
from collections.abc import Sequence

from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.runtime.backward import Backward
from hyper_parallel.sharding.runtime.tape import Graph, Tape


class Exposure:
    """The groups of one module tree that have been exposed since its last backward."""

    def __init__(self) -> None:
        self.groups: weakref.WeakSet[HSDPParamGroup] = weakref.WeakSet()
        self._held: list[HSDPParamGroup] = []

    def hold(self, graph: Graph, tapes: Sequence[Tape], forward_id: int) -> None:
        """Gather those that `graph` uses outside their calls, for the whole of its backward."""
        groups = graph.groups_used_outside(self.groups, tapes)
        self._held += groups
        for group in groups:
            group.request(forward_id, for_backward=True)
            group.acquire(self)

    def release(self, backward: Backward) -> None:
        """Leave the groups that were held to `backward`, which is ending."""
        backward.adopt(self._held)
        for group in self._held:
            group.release(self)
        self._held = []
