"""Which device this process trains on."""

import contextlib
import importlib
import importlib.util
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.torch_internals.distributed import has_context

HOST = torch.device("cpu")

_claimed: weakref.WeakKeyDictionary[Any, dict[str, torch.device]] = weakref.WeakKeyDictionary()
"""By default group, and by type."""


def default_device_type() -> str:
    """The accelerator's type if one is usable, else "cpu"."""
    if not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu") is not None:
        importlib.import_module("torch_npu")  # registers the device when autoloading is off
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's MPS has no process group backend.
    return "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type


def rank_device(device_type: str) -> torch.device:
    """This rank's device of that type, whichever thread asks: the one that its meshes are on."""
    if device_type == "cpu":
        return HOST
    claimed = _claimed.get(dist.group.WORLD, {}) if dist.is_initialized() else {}
    return claimed.get(device_type) or torch.device(device_type, _chosen_index(device_type))


def claim_device(device_type: str) -> torch.device:
    """`rank_device`, which from now on does not change for as long as the default group lasts."""
    claimed = _claimed.setdefault(dist.group.WORLD, {})
    return claimed.setdefault(device_type, rank_device(device_type))


def _chosen_index(device_type: str) -> int:
    """The device that the user has picked for this process. A mesh knows only its type."""
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None and bound.type == device_type:
        return bound.index
    module = torch.get_device_module(device_type)
    current = module.current_device()
    if current or threading.current_thread() is threading.main_thread():
        return current
    # Every new thread starts on device 0, so that says nothing.
    started = [index for index in range(module.device_count()) if has_context(device_type, index)]
    local = int(os.environ.get("LOCAL_RANK", 0)) % module.device_count()
    return local if local in started else min(started, default=0)


def select_local_device(device_type: str) -> None:
    """Give each of a host's ranks its own device, as torchrun numbers them."""
    if device_type != "cpu" and "LOCAL_RANK" in os.environ:
        module = torch.get_device_module(device_type)
        module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())


def device_in_use() -> torch.device:
    """This rank's accelerator, or the host if the process has not started one."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "mps":
        return HOST
    started = getattr(torch.get_device_module(accelerator.type), "is_initialized", bool)
    return rank_device(accelerator.type) if started() else HOST


@contextlib.contextmanager
def on_rank_device() -> Iterator[None]:
    """Make this rank's device the current one, in a call that the user may make from any thread.

    torch takes the current device wherever it is given none, and makes a context there.
    """
    device = device_in_use()
    module = torch.get_device_module(device.type)
    is_current = device == HOST or module.current_device() == device.index
    with contextlib.nullcontext() if is_current else module.device(device.index):
        yield


def adopt_device(device: torch.device) -> None:
    """Make `device` this thread's current one. Every thread of ours calls this first.

    A new thread's device is the host's first, on which even waiting for an event makes a context.
    """
    if device.type != "cpu":
        torch.get_device_module(device.type).set_device(device)
