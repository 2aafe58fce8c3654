"""The jobs that are modelled."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.modelled.llama import LLAMA_8B, LLAMA_70B, Shape
from tests.simdevice import Speeds


@dataclass(frozen=True)
class Tuning:
    """Edits that ask for our own features. FSDP2 then gets its fastest AdamW, the fused one."""

    overlap: bool = False
    cast_on_device: bool = False
    memory: str | None = None
    """A budget for `auto_shard` to choose within. FSDP2 has nothing like it."""


@dataclass(frozen=True)
class Job:
    ranks: int
    tokens: int
    """A rank, in each forward."""
    speeds: Speeds
    shape: Shape = LLAMA_8B
    reduce_dtype: torch.dtype = torch.float32
    micro_batches: int = 1
    offloaded: bool = False
    lora_rank: int = 0
    recompute: bool = False
    forwards: int = 0
    """Without gradients, after each step. If there are any, only they are timed."""
    reshard_after_forward: bool | None = None
    muon: bool = False
    tuning: Tuning | None = None

    def but(self, **changes: Any) -> "Job":
        return replace(self, **changes)


_SLOW_NODE, _SLOW_NETWORK = Speeds(link=60e9), Speeds(network=50e9)
_RESIDENT = Job(32, 8192, Speeds(network=150e9))
_OFFLOAD = _RESIDENT.but(offloaded=True)
_GENERATE = Job(8, 16, Speeds(), forwards=32)

UNEDITED = {
    "resident": _RESIDENT,
    "slow-link": Job(8, 8192, _SLOW_NODE),
    "slow-link-bf16": Job(8, 4096, _SLOW_NODE, reduce_dtype=torch.bfloat16),
    "few-tokens": Job(32, 2048, _SLOW_NETWORK),
    "accumulate": Job(32, 4096, _SLOW_NETWORK, micro_batches=8),
    "offload": _OFFLOAD,
    "lora": Job(8, 2048, _SLOW_NODE, lora_rank=16),
    "lora-70b": Job(16, 2048, _SLOW_NETWORK, LLAMA_70B, lora_rank=16, recompute=True),
    "evaluate": Job(32, 4096, _SLOW_NETWORK, forwards=8),
    "generate": _GENERATE,
    "generate-kept": _GENERATE.but(reshard_after_forward=False),
}
TUNED = {
    "overlap": _OFFLOAD.but(tuning=Tuning(overlap=True)),
    "device-cast": _OFFLOAD.but(tuning=Tuning(overlap=True, cast_on_device=True)),
    # At this budget about half the units stay on the device.
    "half-offloaded": _OFFLOAD.but(tuning=Tuning(overlap=True, memory="29GB")),
    "muon": _RESIDENT.but(muon=True, tuning=Tuning()),
}
JOBS = UNEDITED | TUNED
