"""How much of a device's memory this process uses, and could have.

On the CPU the figures are Linux's. Elsewhere they are all 0.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def _from_proc(file: str, field: str) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{field}:\s*(\d+) kB", Path("/proc", file).read_text(), re.M):
            return int(found[1]) * 1024
    return 0


def available(device: torch.device) -> int:
    """The bytes that it has, and those that no other process has. CPU ranks share the latter."""
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        return module.mem_get_info(device)[0] + module.memory_reserved(device)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    share = _from_proc("meminfo", "MemAvailable") // ranks + usage(device).allocated
    with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit
        share = min(share, int(_CONTAINER_LIMIT.read_text()) // ranks)
    return share


class Usage(NamedTuple):
    """The bytes that this process uses. On the CPU both are of its resident size."""

    allocated: int
    """In tensors, now."""
    peak_reserved: int
    """The most that it has taken from the device since `restart_peak`, cached blocks included."""


def usage(device: torch.device) -> Usage:
    if device.type == "cpu":
        return Usage(_from_proc("self/status", "VmRSS"), _from_proc("self/status", "VmHWM"))
    # Each of torch's single figures would flatten and sort all of these, at every forward.
    stats = torch.get_device_module(device.type).memory_stats_as_nested_dict(device)
    return Usage(stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["peak"])


def return_cached_memory(devices: Iterable[torch.device]) -> None:
    """Hand freed blocks back to the driver, so that other libraries and processes can have them."""
    for device in devices:
        getattr(torch.get_device_module(device.type), "empty_cache", lambda: None)()


def restart_peak(device: torch.device) -> None:
    """Give cached blocks back, and count the peak afresh."""
    if device.type == "cpu":
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    else:
        module = torch.get_device_module(device.type)
        module.empty_cache()
        module.reset_peak_memory_stats(device)
