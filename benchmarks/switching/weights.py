"""`whole_parameters`, beside other ways to gather the same bytes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp

import hyper_parallel as hp
from benchmarks.arms import mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.models import build_model
from benchmarks.timing import Timed, interleave


def measure(case: Case) -> Result:
    ours, theirs = (build_model(case.model, case.size) for _ in range(2))
    shard(hp, ours, mesh_of(case))
    shard(fsdp, theirs, mesh_of(case))
    units: list[Any] = [*ours.blocks, ours]
    states: list[Any] = [hp.get_hsdp_state(unit) for unit in units]
    sizes = [sum(each.sharded_param.numel() for each in state.hsdp_params) for state in states]
    shards = [torch.ones(size // case.world_size) for size in sizes]
    room = torch.empty(max(sizes))
    params: list[Any] = list(theirs.parameters())

    def hand_over() -> None:
        for _ in hp.whole_parameters(ours):
            pass

    def all_gather() -> None:
        for each in shards:
            dist.all_gather_into_tensor(room[: len(each) * case.world_size], each)

    def unshard() -> None:
        for unit in units:
            unit.unshard()
            unit.reshard()

    def full_tensors() -> None:
        for param in params:
            param.detach().full_tensor()

    runs: dict[str, Callable[[], None]] = {
        "ours, whole_parameters": hand_over,
        "all-gather, memory reused": all_gather,
        "our unshard and reshard": unshard,
        "FSDP2, full_tensor": full_tensors,
    }
    arms = {name: Timed(run) for name, run in runs.items()}
    return Result(case.label, interleave(arms, case.rounds, case.device))
