"""Makes a DTensor's next use wait for the job that is changing it.

Note [Guarded tensors]
Every use of a DTensor's values, by torch, by this library or by the user, asks for its local
tensor. In a `GuardableTensor` a guard can take the local tensor's place. Asking then waits for the
guard's job, and takes the guard off. So nothing can see the values early, and a guard that is still
on proves that nothing has touched them. A tensor that was taken from it earlier would bypass the
guard: see `is_private`.

This is the only file that assigns a tensor's class. A shard gets a subclass of `GuardableTensor`
when it is made, and keeps it. A plain DTensor, such as a moment, is one only while it is guarded.
"""

import copy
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
from hyper_parallel.torch_internals.dtensor import local_slot
from hyper_parallel.torch_internals.modules import never_compiled
from hyper_parallel.torch_internals.tensors import base_of, no_torch_function, tensors_on


class TensorGuard(NamedTuple):
    """What a guarded DTensor holds in place of its local tensor."""

    local: Tensor
    job: HostJob | None
    norm: Tensor | None
    """The 2-norm of `local`, if that was taken on its way here."""


@never_compiled
def release(tensor: DTensor) -> Tensor:
    """Return the local tensor. If there is a guard, first wait for its job and take it off."""
    held = local_slot(tensor)
    if type(held) is not TensorGuard:
        return held
    if held.job is not None:
        held.job.wait()
    dtensor.set_local_slot(tensor, held.local)
    if type(tensor) is GuardableTensor:
        tensor.__class__ = DTensor  # type: ignore[assignment]
    return held.local


def _replace_local(tensor: DTensor, local: Tensor) -> None:
    release(tensor)
    dtensor.set_local_slot(tensor, local)


class GuardableTensor(DTensor):
    """A DTensor that can carry a guard. See Note [Guarded tensors]."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        dtensor.pass_for_dtensor(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Copy it as a plain DTensor."""
        with no_torch_function():
            if not self.is_leaf:
                return super().__deepcopy__(memo)  # which refuses
            twin = copy.deepcopy(self._as_plain(), memo)
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it as a plain DTensor, which opens without this library."""
        with no_torch_function():
            return self._as_plain().__reduce_ex__(protocol)

    def _as_plain(self) -> DTensor:
        """Another DTensor on the same local tensor, with the same attributes."""
        plain = dtensor.wrap(release(self), dtensor.spec_of(self))
        vars(plain).update(vars(self))
        return plain.requires_grad_(self.requires_grad)  # type: ignore[return-value]


setattr(GuardableTensor, dtensor.LOCAL_SLOT, property(release, _replace_local))
dtensor.pass_for_dtensor(GuardableTensor)
PLAIN_CLASSES = DTensor, GuardableTensor
"""Those of a DTensor that behaves as torch's own."""


def give_class(tensor: Tensor, kind: type[GuardableTensor]) -> None:
    """Make a plain DTensor a `kind`, and leave any other tensor as it is. A guard stays on."""
    if type(tensor) in PLAIN_CLASSES:
        tensor.__class__ = kind


def guard(tensor: DTensor, job: HostJob | None = None, norm: Tensor | None = None) -> None:
    """Have the next use of `tensor` wait for `job`, and keep `norm` until that use."""
    give_class(tensor, GuardableTensor)
    if isinstance(tensor, GuardableTensor):
        dtensor.set_local_slot(tensor, TensorGuard(peek(tensor), job, norm))
    elif job is not None:  # another library's subclass
        job.wait()


def guard_of(tensor: Tensor) -> TensorGuard | None:
    held = local_slot(tensor) if isinstance(tensor, DTensor) else None
    return held if type(held) is TensorGuard else None


def peek(tensor: DTensor) -> Tensor:
    """The local tensor, with no wait: for its address or shape, or for a job after the guard's."""
    held = local_slot(tensor)
    return held.local if type(held) is TensorGuard else held


def jobs_on(tensors: Iterable[Tensor]) -> list[HostJob]:
    """The jobs that guard any of `tensors`, each once."""
    guards = filter(None, map(guard_of, tensors))
    return list({each.job: None for each in guards if each.job is not None})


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
