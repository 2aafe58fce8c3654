"""Times arms in turn, round after round, so that a change in the machine's load hits them all."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hyper_parallel.comm.ranks import RankSet


@dataclass(frozen=True)
class Timed:
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None
    """Runs before each `run`, off the clock."""


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def interleave(
    arms: dict[str, Timed], rounds: int, device: str, warmup: int = 2
) -> dict[str, list[float]]:
    """Each arm's milliseconds in each round, on the rank that was slowest. All ranks call it."""
    names = list(arms)
    nanoseconds: dict[str, list[int]] = {name: [] for name in names}
    for number in range(warmup + rounds):
        if number == warmup:
            # A full collection over every arm's objects would be billed to whichever was running.
            gc.collect()
            gc.freeze()
        first = number % len(names)
        for name in names[first:] + names[:first]:
            arms[name].prepare()
            synchronize(device)
            dist.all_reduce(torch.zeros(1))  # a barrier on the host, whatever the device
            started = time.perf_counter_ns()
            arms[name].run()
            synchronize(device)
            nanoseconds[name].append(time.perf_counter_ns() - started)
    gc.unfreeze()
    return {
        name: [slowest / 1e6 for slowest in RankSet.world().max(times[warmup:])]
        for name, times in nanoseconds.items()
    }
