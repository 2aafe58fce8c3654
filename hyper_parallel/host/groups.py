"""The groups of parameters whose shards `CPUOffloadPolicy` keeps on the host."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from hyper_parallel.host.guards import guard_of, is_private
from hyper_parallel.torch_internals.optim import gradients


class OffloadedGroup(Protocol):
    """Offloaded parameters that share a flat buffer, and so are needed at the same moment."""

    def sharded_params(self) -> Sequence[Tensor]: ...

    def shards_are_private(self) -> bool:
        """Whether the shards' memory can be reached only through their DTensors."""

    def expect_clipping(self) -> None:
        """From now on, take each gradient's norm as it arrives."""


OFFLOADED_GROUPS: "weakref.WeakSet[OffloadedGroup]" = weakref.WeakSet()
"""All in the process. While there is none, clipping and optimizers need not look for any."""
OVERLAPPING: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The optimizers whose `step` does not wait. While there is none, neither does clipping defer."""


def groups_by_param_id() -> dict[int, OffloadedGroup]:
    return {id(param): group for group in OFFLOADED_GROUPS for param in group.sharded_params()}


def gradients_are_private(group: OffloadedGroup, grads: Sequence[Tensor]) -> bool:
    """Whether `grads`, which are some of `group`'s, can be reached only through their DTensors."""
    if all(map(guard_of, grads)):  # only what is private keeps a guard past its call
        return True
    return is_private([grad for grad in gradients(group.sharded_params()) if grad is not None])
