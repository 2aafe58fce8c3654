"""Makes a DTensor's next use wait for the job that is changing it.

Note [Guarded tensors]
Every use of a DTensor's values, by torch, by this library or by the user, asks for its local
tensor. A guarded DTensor has a class in which that first waits for its job, and then takes the
guard off. So nothing can see the values early, and a guard that is still on proves that nothing has
touched them. A tensor that was taken from it earlier would bypass the guard: see `is_private`.
"""

import copy
import functools
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.device.discovery import HOST
from hyper_parallel.host.jobs import HostJob
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.tensors import base_of, tensors_on


class TensorGuard(NamedTuple):
    """It takes the local tensor's place inside the DTensor."""

    local: Tensor
    job: HostJob | None
    norm: Tensor | None
    """The 2-norm of `local`, if that was taken on its way here."""


def guard(tensor: DTensor, job: HostJob | None = None, norm: Tensor | None = None) -> None:
    local = peek(tensor)
    tensor.__class__ = _guarded(own_class(tensor))
    dtensor.set_local_slot(tensor, TensorGuard(local, job, norm))


def guard_of(tensor: Tensor) -> TensorGuard | None:
    held = dtensor.local_slot(tensor) if isinstance(tensor, DTensor) else None
    return held if type(held) is TensorGuard else None


def peek(tensor: DTensor) -> Tensor:
    """The local tensor, for its address or shape, or for a job that comes after the guard's."""
    held = dtensor.local_slot(tensor)
    return held.local if type(held) is TensorGuard else held


def jobs_on(tensors: Iterable[Tensor]) -> list[HostJob]:
    guards = filter(None, map(guard_of, tensors))
    return list({each.job: None for each in guards if each.job is not None})


def release(tensor: DTensor) -> Tensor:
    """Wait for the job, take the guard off, and return the local tensor."""
    held = dtensor.local_slot(tensor)
    if type(held) is TensorGuard:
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
