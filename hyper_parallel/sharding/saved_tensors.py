"""Notices backward inside a unit, by whichever path the gradient came.

A gradient need not pass through the unit's outputs: an auxiliary loss may have been left on the
module. But no node can use a freed parameter without unpacking a saved tensor first.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.sharding.tape import Call, Ticket
from hyper_parallel.torch_internals import autograd
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.modules import frame_not_compiled
from hyper_parallel.torch_internals.tensors import storage_id, version_of

_aside = threading.local()


def _watch_of(hooks: autograd.Hooks | None) -> "SavedTensorWatch | None":
    owner = getattr(hooks[0], "__self__", None) if hooks else None
    return owner if isinstance(owner, SavedTensorWatch) else None


def step_aside() -> None:
    """Take our hooks off this thread's stack, until `step_back`."""
    while (hooks := autograd.current_saved_tensor_hooks()) and _watch_of(hooks):
        vars(_aside).setdefault("hooks", []).append(hooks)
        autograd.pop_saved_tensor_hooks()


def step_back() -> None:
    for hooks in reversed(vars(_aside).pop("hooks", [])):
        autograd.push_saved_tensor_hooks(*hooks)


class SavedTensorWatch:
    """Saved-tensor hooks for one call, active from construction until `stop`."""

    __slots__ = ("_call", "_need", "_outer", "_ticket")

    def __init__(self, ticket: Ticket, call: Call, need: Callable[[Ticket, Call], None]) -> None:
        self._ticket, self._call, self._need = ticket, call, need
        outer = autograd.current_saved_tensor_hooks()
        enclosing = _watch_of(outer)
        if enclosing is not None and enclosing._ticket is ticket:
            outer = enclosing._outer  # reaching an inner call opens those around it anyway
        self._outer: autograd.Hooks | None = outer
        if outer is None and call.unit.settings.unshard_in_backward:
            autograd.push_saved_tensor_hooks(self._pack, self._unpack)
        else:
            autograd.push_saved_tensor_hooks(self._pack_chained, self._unpack_chained)

    def stop(self) -> None:
        autograd.pop_saved_tensor_hooks()

    @frame_not_compiled
    def _pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        # Detached, or an output would keep its own node alive for ever.
        return tensor.detach(), version_of(tensor)

    @frame_not_compiled
    def _unpack(self, packed: tuple[torch.Tensor, int]) -> torch.Tensor:
        if not self._call.is_open:
            self._need(self._ticket, self._call)
        tensor, version = packed
        if version_of(tensor) != version:  # autograd skips its own check under hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)} saved in "
                f"{self._call.unit.name} is at version {version_of(tensor)}; expected version "
                f"{version} instead."
            )
        return tensor

    @frame_not_compiled
    def _pack_chained(self, tensor: torch.Tensor) -> Any:
        return self._pack(tensor) if self._outer is None else self._outer[0](tensor)

    @frame_not_compiled
    def _unpack_chained(self, packed: Any) -> torch.Tensor:
        call = self._call
        if not call.is_open:
            self._need(self._ticket, call)
        tensor = self._unpack(packed) if self._outer is None else self._outer[1](packed)
        if not call.unit.settings.unshard_in_backward:
            freed = [group.gathered_storage for group in call.groups if not group.is_gathered]
            if storage_id(local_or_self(tensor)) in freed:
                raise RuntimeError(
                    f"The backward of {call.unit.name} needs its parameters. "
                    "Remove its set_unshard_in_backward(False)."
                )
        return tensor
