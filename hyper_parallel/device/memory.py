"""How much of a device's memory this process uses, and could have.

On the CPU the figures are Linux's. Elsewhere they are all 0.
"""

import contextlib
import os
import re
from pathlib import Path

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
    share = _from_proc("meminfo", "MemAvailable") // ranks + allocated(device)
    with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit
        share = min(share, int(_CONTAINER_LIMIT.read_text()) // ranks)
    return share


def allocated(device: torch.device) -> int:
    """The bytes in tensors or, on the CPU, the process's resident size."""
    if device.type == "cpu":
        return _from_proc("self/status", "VmRSS")
    return torch.get_device_module(device.type).memory_allocated(device)


def peak_reserved(device: torch.device) -> int:
    """The most that it has taken from the device since `restart_peak`, cached blocks included."""
    if device.type == "cpu":
        return _from_proc("self/status", "VmHWM")
    return torch.get_device_module(device.type).max_memory_reserved(device)


def restart_peak(device: torch.device) -> None:
    """Give cached blocks back, and count the peak afresh."""
    if device.type == "cpu":
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    else:
        module = torch.get_device_module(device.type)
        module.empty_cache()
        module.reset_peak_memory_stats(device)
