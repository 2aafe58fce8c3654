"""Events by which the host waits for a device."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def record_event(device: torch.device) -> Any:
    """An event at the end of what the current stream has been given."""
    return torch.get_device_module(device.type).current_stream(device).record_event()


@contextlib.contextmanager
def awaiting_copies(devices: Iterable[torch.device]) -> Iterator[None]:
    """Wait for the block's copies to and from `devices` as it ends, even if it raises."""
    try:
        yield
    finally:
        for device in devices:
            record_event(device).synchronize()
