"""The host's side of training: its worker thread, and its dealings with a device."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from hyper_parallel.device.cores import take_share_of_cores
from hyper_parallel.device.discovery import adopt_device

_T = TypeVar("_T")


@functools.cache
def worker() -> ThreadPoolExecutor:
    """The one thread that does jobs on the host, in the order given, on this rank's cores."""
    torch.get_num_threads()  # the caller's count is set at its first use, so settle it now
    return ThreadPoolExecutor(1, "hyper_parallel-arithmetic", initializer=take_share_of_cores)


if hasattr(os, "register_at_fork"):  # a forked child has none of the threads
    os.register_at_fork(after_in_child=worker.cache_clear)


def on_host_after(device: torch.device, event: Any, job: Callable[[], _T]) -> Future[_T]:
    """Run `job` on the worker thread once `device` has reached `event`, which may be `None`."""

    def run() -> _T:
        adopt_device(device)
        if event is not None:
            event.synchronize()
        return job()

    return worker().submit(run)


def record_event(device: torch.device) -> Any:
    """An event at the end of what the current stream has been given."""
    return torch.get_device_module(device.type).current_stream(device).record_event()


@contextlib.contextmanager
def awaiting_copies(devices: Iterable[torch.device]) -> Iterator[None]:
    """The host may use its side of the block's copies afterwards, even if the block raises."""
    try:
        yield
    finally:
        for device in devices:
            record_event(device).synchronize()


def return_cached_memory(devices: Iterable[torch.device]) -> None:
    """Hand freed blocks back to the driver, so that other libraries and processes can have them."""
    for device in devices:
        getattr(torch.get_device_module(device.type), "empty_cache", lambda: None)()
