"""A device's caching allocator."""

from collections.abc import Iterable

import torch


def return_cached_memory(devices: Iterable[torch.device]) -> None:
    """Hand freed blocks back to the driver, so that other libraries and processes can have them."""
    for device in devices:
        getattr(torch.get_device_module(device.type), "empty_cache", lambda: None)()
