"""A device's peak memory, across the restarts of its statistics that a budget makes."""

import torch

from hyper_parallel.device import memory
from hyper_parallel.sharding.runtime.keeping.budget import budget_of

_restart_peak = memory.restart_peak


class Peak:
    """From now on, and for a job that knows nothing of what earlier ones needed."""

    def __init__(self, device, monkeypatch):
        self._module, self._allocated, self._reserved = torch.get_device_module(device), 0, 0
        budget_of.cache_clear()
        _restart_peak(torch.device(device, self._module.current_device()))
        monkeypatch.setattr(memory, "restart_peak", self._restart)

    def _restart(self, device):
        self._allocated, self._reserved = self.allocated(), self.reserved()
        _restart_peak(device)

    def allocated(self):
        return max(self._allocated, self._module.max_memory_allocated())

    def reserved(self):
        return max(self._reserved, self._module.max_memory_reserved())
