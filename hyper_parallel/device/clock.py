"""Moments in the computation: events on a device's current stream, or the host's own time."""

import time
from typing import Any

import torch

from hyper_parallel.device.streams import current_stream


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device, self._is_host = device, device.type == "cpu"

    def now(self) -> Any:
        """The moment at which all that has been launched so far is done."""
        if self._is_host:
            return time.perf_counter()
        event = torch.get_device_module(self._device.type).Event(enable_timing=True)
        event.record(current_stream(self._device))
        return event

    def has_passed(self, moment: Any) -> bool:
        return self._is_host or moment.query()

    def seconds_between(self, start: Any, end: Any) -> float:
        """It blocks until `end` has passed."""
        if self._is_host:
            return end - start
        if not end.query():
            end.synchronize()
        return start.elapsed_time(end) / 1000
