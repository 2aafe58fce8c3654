"""One arm of a job, as one rank on the paced device. This runs in a process of its own."""

import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import hyper_parallel as hp
from benchmarks.cases import Case, Result
from benchmarks.modelled.jobs import Job, Tuning
from benchmarks.modelled.script import Script
from hyper_parallel.device import capabilities
from hyper_parallel.host import cores
from tests import simdevice

ARMS = ("fsdp2", "ours", "auto")
WARMUP = 3
"""The first step makes the optimizer's state, the second prefetches, and a budget goes by both."""
TIMES = ("compute", "kernels", "beside", "collectives", "upload", "download", "host waits")
BYTES = ("links", "network")
MARK = "timing starts or stops"


class TunedScript(Script):
    """The script after the edits that ask for our optimizers, clipping and options."""

    def __init__(self, job: Job, tuning: Tuning) -> None:
        self.tuning = tuning
        super().__init__(job)

    def shard(self, **options: Any) -> None:
        if self.job.offloaded:
            casting = self.tuning.cast_on_device
            options["offload_policy"] = hp.CPUOffloadPolicy(cast_on_device=casting)
        if self.tuning.memory:
            batch = torch.zeros(self.job.tokens, dtype=torch.int64)
            hp.auto_shard(self.model, memory=self.tuning.memory, batch=batch, **options)
        else:
            super().shard(**options)

    def device_of_shards(self) -> str:
        """A plan may offload nothing. What it does offload goes to the host by itself."""
        return "sim" if self.tuning.memory else super().device_of_shards()

    def adamw(self, params: list[Tensor]) -> Optimizer:
        return hp.optim.AdamW(params, overlap=self.tuning.overlap)

    def muon(self, params: list[Tensor]) -> Optimizer:
        return hp.optim.Muon(params)

    def clip(self, limit: float) -> Tensor:
        return hp.clip_grad_norm_(self.params, limit)


def pose_as_nccl(devices_per_node: int) -> None:
    """Take the code path of NCCL, on nodes of that size, where a rank has this machine's cores."""
    capabilities._TABLE["fake"] = capabilities._TABLE["nccl"]
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    all_cores = cores.share_of_cores()
    cores.share_of_cores = lambda: all_cores
    os.environ["LOCAL_WORLD_SIZE"] = str(devices_per_node)


def start(job: Job, arm: str) -> Script:
    if arm == "fsdp2":
        return Script(job)
    hp.replace_fsdp2(**({"memory": "auto"} if arm == "auto" else {}))
    return TunedScript(job, job.tuning) if job.tuning else Script(job)


def train(script: Script, steps: int) -> None:
    """Marks the start and the end of what is timed in each step."""
    job, sim = script.job, torch.get_device_module("sim")
    limit, clipped = 1.0, []
    for step in range(steps):
        if not job.forwards:
            sim.occupy(0, MARK)
        norm = script.step(limit)
        if job.forwards:
            sim.occupy(0, MARK)
            script.infer()
        sim.occupy(0, MARK)
        if job.offloaded:
            # The host may skip a scaling by 1. No download overwrites its gradients, so only a
            # falling limit keeps clipping. It falls slowly, or they would soon be denormal.
            clipped += [(norm, limit)] if step else []
            limit = 0.9 * (limit if step else min(float(norm), limit))
    script.optimizers[0].state_dict()  # ends an update that is still running
    for norm, limit in clipped:
        if not limit < float(norm) < math.inf:
            raise RuntimeError(f"A norm of {float(norm)} does not make clipping at {limit} scale.")


def measure(job: Job, memory: int, trace: Path | None, case: Case) -> Result:
    """`case.rounds` steps after the warm-up. Figures are for a step, or for one of its forwards."""
    (arm,) = case.arms
    pose_as_nccl(job.speeds.devices_per_node)
    sim = torch.get_device_module("sim")
    sim.set_total_memory(memory)
    # An offloaded job computes on the host, on several threads, which only a real clock can time.
    host = None if job.offloaded else simdevice.HostCosts()
    with simdevice.paced(job.speeds, host=host, time_host=bool(trace)) as timeline:
        train(start(job, arm), WARMUP + case.rounds)
    if trace:
        timeline.write_chrome_trace(trace)
    marks = [span.end for span in timeline.spans if span.name == MARK][2 * WARMUP :]
    periods, parts = list(zip(marks[::2], marks[1::2], strict=True)), job.forwards or 1
    totals = account(timeline.spans, periods)
    return Result(
        arm,
        {arm: [1000 * (end - begin) / parts for begin, end in periods]},
        {arm: sim.highest_memory_allocated() / 2**20},
        {name: total / case.rounds / parts for name, total in totals.items()},
    )


def account(spans: Sequence[Any], periods: Sequence[tuple[float, float]]) -> dict[str, float]:
    """The milliseconds of each kind of work that began in these periods, and its gigabytes."""
    totals, this_thread = dict.fromkeys(TIMES + BYTES, 0.0), threading.get_native_id()
    for span in spans:
        kind = {
            "kernel": "beside" if span.lane else "kernels",
            "collective": "collectives",
            "wait": "host waits" if span.lane == this_thread else None,
        }.get(span.kind, span.kind)
        if kind in totals and any(begin <= span.start < end for begin, end in periods):
            totals[kind] += 1000 * span.seconds
            if span.kind == "collective":
                totals["links"] += span.nbytes / 1e9
                totals["network"] += span.network_bytes / 1e9
    return totals
