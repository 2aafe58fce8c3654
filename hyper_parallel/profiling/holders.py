"""Who holds a device's memory, looked at before and after each action of the library."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.memory import usage
from hyper_parallel.host.guards import peek
from hyper_parallel.profiling.report import OPTIMIZER_STATE
from hyper_parallel.sharding import HSDPStateV2, collect_tensors
from hyper_parallel.torch_internals.tensors import no_torch_function

_GATHERED = "gathered parameters"


class Holders:
    def __init__(self, states: Sequence[HSDPStateV2], device: torch.device) -> None:
        self._states, self._device = states, device
        self._schedulers = list({state.scheduler: None for state in states})
        self._optimizers: list[Optimizer] = []
        self._state_bytes = 0
        self._last = self._peak = self._held()
        self._most = 0
        if device != HOST:
            torch.get_device_module(device.type).reset_peak_memory_stats(device)

    def _bytes(self, tensors: Iterable[Any]) -> int:
        # Looking past the guards, so as not to wait for an update that runs beside the step.
        plain = (peek(t) if isinstance(t, DTensor) else t for t in tensors if t is not None)
        return sum(each.numel() * each.itemsize for each in plain if each.device == self._device)

    def _held(self) -> dict[str, int]:
        groups = {group: None for state in self._states for group in state.unit.groups}
        shards = [param.sharded_param for group in groups for param in group.params]
        gathered = [g for g in groups if g.is_gathered and g.storage]
        with no_torch_function():
            return {
                "parameter shards": self._bytes(shards),
                "gradient shards": self._bytes(shard.grad for shard in shards),
                OPTIMIZER_STATE: self._state_bytes,
                _GATHERED: sum(group.bytes_on(1) - group.kept_bytes for group in gathered),
                "kept weights": sum(group.kept_bytes for group in groups),
                "unsharded gradients": sum(self._bytes(g.gradients.tensors()) for g in groups)
                + sum(scheduler.queue.held_bytes for scheduler in self._schedulers),
            }

    def _most_so_far(self, ours: int) -> int:
        if self._device != HOST:
            return torch.get_device_module(self._device.type).max_memory_allocated(self._device)
        return usage(HOST).allocated or ours

    def sample(self) -> None:
        before, self._last = self._last, self._held()
        if (most := self._most_so_far(sum(self._last.values()))) > self._most:
            # The peak lay between the two samples. A unit reshards before we see its reduction.
            gathered = max(before[_GATHERED], self._last[_GATHERED])
            self._most, self._peak = most, self._last | {_GATHERED: gathered}

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """The state that it has before its first step here has been there all along."""
        if not any(optimizer is known for known in self._optimizers):
            before = self._state_bytes
            self._optimizers.append(optimizer)
            self.count_optimizer_state()
            self._peak[OPTIMIZER_STATE] += self._state_bytes - before

    def count_optimizer_state(self) -> None:
        states = [list(optimizer.state.values()) for optimizer in self._optimizers]
        with no_torch_function():
            self._state_bytes = self._bytes(
                {id(t): t for t in collect_tensors(states, [])}.values()
            )

    def at_peak(self) -> dict[str, int]:
        rest = "the rest of the process" if self._device == HOST else "the rest"
        return self._peak | {
            f"activations and {rest}": max(0, self._most - sum(self._peak.values()))
        }
