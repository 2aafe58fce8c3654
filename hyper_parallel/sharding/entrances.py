"""Finds where a backward will enter each unit, by whichever path.

A gradient need not pass through a unit's outputs: an auxiliary loss may have been left on the
module, or the outputs may hide in an object of any kind. But nodes are numbered as they are made,
so the nodes of a call are a known range of numbers, and the engine runs the highest first. One pass
over the graph finds that node. It costs far less than saved-tensor hooks would.
"""

import bisect
import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hyper_parallel.torch_internals import autograd

if TYPE_CHECKING:
    from hyper_parallel.sharding.scheduler import Scheduler

SCHEDULERS: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()
"""Those that have recorded a forward."""


def _nodes_by_number(roots: Sequence[Any]) -> dict[int, Any]:
    starts = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots)
    found = [node for node in starts if node is not None]
    seen = {None, *found}
    for node in found:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return {autograd.node_id(node): node for node in found}


def hook_entrances(roots: Sequence[Any], builds_graph: bool) -> bool:
    """Call before the engine starts from `roots`, which are tensors or gradient edges.

    Returns whether the backward may enter a unit.
    """
    tapes = [(each, tape) for each in SCHEDULERS for tape in each.tapes_in_reach(builds_graph)]
    if not tapes:
        return False
    nodes = _nodes_by_number(roots)
    numbers = sorted(nodes)

    def highest_in(span: range) -> int | None:
        index = bisect.bisect_left(numbers, span.stop)
        return numbers[index - 1] if index and numbers[index - 1] in span else None

    for scheduler, tape in tapes:
        if highest_in(tape.nodes()) is None:
            continue
        for place, call in enumerate(tape.events):
            last = highest_in(call.nodes) if call.exited == place else None
            if last is not None and last != call.hooked_node:
                hook = functools.partial(scheduler.entrance_reached, tape, place)
                nodes[last].register_prehook(hook)
    return True
