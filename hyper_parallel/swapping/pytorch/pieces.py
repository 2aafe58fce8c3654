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
from hyper_parallel.optim.state import SCALAR_KEYS, moved
from hyper_parallel.swapping.config import MASTER
from hyper_parallel.swapping.pytorch.host_state import HostState, is_full_size
from hyper_parallel.swapping.pytorch.staging import Span, Transfers
from hyper_parallel.torch_internals.dtensor import local_or_self


@dataclass
class Job:
    """One parameter's part in one step."""

    param: Tensor
    group: int
    grad: Tensor
    """Local, and laid out as the shard is."""
    entry: dict[str, Any]
    """Its state. It changes with the last piece, so that all pieces start from the same."""
    made: dict[str, Tensor] = field(default_factory=dict)
    """Full-size state that this step is creating, piece by piece."""


class PieceUpdate:
    """Elements `start` to `stop` of a job's flattened shard, on their way through one batch.

    An element-wise optimizer is given plain local tensors. Any other is given whole parameters,
    DTensors where they are sharded.
    """

    def __init__(
        self, job: Job, start: int, stop: int, host: HostState, transfers: Transfers, plain: bool
    ) -> None:
        self.job, self._start, self._stop = job, start, stop
        self._host, self._transfers, self._plain = host, transfers, plain
        self._weight = local_or_self(job.param).detach()
        self._is_last = stop >= self._weight.numel()
        self._is_whole = self._is_last and start == 0
        self._slots = host.slots[job.param]
        self._spans: dict[str, Span] = {}
        numel = min(stop, self._weight.numel()) - start
        for key, slot in self._slots.items():
            size = slot.value.dtype.itemsize
            span = self._spans[key] = transfers.reserve(
                slot.run, slot.offset + start * size, numel * size
            )
            if key in job.entry:
                transfers.up.append(span)

    def open(self, buffer: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The parameter and the state for the optimizer to update."""
        job = self.job
        state = {key: self._shown(key, value, buffer) for key, value in job.entry.items()}
        if self._host.has_master(job.param):
            weight = self._cut(self._weight)
            if MASTER in state:
                master = local_or_self(state.pop(MASTER))
                torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
            elif MASTER in self._slots:
                master = self._staged(MASTER, buffer).copy_(weight)
            else:
                master = weight.float()
            stand_in, grad = self._dressed(master), self._dressed(self._cut(job.grad).float())
        elif self._plain:
            stand_in, grad = self._cut(self._weight), self._cut(job.grad)
        else:
            return job.param, state
        stand_in = stand_in.detach()
        stand_in.grad_dtype = grad.dtype
        stand_in.grad = grad
        return stand_in, state

    def close(self, stand_in: Tensor, state: dict[str, Any], buffer: Tensor) -> None:
        """Put what the optimizer left where it belongs."""
        job = self.job
        if self._host.has_master(job.param):
            self._cut(self._weight).copy_(local_or_self(stand_in))
            state[MASTER] = stand_in.detach()
        # In the order of the slots, so that neighbours go down in one copy.
        keys = [*(key for key in self._slots if key in state), *state]
        kept = {key: self._kept(key, state[key], stand_in, buffer) for key in dict.fromkeys(keys)}
        if self._is_last:
            job.entry.clear()
            job.entry.update((key, kept[key]) for key in state)

    def _shown(self, key: str, value: Any, buffer: Tensor) -> Any:
        if key in self._slots:
            return self._dressed(self._staged(key, buffer))
        if not isinstance(value, Tensor):
            return value
        if self._is_per_element(key, value):
            value = self.job.entry[key] = moved(value, self._weight.device)
            return self._cut(local_or_self(value)) if self._plain else value
        value = local_or_self(value) if self._plain else value
        return value if self._is_last else value.clone()

    def _kept(self, key: str, value: Any, stand_in: Tensor, buffer: Tensor) -> Any:
        job = self.job
        if not is_full_size(stand_in, value):
            per_element = self._plain and self._is_per_element(key, value)
            return sharded_like(job.param, value) if per_element else value
        local = local_or_self(value)
        if key in self._slots:
            _fill(self._staged(key, buffer), local)
            self._transfers.down.append(self._spans[key])
            return self._slots[key].value
        if self._is_whole:
            whole = sharded_like(job.param, local) if self._plain else value
            # State that nobody foresaw leaves at once, and gets its slot at the next step.
            return moved(whole, HOST) if self._host.selects(job.param, key) else whole
        if key not in job.made:
            old = job.entry.get(key)
            if old is not None and old.dtype == local.dtype:
                job.made[key] = old
            else:
                device = HOST if self._host.selects(job.param, key) else local.device
                empty = torch.empty_like(self._weight, dtype=local.dtype, device=device)
                job.made[key] = sharded_like(job.param, empty)
        _fill(self._cut(local_or_self(job.made[key])), local)
        return job.made[key]

    def _is_per_element(self, key: str, value: Any) -> bool:
        """`is_full_size`, but also for scalar parameters, whose counters only a name gives away."""
        if self.job.param.dim():
            return is_full_size(self.job.param, value)
        return isinstance(value, Tensor) and key not in SCALAR_KEYS

    def _cut(self, local: Tensor) -> Tensor:
        return local if self._is_whole else local.view(-1)[self._start : self._stop]

    def _dressed(self, local: Tensor) -> Tensor:
        return local if self._plain else sharded_like(self.job.param, local)

    def _staged(self, key: str, buffer: Tensor) -> Tensor:
        span, model = self._spans[key], local_or_self(self._slots[key].value)
        flat = buffer[span.staged_at : span.staged_at + span.nbytes].view(model.dtype)
        return flat.as_strided(model.shape, model.stride()) if self._is_whole else flat


def _fill(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source)
