"""One rank of each job, on the paced device. This runs in a process of its own."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

import hyper_parallel as hp
from benchmarks.arms import ADAMW, LIBRARIES, mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.modelled.llama import TOKENS, Llama, materialize
from hyper_parallel.device import capabilities
from hyper_parallel.host import cores
from tests import simdevice

WARMUP = 2
"""The first step makes the optimizer's state, and the second is the first to prefetch."""
MARK = "a forward ends"


@dataclass(frozen=True)
class Job:
    summary: str
    ranks: int
    link: float
    """A collective's whole buffer over its time, in bytes a second: nccl-tests' `algbw`."""
    offloaded: bool = False
    memory: str | None = None
    """A budget for `auto_shard` to choose within. FSDP2 has nothing like it."""
    muon: bool = False
    own_head: bool = False
    cast_on_device: bool = False

    @property
    def speeds(self) -> simdevice.Speeds:
        # The device charges for the bytes that leave, and a rank's own piece does not.
        return simdevice.Speeds(link=self.link * (self.ranks - 1) / self.ranks)


JOBS = {
    "resident": Job("32 ranks, 150 GB/s", 32, 150e9),
    "own-head": Job("the same, with the head as a unit of its own", 32, 150e9, own_head=True),
    "slow-link": Job("a node of 8, 60 GB/s", 8, 60e9),
    "offloaded": Job(
        "32 ranks, 150 GB/s, CPU offload, ours with overlap=True", 32, 150e9, offloaded=True
    ),
    "device-cast": Job(
        "the same, ours with cast_on_device=True too",
        32,
        150e9,
        offloaded=True,
        cast_on_device=True,
    ),
    "half-offloaded": Job(
        "offloaded, with the budget at which auto_shard keeps half the units on the device",
        32,
        150e9,
        offloaded=True,
        memory="29GB",
    ),
    "muon": Job("32 ranks, 150 GB/s, Muon on the blocks' matrices", 32, 150e9, muon=True),
}


def pose_as_nccl() -> None:
    """Take the code path of NCCL, on nodes of 8 devices, where a rank has this machine's cores."""
    capabilities._TABLE["fake"] = capabilities._TABLE["nccl"]
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    all_cores = cores.share_of_cores()
    cores.share_of_cores = lambda: all_cores
    os.environ["LOCAL_WORLD_SIZE"] = "8"


def build(job: Job, case: Case, layers: int) -> tuple[Llama, list[Optimizer], Callable]:
    """The model, with its library's best optimizers and clipping."""
    library, model = LIBRARIES[case.arms[0]], Llama(layers)
    options = {"mp_policy": library.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    if job.offloaded:
        casting = {"cast_on_device": job.cast_on_device} if library is hp else {}
        options["offload_policy"] = library.CPUOffloadPolicy(**casting)
    if job.own_head:
        library.fully_shard(model.head, mesh=mesh_of(case), **options)
    if library is hp and job.memory:
        batch = torch.zeros(TOKENS, dtype=torch.int64)
        hp.auto_shard(model, mesh_of(case), memory=job.memory, batch=batch, **options)
    else:
        shard(library, model, mesh_of(case), **options)
    materialize(model, "cpu" if job.offloaded else "sim")
    matrices = dict.fromkeys(p for p in model.blocks.parameters() if job.muon and p.ndim == 2)
    others = [param for param in model.parameters() if param not in matrices]
    optim: Any = hp.optim if library is hp else torch.optim
    fastest = {"overlap": job.offloaded} if library is hp else {"fused": True}
    optimizers = [optim.AdamW(others, **ADAMW, **fastest)]
    optimizers += [optim.Muon(list(matrices))] if matrices else []
    return model, optimizers, (hp if library is hp else torch.nn.utils).clip_grad_norm_


def measure(job: Job, layers: int, trace: Path | None, case: Case) -> Result:
    """`case.rounds` steps, each timed on the device from one forward's end to the next one's."""
    pose_as_nccl()
    sim: Any = torch.get_device_module("sim")
    clipped, first = [], 0.0
    with simdevice.paced(job.speeds, time_host=bool(trace)) as timeline:
        model, optimizers, clip = build(job, case, layers)
        params = list(model.parameters())
        tokens = torch.zeros(TOKENS, dtype=torch.int64, device="sim")
        for step in range(WARMUP + case.rounds + 1):
            if step == WARMUP:
                sim.reset_peak_memory_stats()
            loss = model(tokens)
            sim.occupy(0, MARK)
            loss.backward()
            # No download overwrites the host's gradients, so only a falling limit keeps clipping.
            # It falls slowly, or they would soon be denormal, which the host is slow at.
            first = float(clip(params, 1e9)) if step == 0 else first
            limit = first * 0.9 ** (step + 1)
            clipped.append((clip(params, limit), limit))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        optimizers[0].state_dict()  # ends an update that is still running
    for norm, limit in clipped:
        if not limit < float(norm) < math.inf:
            raise RuntimeError(f"A norm of {float(norm)} does not make clipping at {limit} scale.")
    if trace:
        timeline.write_chrome_trace(trace)
    ends = [span.end for span in timeline.spans if span.name == MARK][WARMUP:]
    figures = account(timeline.spans, ends[0], ends[-1])
    return Result(
        job.summary,
        {case.arms[0]: [1000 * (later - earlier) for earlier, later in pairwise(ends)]},
        {case.arms[0]: sim.max_memory_allocated() / 2**20},
        {name: total / case.rounds for name, total in figures.items()},
    )


def account(spans: Sequence[Any], start: float, end: float) -> dict[str, float]:
    """The milliseconds of each kind of work that began between two moments."""
    totals = dict.fromkeys(["compute", "kernels", "beside", "link", "upload", "download"], 0.0)
    for span in spans:
        kernel = "beside" if span.lane else "kernels"
        kind = {"kernel": kernel, "collective": "link"}.get(span.kind, span.kind)
        if kind in totals and start <= span.start < end:
            totals[kind] += 1000 * span.seconds
    return totals
