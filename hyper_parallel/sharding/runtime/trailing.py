"""Hides the gather of a model's head behind its first block.

Note [Trailing groups]
A root's own parameters lie before its blocks, as an embedding does, or after them, as a head does.
On a device, large ones of the second kind are groups of their own. Forward waits for those only
once the first block has run, and backward reduces them as soon as it comes to the last block.

Where a module lies is only a hint of when it is used. So until the wait, any look at such a
module's parameters makes it. And if a gradient comes after its reduction, the group is reduced
again, and stops trailing.
"""

from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hyper_parallel.sharding.group.holds import RUNNING
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.torch_internals import autograd
from hyper_parallel.torch_internals.modules import own_parameters, set_own_parameters


class _WaitingTable(UserDict[str, Any]):
    """Stands in for a module's parameters, and calls `wait` before any use of them."""

    def __init__(self, table: dict[str, Any], wait: Callable[[], None]) -> None:
        self._table, self._wait = table, wait

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        self._wait()
        return self._table


class DeferredWait:
    """Groups that `call` has requested, and acquires at `wait` or when they are first looked at."""

    def __init__(self, call: object, groups: Sequence[HSDPParamGroup]) -> None:
        self.call, self._groups = call, groups
        slots = (slot for group in groups for param in group.params for slot in param.slots)
        self._tables = {module: own_parameters(module) for module, _ in slots}

    def begin(self) -> None:
        for group in self._groups:
            group.keep(self.call, RUNNING)
        for module, table in self._tables.items():
            set_own_parameters(module, _WaitingTable(table, self.wait))

    @torch.compiler.disable
    def wait(self) -> None:
        groups = self._groups
        self.cancel()  # first, since a group that is gathered looks its modules' tables up
        with autograd.outside_transforms():
            for group in groups:
                group.acquire(self.call)

    def cancel(self) -> None:
        """Give the modules their parameters back, as they are."""
        self._groups = ()
        for module, table in self._tables.items():
            set_own_parameters(module, table)
