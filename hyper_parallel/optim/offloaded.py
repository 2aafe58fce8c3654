"""What clipping and AdamW know of parameters whose shards `CPUOffloadPolicy` keeps on the host."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from hyper_parallel.optim.deferred import guard_of, is_private
from hyper_parallel.torch_internals.optim import gradients


class Owner(Protocol):
    """Offloaded parameters that share a flat buffer, and so are needed at the same moment."""

    def sharded_params(self) -> Sequence[Tensor]: ...

    def shards_are_private(self) -> bool:
        """See `is_private`."""

    def expect_clipping(self) -> None:
        """From now on, take each gradient's norm as it arrives."""


OWNERS: "weakref.WeakSet[Owner]" = weakref.WeakSet()
OVERLAPPING: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The optimizers whose `step` does not wait. While there is none, neither does clipping defer."""


def owners_by_id() -> dict[int, Owner]:
    return {id(param): owner for owner in OWNERS for param in owner.sharded_params()}


def gradients_are_private(owner: Owner, grads: Sequence[Tensor]) -> bool:
    """`grads` are some of `owner`'s. Only what is private keeps a guard past its call."""
    if all(map(guard_of, grads)):
        return True
    return is_private([grad for grad in gradients(owner.sharded_params()) if grad is not None])
