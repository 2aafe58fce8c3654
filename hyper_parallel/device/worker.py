"""Host arithmetic that must not hold up the thread that launches kernels."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch


@functools.cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="hyper_parallel-host")


def on_host_after(event: Any, job: Callable[[], None]) -> Future[None]:
    """Run `job` on the worker thread once the device has reached `event`, which may be `None`."""

    def run() -> None:
        if event is not None:
            event.synchronize()
        job()

    return _executor().submit(run)


def record_event(device: torch.device) -> Any:
    """An event at the end of what the current stream has been given."""
    return torch.get_device_module(device.type).current_stream(device).record_event()
