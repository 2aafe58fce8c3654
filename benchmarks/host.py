"""The host's work for each unit, as ranks and units grow."""

import gc
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from benchmarks.arms import LIBRARIES, mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.models import Workload, build_model, make_batch, next_token_loss
from benchmarks.timing import Timed, interleave

WORLDS = (8, 64, 1024)
UNITS = 32


class Affine(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(max(WORLDS)))
        self.bias = nn.Parameter(torch.zeros(max(WORLDS)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.bias, x, self.weight)


class Skeleton(nn.Module):
    """Units with a GPT block's twelve parameters, but only 48 KiB, the same in every world."""

    def __init__(self) -> None:
        super().__init__()
        units = (nn.Sequential(*(Affine() for _ in range(6))) for _ in range(UNITS))
        self.blocks = nn.Sequential(*units)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.blocks(x)


def stop_fake_copies(device: str) -> torch.library.Library:
    """Make gathers and reduce-scatters return at once, for as long as the result is kept.

    The fake backend loops over the ranks to fill its output, which no real backend does on the
    host, and which at 1,024 ranks takes far longer than what is being measured.
    """
    work = dist.all_reduce(torch.zeros(1), async_op=True).boxed()
    key = {"cpu": "CPU", "cuda": "CUDA"}.get(device, "PrivateUse1")
    operators = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are being replaced
        for name in ("_allgather_base_", "_reduce_scatter_base_"):
            operators.impl(name, lambda output, *_: (output, work), key)
        for name in ("allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"):
            operators.impl(name, lambda *_: work, key)
    return operators


def measure_host_time(case: Case) -> Result:
    """Forward and backward on the fake process group, less the same on the plain model."""
    torch.set_flush_denormal(True)  # gathered weights are whatever the buffer held
    operators = stop_fake_copies(case.device)
    x = torch.ones(max(WORLDS), device=case.device)

    def timed(model: nn.Module) -> Timed:
        return Timed(lambda: model(x).sum().backward(), model.zero_grad)

    arms = {"plain": timed(Skeleton().to(case.device))}
    for world in WORLDS:
        mesh = DeviceMesh.from_group(dist.new_group(list(range(world))), case.device)
        for arm in case.arms:
            model = Skeleton()
            shard(LIBRARIES[arm], model, mesh)
            arms[f"{arm}, {world} ranks"] = timed(model)
    result = Result(f"{UNITS} units", interleave(arms, case.rounds, case.device), compared=False)
    del operators

    medians = result.median_ms
    plain = medians.pop("plain")
    added = {name: (time - plain) * 1000 / UNITS for name, time in medians.items()}
    result.figures = {f"{name}: microseconds added to a unit": time for name, time in added.items()}
    for arm in case.arms:
        growth = added[f"{arm}, 1024 ranks"] / added[f"{arm}, 8 ranks"]
        result.figures[f"{arm}: 1024 ranks over 8"] = growth
    if set(case.arms) == set(LIBRARIES):
        share = added["ours, 64 ranks"] / added["fsdp2, 64 ranks"]
        result.figures["ours over fsdp2 at 64 ranks"] = share
    return result


def measure_start(case: Case) -> Result:
    """Wrapping and the first forward and backward, on blocks too narrow for bytes to matter."""

    def timed(library: Any, units: int) -> Timed:
        size = Workload(dim=64, layers=units, vocab=64, tokens=16)
        batch = make_batch(size, torch.Generator()).to(case.device)
        models: list[nn.Module] = []

        def build() -> None:
            models[:] = [build_model(case.model, size)]
            gc.collect()

        def start() -> None:
            shard(library, models[0], mesh_of(case))
            next_token_loss(models[0], batch).backward()

        return Timed(start, build)

    few = case.size.layers
    arms = {
        f"{arm}, {units} units": timed(LIBRARIES[arm], units)
        for arm in case.arms
        for units in (few, 10 * few)
    }
    result = Result(case.label, interleave(arms, case.rounds, case.device, 1), compared=False)
    medians = result.median_ms
    for arm in case.arms:
        growth = medians[f"{arm}, {10 * few} units"] / medians[f"{arm}, {few} units"]
        result.figures[f"{arm}: time at 10x the units"] = growth
    return result
