"""Peak bytes of live tensors on the training device. It is measured apart from any timing."""

import gc
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from hyper_parallel.comm.pool import HOST_POOL
from hyper_parallel.comm.shared.memory import ARENA

T = TypeVar("T")
_MARK = "peak counts from here"


def peak_bytes(build: Callable[[], T], use: Callable[[T], object], device: str) -> int:
    """The most that is alive during `use`, of all that `build` and `use` allocated.

    What stays from `build` counts, and so does our pool of host buffers, which starts empty. The
    whole model that `build` holds for a moment does not. On the CPU, the profiler sees this thread
    and gloo's, but no other. It does not see shared memory, so all of this rank's own is added if
    `build` made any. What it only reads is counted by the peer that owns it.
    """
    if device == "cuda":
        _allocate_cublas_workspaces()
    gc.collect()
    HOST_POOL.clear()
    if device != "cpu":
        before = torch.accelerator.memory_allocated()
        built = build()
        gc.collect()
        torch.accelerator.reset_peak_memory_stats()
        use(built)
        return torch.accelerator.max_memory_allocated() - before

    shared_before = ARENA.nbytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        built = build()
        gc.collect()
        with record_function(_MARK):
            use(built)
    shared = ARENA.nbytes if ARENA.nbytes != shared_before else 0
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        return shared + _replay(json.loads(trace.read_text())["traceEvents"])


def _allocate_cublas_workspaces() -> None:
    """The first product on each thread makes one, which stays. No caller should pay for that."""
    layer = torch.nn.Linear(16, 16, device="cuda")
    layer(layer.weight).sum().backward()


def _replay(events: list[dict]) -> int:
    """Follow blocks by address, which stays true when storages are resized or swap their memory."""
    sizes: dict[int, int] = {}
    live = peak = 0
    relevant = (event for event in events if event.get("name") in ("[memory]", _MARK))
    for event in sorted(relevant, key=lambda event: event["ts"]):
        if event["name"] == _MARK:
            peak = live
            continue
        address, change = event["args"]["Addr"], event["args"]["Bytes"]
        live -= sizes.pop(address, 0)
        if change > 0:
            sizes[address] = change
            live += change
            peak = max(peak, live)
    return peak
