"""Shows an optimizer a parameter, or a piece of one, with its state on the device.

Note [Masters]
A master is trusted only where it still rounds to its parameter. Anywhere else someone has loaded or
edited the weight since the last step, and the weight wins. That needs no hook and no host sync.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.optim.mover import StateMover
from hyper_parallel.optim.state import SCALAR_KEYS, is_full_size, moved
from hyper_parallel.optim.swapping.staging import StagedBytes, Transfers
from hyper_parallel.swapping.config import MASTER
from hyper_parallel.torch_internals.dtensor import local_or_self


@dataclass
class ParamUpdate:
    """One parameter's part in one step."""

    param: Tensor
    group: int
    grad: Tensor
    """Its gradient: the local part, unless the optimizer is given the parameter itself."""
    entry: dict[str, Any]
    """Its state. It changes with the last piece, so that all pieces start from the same."""
    made: dict[str, Tensor] = field(default_factory=dict)
    """Full-size state that this step is creating, piece by piece."""


class PieceUpdate:
    """Elements `start` to `stop` of a parameter's flattened shard, on their way through one batch.

    An element-wise optimizer is given plain local tensors. Any other is given whole parameters,
    DTensors where they are sharded.
    """

    def __init__(
        self,
        update: ParamUpdate,
        start: int,
        stop: int,
        mover: StateMover,
        transfers: Transfers,
        element_wise: bool,
    ) -> None:
        self.update, self._start, self._stop = update, start, stop
        self._swapped, self._transfers, self._element_wise = mover.swapped, transfers, element_wise
        self._weight = local_or_self(update.param).detach()
        self._is_last = stop >= self._weight.numel()
        self._is_whole = self._is_last and start == 0
        self._slots = mover.slots[update.param]
        self._spans: dict[str, StagedBytes] = {}
        numel = min(stop, self._weight.numel()) - start
        for key, slot in self._slots.items():
            size = slot.value.dtype.itemsize
            span = self._spans[key] = transfers.reserve(
                slot.place.run, slot.place.offset + start * size, numel * size
            )
            if key in update.entry:
                transfers.up.append(span)

    def open(self, buffer: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The parameter and the state for the optimizer to update."""
        update = self.update
        state = {key: self._shown(key, value, buffer) for key, value in update.entry.items()}
        if self._swapped.has_master(update.param):
            weight = self._cut(self._weight)
            if MASTER in state:
                master = local_or_self(state.pop(MASTER))
                torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
            elif MASTER in self._slots:
                master = self._staged(MASTER, buffer).copy_(weight)
            else:
                master = weight.float()
            stand_in, grad = self._as_given(master), self._as_given(self._cut(update.grad).float())
        elif self._element_wise:
            stand_in, grad = self._cut(self._weight), self._cut(update.grad)
        else:
            return update.param, state
        stand_in = stand_in.detach()
        stand_in.grad_dtype = grad.dtype
        stand_in.grad = grad
        return stand_in, state

    def close(self, stand_in: Tensor, state: dict[str, Any], buffer: Tensor) -> None:
        """Take the optimizer's results into the weight, the state and the batch's downloads."""
        update = self.update
        if self._swapped.has_master(update.param):
            self._cut(self._weight).copy_(local_or_self(stand_in))
            state[MASTER] = stand_in.detach()
        # In the order of the slots, so that neighbours go down in one copy.
        keys = [*(key for key in self._slots if key in state), *state]
        kept = {key: self._kept(key, state[key], stand_in, buffer) for key in dict.fromkeys(keys)}
        if self._is_last:
            update.entry.clear()
            update.entry.update((key, kept[key]) for key in state)

    def _shown(self, key: str, value: Any, buffer: Tensor) -> Any:
        """What the optimizer is given for one entry of the state."""
        if key in self._slots:
            return self._as_given(self._staged(key, buffer))
        if not isinstance(value, Tensor):
            return value
        if self._is_per_element(key, value):
            value = self.update.entry[key] = moved(value, self._weight.device)
            return self._cut(local_or_self(value)) if self._element_wise else value
        value = local_or_self(value) if self._element_wise else value
        return value if self._is_last else value.clone()

    def _kept(self, key: str, value: Any, stand_in: Tensor, buffer: Tensor) -> Any:
        """What the state keeps for the `value` that the optimizer left under `key`."""
        update = self.update
        if not is_full_size(stand_in, value):
            per_element = self._element_wise and self._is_per_element(key, value)
            return sharded_like(update.param, value) if per_element else value
        local = local_or_self(value)
        if key in self._slots:
            _fill(self._staged(key, buffer), local)
            self._transfers.down.append(self._spans[key])
            return self._slots[key].value
        if self._is_whole:
            whole = update.entry.get(key, value)
            if key not in update.entry or local_or_self(whole) is not local:
                whole = sharded_like(update.param, local) if self._element_wise else value
            # State that nobody foresaw leaves at once, and gets its slot at the next step.
            return moved(whole, HOST) if self._swapped.selects(update.param, key) else whole
        if key not in update.made:
            old = update.entry.get(key)
            if old is not None and old.dtype == local.dtype:
                update.made[key] = old
            else:
                device = HOST if self._swapped.selects(update.param, key) else local.device
                empty = torch.empty_like(self._weight, dtype=local.dtype, device=device)
                update.made[key] = sharded_like(update.param, empty)
        _fill(self._cut(local_or_self(update.made[key])), local)
        return update.made[key]

    def _is_per_element(self, key: str, value: Any) -> bool:
        """`is_full_size`, but also for scalar parameters, whose counters only a name gives away."""
        if self.update.param.dim():
            return is_full_size(self.update.param, value)
        return isinstance(value, Tensor) and key not in SCALAR_KEYS

    def _cut(self, local: Tensor) -> Tensor:
        """This piece of a tensor that is laid out as the shard is."""
        return local if self._is_whole else local.view(-1)[self._start : self._stop]

    def _as_given(self, local: Tensor) -> Tensor:
        """`local` in the form that this optimizer takes: plain, or a DTensor."""
        return local if self._element_wise else sharded_like(self.update.param, local)

    def _staged(self, key: str, buffer: Tensor) -> Tensor:
        """Where this piece of a slot lies in the batch's `buffer` on the device."""
        span, model = self._spans[key], local_or_self(self._slots[key].value)
        flat = buffer[span.staged_at : span.staged_at + span.nbytes].view(model.dtype)
        return flat.as_strided(model.shape, model.stride()) if self._is_whole else flat


def _fill(target: Tensor, source: Tensor) -> None:
    """Copy `source` to `target`, unless it is there already."""
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)
