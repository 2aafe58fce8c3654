"""One optimizer step's updates of offloaded shards: a job for each group of parameters."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.host.groups import OffloadedGroup, gradients_are_private, groups_by_param_id
from hyper_parallel.host.guards import guard, is_private, jobs_on, release
from hyper_parallel.host.jobs import JobBatch
from hyper_parallel.host.scaling import Scaling
from hyper_parallel.torch_internals.optim import gradients

Update = Callable[[Tensor | None], None]
"""Updates some shards. If it is given a number, it first divides their gradients by that."""


@dataclass
class _GroupUpdate:
    updates: list[Update] = field(default_factory=list)
    touched: list[Any] = field(default_factory=list)
    grads: list[Any] = field(default_factory=list)
    can_divide: bool = True


def _run_each(updates: Sequence[Update], divisor: Tensor | None) -> None:
    for update in updates:
        update(divisor)


class HostUpdates:
    """Collects a step's updates, and runs them on the worker. See Note [Guarded tensors].

    Make it before the step takes hold of any local tensor, which would look like the user's.

    Args:
        optimizer: The one that steps.
        moments: The keys of its state that the updates write to.
        overlap: Whether `start` may return before the updates are done.
    """

    def __init__(self, optimizer: Optimizer, moments: Sequence[str], overlap: bool) -> None:
        self._groups = groups_by_param_id()
        self._deferred = self._private_groups(optimizer, moments) if overlap else set()
        self._added: dict[OffloadedGroup, _GroupUpdate] = defaultdict(_GroupUpdate)
        self._batch = JobBatch()

    def group_of(self, param: Tensor) -> OffloadedGroup | None:
        """The group of an offloaded shard, or `None` for any other parameter."""
        return self._groups.get(id(param))

    def _private_groups(self, optimizer: Optimizer, moments: Sequence[str]) -> set[OffloadedGroup]:
        """The groups whose memory the user cannot reach past a guard. A step waits for the rest."""
        by_group = defaultdict(list)
        for param in chain.from_iterable(each["params"] for each in optimizer.param_groups):
            if (group := self.group_of(param)) is not None:
                by_group[group].append(param)
        states = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        private = set()
        for group, params in by_group.items():
            grads = [grad for grad in gradients(params) if grad is not None]
            values = (states.get(id(param), {}).get(key) for param in params for key in moments)
            held = [value for value in values if value is not None]
            if (
                all(isinstance(each, DTensor) for each in (*grads, *held))
                and group.shards_are_private()
                and gradients_are_private(group, grads)
                and is_private(held)
            ):
                private.add(group)
        return private

    def add(
        self,
        group: OffloadedGroup,
        update: Update,
        params: Sequence[Tensor],
        moments: Iterable[Tensor],
        *,
        can_divide: bool,
    ) -> None:
        """Keep `update` for `start`. It may write to `params`, their gradients and `moments`.

        Unless it `can_divide`, it is given no divisor, and clipping scales in a pass of its own.
        """
        added, grads = self._added[group], gradients(params)
        added.updates.append(update)
        added.touched += [*params, *grads, *moments]
        added.grads += grads
        added.can_divide &= can_divide

    def start(self) -> None:
        """Guard all that the updates touch, start them, and wait for those that cannot overlap."""
        waited_for: list[DTensor] = []
        for group, added in self._added.items():
            tensors = [each for each in added.touched if isinstance(each, DTensor)]
            divisor = Scaling.take_over(added.grads) if added.can_divide else None
            action = functools.partial(_run_each, added.updates, divisor)
            job = self._batch.add(action, jobs_on(tensors))
            for tensor in tensors:
                guard(tensor, job)
            waited_for += () if group in self._deferred else tensors
        self._groups, self._deferred, self._added = {}, set(), {}
        self._batch.start()
        for tensor in waited_for:
            release(tensor)

    def wait(self) -> None:
        """Block until all the updates are done, and raise the error of one that failed."""
        self._batch.wait()
