"""What the jobs share. Like them, it imports nothing of hyper_parallel."""

import json
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.models import GPT, WORKLOADS, Llama, make_batch

WARMUP, STEPS = 2, 6
SIZE = WORKLOADS[sys.argv[-1]]


def shard_blocks(model: GPT | Llama) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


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
