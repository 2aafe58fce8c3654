"""Work on offloaded tensors that the worker thread finishes after its call has returned.

Note [Guarded tensors]
Every use of a DTensor's values, by torch, by this library or by the user, asks for its local
tensor. A guarded DTensor has a class in which that first waits for its job, and then takes the
guard off. So nothing can see the values early, and a guard that is still on proves that nothing has
touched them. A tensor that was taken from it earlier would bypass the guard: see `is_private`.
"""

import copy
import functools
import os
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.worker import on_host_after
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.tensors import base_of, tensors_on


class Jobs:
    """Those of one call. They run in the order given, but one that is asked for goes first."""

    def __init__(self) -> None:
        self._all: list[Job] = []
        self._unstarted: deque[Job] = deque()
        self.has_failed = False
        self._error: BaseException | None = None

    def add(self, action: Callable[[], None], after: Sequence["Job"] = ()) -> "Job":
        self._all.append(Job(self, action, after))
        return self._all[-1]

    def start(self) -> None:
        _started.add(self)
        self._unstarted = deque(self._all)
        self.start_next()

    def start_next(self) -> None:
        """One at a time, so that the worker's queue stays short for what is urgent."""
        while self._unstarted:
            if not (job := self._unstarted.popleft()).is_requested:
                return job.request()

    def wait(self) -> None:
        for job in self._all:
            job.wait()

    def finish(self) -> None:
        """As `wait`, but an error is left for whoever needs the results."""
        for job in self._all:
            job.finish()

    def fail(self, error: BaseException) -> None:
        self.has_failed, self._error = True, error

    def raise_if_failed(self) -> None:
        """Once, as the call itself would have."""
        error, self._error = self._error, None
        if error is not None:
            raise error


class Job:
    def __init__(self, jobs: Jobs, action: Callable[[], None], after: Sequence["Job"]) -> None:
        self._jobs, self._after = jobs, after
        self._action: Callable[[], None] | None = action
        self._future: Future[None] | None = None

    @property
    def is_requested(self) -> bool:
        return self._future is not None or self._action is None

    def run(self) -> None:
        """On the worker thread only. It drops its tensors before anyone hears that it is done."""
        try:
            if self._action is not None and not self._jobs.has_failed:
                for earlier in self._after:
                    earlier.run()
                    earlier._jobs.raise_if_failed()
                self._action()
        except BaseException as error:
            self._jobs.fail(error)
        self._action, self._after = None, ()

    def _run_and_go_on(self) -> None:
        self.run()
        self._jobs.start_next()

    def request(self) -> None:
        """Whatever is given to the worker from now on runs after this."""
        if not self.is_requested:
            self._future = on_host_after(HOST, None, self._run_and_go_on)

    def finish(self) -> None:
        self.request()
        if self._action is not None:
            assert self._future is not None
            self._future.result()

    def wait(self) -> None:
        self.finish()
        self._jobs.raise_if_failed()


_started: weakref.WeakSet[Jobs] = weakref.WeakSet()


def _finish_all() -> None:
    for jobs in list(_started):
        jobs.finish()


if hasattr(os, "register_at_fork"):  # a child has no worker, and would wait for ever
    os.register_at_fork(before=_finish_all)


class Guard(NamedTuple):
    """It takes the local tensor's place inside the DTensor."""

    local: Tensor
    job: Job | None
    norm: Tensor | None
    """The 2-norm of `local`, if that was taken on its way here."""


def guard(tensor: DTensor, job: Job | None = None, norm: Tensor | None = None) -> None:
    local = peek(tensor)
    tensor.__class__ = _guarded(own_class(tensor))
    dtensor.set_local_slot(tensor, Guard(local, job, norm))


def guard_of(tensor: Tensor) -> Guard | None:
    held = dtensor.local_slot(tensor) if isinstance(tensor, DTensor) else None
    return held if type(held) is Guard else None


def peek(tensor: DTensor) -> Tensor:
    """The local tensor, for its address or shape, or for a job that comes after the guard's."""
    held = dtensor.local_slot(tensor)
    return held.local if type(held) is Guard else held


def jobs_on(tensors: Iterable[Tensor]) -> list[Job]:
    guards = filter(None, map(guard_of, tensors))
    return list({each.job: None for each in guards if each.job is not None})


def release(tensor: DTensor) -> Tensor:
    """Wait for the job, take the guard off, and return the local tensor."""
    held = dtensor.local_slot(tensor)
    if type(held) is Guard:
        if held.job is not None:
            held.job.wait()
        dtensor.set_local_slot(tensor, held := held.local)
    tensor.__class__ = own_class(tensor)
    return held


def own_class(tensor: Any) -> Any:
    return getattr(type(tensor), "unguarded", type(tensor))


def set_class(tensor: Tensor, kind: type) -> None:
    """As assigning to `__class__`, but a guard stays on."""
    tensor.__class__ = kind if own_class(tensor) is type(tensor) else _guarded(kind)


def _released(tensor: DTensor) -> DTensor:
    release(tensor)
    return tensor


@functools.cache
def _guarded(kind: type) -> Any:
    namespace = {
        "__slots__": (),
        "__module__": kind.__module__,
        "unguarded": kind,
        dtensor.LOCAL_SLOT: property(
            release, lambda self, local: dtensor.set_local_slot(_released(self), local)
        ),
        # These two would pass the class on.
        "__deepcopy__": lambda self, memo: copy.deepcopy(_released(self), memo),
        "__reduce_ex__": lambda self, protocol: _released(self).__reduce_ex__(protocol),
    }
    guarded = type(kind)(kind.__name__, (kind,), namespace)
    dtensor.allow_in_foreach(guarded)
    dtensor.show_inherited_slots(guarded)
    return guarded


def is_private(tensors: Sequence[Any], lists: int = 0, views: Sequence[Tensor] = ()) -> bool:
    """Whether their memory can be reached through these DTensors alone.

    Apart, that is, from `views`, and from as many `lists` of the local tensors. Any other holder,
    even one of ours, only makes the answer no.
    """
    locals_ = [*map(peek, tensors), torch.empty(0, device=HOST)]
    *references, unheld = map(sys.getrefcount, locals_)
    if max(references, default=0) > unheld + 1 + lists:
        return False
    known = [*locals_[:-1], *views]
    known += [base for base in map(base_of, known) if base is not None]
    expected = Counter(each.untyped_storage() for each in {id(t): t for t in known}.values())
    return all(tensors_on(storage) <= count for storage, count in expected.items())
