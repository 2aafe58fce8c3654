"""Hands AdamW's launches on offloaded shards to the host's worker."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hyper_parallel.device.discovery import HOST
from hyper_parallel.host.guards import guard_of
from hyper_parallel.host.updates import HostUpdates
from hyper_parallel.optim.adamw_plan import KernelCall, Operands
from hyper_parallel.optim.state import local_gradients

Kernel = Callable[[dict[str, Any], KernelCall], None]


def guarded_local_gradients(params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """As `local_gradients`, with no wait for clipping's job: the update will come after that."""
    guards = list(map(guard_of, grads))
    free = [index for index, found in enumerate(guards) if found is None]
    others = iter(local_gradients([params[i] for i in free], [grads[i] for i in free]))
    return [next(others) if found is None else found.local for found in guards]


def _as_of_now(value: Any) -> Any:
    """A copy of an option, since a scheduler changes a tensor `lr` in place."""
    if isinstance(value, tuple | list):
        return list(map(_as_of_now, value))
    return value.detach().to(HOST, copy=True) if isinstance(value, Tensor) else value


def _update(
    kernel: Kernel, options: dict[str, Any], part: KernelCall, divisor: Tensor | None
) -> None:
    """Run `kernel` on the worker, dividing the gradients by clipping's `divisor` if any."""
    kernel(options if divisor is None else {**options, "grad_scale": divisor}, part)


def defer_offloaded(
    updates: HostUpdates,
    kernel: Kernel,
    options: dict[str, Any],
    call: KernelCall,
    operands: Operands,
) -> None:
    """Add the offloaded runs of `call` to `updates`, and step the others now."""
    places = defaultdict(list)
    for place, run in enumerate(call.runs):
        places[updates.group_of(operands.params[run.members[0]])].append(place)
    later: dict[str, Any] = {}
    for group, own in places.items():
        # `data` has a version counter of its own. Another thread must not move the shard's,
        # since ranks decide by it whether to gather.
        columns = [[column[place].data for place in own] for column in call.columns]
        runs = [call.runs[place] for place in own]
        part = KernelCall(call.direct, columns, [call.counts[place] for place in own], runs)
        if group is None:
            kernel(options, part)
            continue
        later = later or {k: _as_of_now(v) for k, v in options.items() if k != "params"}
        members = [index for run in runs for index in run.members]
        updates.add(
            group,
            functools.partial(_update, kernel, later, part),
            [operands.params[index] for index in members],
            [operands.states[index][key] for index in members for key in operands.keys],
            can_divide=call.direct and later["grad_scale"] is None,
        )
