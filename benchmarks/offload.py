"""What each way of saving device memory holds and moves, counted on the simulated device."""

import argparse
import contextlib
import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import fsdp

import hyper_parallel as hp
from benchmarks.arms import ADAMW, mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.launch import launch
from benchmarks.models import WORKLOADS, build_model, make_batch, next_token_loss

TECHNIQUES = (
    "none",
    "swap_optimizer",
    "offloaded()",
    "CPUOffloadPolicy",
    "FSDP2's CPUOffloadPolicy",
)
COLUMNS = ("device, peak", "device, between steps", "host", "moved a step")


def count(case: Case, technique: str) -> list[float]:
    """In bytes for each parameter of this rank's share, with bf16 compute and fp32 AdamW."""
    sim: Any = torch.get_device_module("sim")
    library: Any = fsdp if technique.startswith("FSDP2") else hp
    on_host = technique.endswith("CPUOffloadPolicy")
    model = build_model(case.model, case.size)
    share = sum(param.numel() for param in model.parameters()) / case.world_size
    options = {"offload_policy": library.CPUOffloadPolicy()} if on_host else {}
    policy = library.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    shard(library, model, mesh_of(case), mp_policy=policy, **options)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    if technique == "swap_optimizer":
        optimizer = hp.swap_optimizer(optimizer)
    batch = make_batch(case.size, torch.Generator()).to("sim")
    for _ in range(2):
        sim.reset_peak_memory_stats()
        moved = sim.h2d() + sim.d2h()
        next_token_loss(model, batch).backward()
        optimizer.step()
        host = sim.pinned_bytes()
        optimizer.zero_grad()
        lending = technique == "offloaded()"
        with hp.offloaded(model, optimizer) if lending else contextlib.nullcontext():
            between = sim.memory_allocated() - batch.nbytes
    if on_host:  # the optimizer's own state there is not pinned
        moments = (v for state in optimizer.state.values() for v in state.values() if v.ndim)
        host += sum(moment.to_local().nbytes for moment in moments)
    figures = sim.max_memory_allocated(), between, host, sim.h2d() + sim.d2h() - moved
    return [figure / share for figure in figures]


def measure(case: Case) -> Result:
    result = Result(case.label, {})
    for technique in case.arms:
        gc.collect()
        names = (f"{technique}: {column}" for column in COLUMNS)
        result.figures |= dict(zip(names, count(case, technique), strict=True))
    return result


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench offload", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="deep")
    workload = parser.parse_args(argv).workload
    result = launch(measure, Case(TECHNIQUES, (2,), workload=workload, device="sim"))
    print(f"{result.label}: bytes for each parameter of a rank's share")
    print(f"{'':26}" + "".join(f"{column:>24}" for column in COLUMNS))
    for technique in TECHNIQUES:
        figures = (result.figures[f"{technique}: {column}"] for column in COLUMNS)
        print(f"{technique:26}" + "".join(f"{figure:24.2f}" for figure in figures))
    return 0
