"""What the two jobs share. Like them, it imports nothing of hyper_parallel."""

import json
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.models import WORKLOADS, make_batch

WARMUP, STEPS = 2, 6
SIZE = WORKLOADS[sys.argv[-1]]


def time_steps(step: Callable[[torch.Tensor], torch.Tensor]) -> None:
    batches, times = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(WARMUP + STEPS):
        batch = make_batch(SIZE, batches)
        dist.barrier()
        started = time.perf_counter()
        loss = step(batch).item()
        times.append(1000 * (time.perf_counter() - started))
    if dist.get_rank() == 0:
        print(json.dumps({"ms": times[WARMUP:], "loss": loss}))
    dist.barrier()
    dist.destroy_process_group()
