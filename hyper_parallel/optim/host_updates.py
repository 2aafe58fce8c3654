"""One step's updates of offloaded shards: a job for each unit. See Note [Guarded tensors]."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.device.discovery import HOST
from hyper_parallel.optim.adamw_plan import Launch, Operands
from hyper_parallel.optim.deferred import Jobs, guard, guard_of, is_private, jobs_on, release
from hyper_parallel.optim.host_scaling import Scaling
from hyper_parallel.optim.offloaded import Owner, gradients_are_private, owners_by_id
from hyper_parallel.optim.state import local_gradients
from hyper_parallel.torch_internals.optim import gradients

Kernel = Callable[[dict[str, Any], Launch], None]


class _Call(NamedTuple):
    kernel: Kernel
    options: dict[str, Any]
    launch: Launch


def _call_each(calls: Sequence[_Call], divisor: Tensor | None) -> None:
    for kernel, options, launch in calls:
        kernel(options if divisor is None else {**options, "grad_scale": divisor}, launch)


def _as_of_now(value: Any) -> Any:
    """A scheduler changes a tensor `lr` in place."""
    if isinstance(value, tuple | list):
        return list(map(_as_of_now, value))
    return value.detach().to(HOST, copy=True) if isinstance(value, Tensor) else value


class HostUpdates:
    """Make it before the step takes hold of any local tensor, which would look like the user's."""

    def __init__(self, optimizer: Optimizer, moments: Sequence[str], overlap: bool) -> None:
        self._owners = owners_by_id()
        self._deferred = self._private_owners(optimizer, moments) if overlap else set()
        self._calls: dict[Owner, list[_Call]] = defaultdict(list)
        self._tensors: dict[Owner, list[Any]] = defaultdict(list)
        self._grads: dict[Owner, list[Any]] = defaultdict(list)
        self._jobs = Jobs()

    def _private_owners(self, optimizer: Optimizer, moments: Sequence[str]) -> set[Owner]:
        """A step waits for the others, whose memory the user can reach past a guard."""
        by_owner = defaultdict(list)
        for param in chain.from_iterable(group["params"] for group in optimizer.param_groups):
            if (owner := self._owners.get(id(param))) is not None:
                by_owner[owner].append(param)
        states = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        private = set()
        for owner, params in by_owner.items():
            grads = [grad for grad in gradients(params) if grad is not None]
            values = (states.get(id(param), {}).get(key) for param in params for key in moments)
            held = [value for value in values if value is not None]
            if (
                all(isinstance(each, DTensor) for each in (*grads, *held))
                and owner.shards_are_private()
                and gradients_are_private(owner, grads)
                and is_private(held)
            ):
                private.add(owner)
        return private

    def local_gradients(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        """It does not wait for clipping's job, since the update will come after that."""
        guards = list(map(guard_of, grads))
        rest = [index for index, found in enumerate(guards) if found is None]
        others = iter(local_gradients([params[i] for i in rest], [grads[i] for i in rest]))
        return [next(others) if found is None else found.local for found in guards]

    def take(
        self, kernel: Kernel, options: dict[str, Any], launch: Launch, operands: Operands
    ) -> None:
        """Keep the offloaded runs of `launch` for `start`, and step the others now."""
        places = defaultdict(list)
        for place, run in enumerate(launch.runs):
            places[self._owners.get(id(operands.params[run.members[0]]))].append(place)
        later: dict[str, Any] = {}
        for owner, own in places.items():
            # `data` has a version counter of its own. Another thread must not move the shard's,
            # since ranks decide by it whether to gather.
            columns = [[column[place].data for place in own] for column in launch.columns]
            runs = [launch.runs[place] for place in own]
            part = Launch(launch.direct, columns, [launch.counts[place] for place in own], runs)
            if owner is None:
                kernel(options, part)
                continue
            later = later or {k: _as_of_now(v) for k, v in options.items() if k != "params"}
            self._calls[owner].append(_Call(kernel, later, part))
            members = [index for run in runs for index in run.members]
            params = [operands.params[index] for index in members]
            moments = (operands.states[index][key] for index in members for key in operands.keys)
            self._tensors[owner] += [*params, *gradients(params), *moments]
            self._grads[owner] += gradients(params)

    def start(self) -> None:
        waited_for: list[DTensor] = []
        for owner, calls in self._calls.items():
            tensors = [each for each in self._tensors[owner] if isinstance(each, DTensor)]
            folds = all(c.launch.direct and c.options["grad_scale"] is None for c in calls)
            divisor = Scaling.take_over(self._grads.pop(owner)) if folds else None
            job = self._jobs.add(functools.partial(_call_each, calls, divisor), jobs_on(tensors))
            for tensor in tensors:
                guard(tensor, job)
            waited_for += () if owner in self._deferred else tensors
        self._owners, self._deferred, self._calls, self._tensors = {}, set(), {}, {}
        self._grads = {}
        self._jobs.start()
        for tensor in waited_for:
            release(tensor)

    def wait(self) -> None:
        self._jobs.wait()
