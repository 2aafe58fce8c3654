"""The suites that `scripts/bench` knows by name."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks import torch_names
from benchmarks.cases import Case, Result
from benchmarks.features import measure_features
from benchmarks.host import WORLDS, measure_host_time, measure_start
from benchmarks.launch import Measure, launch
from benchmarks.muon import measure_muon
from benchmarks.namespaces import two_hosts
from benchmarks.shard_ops import measure_shard_ops
from benchmarks.slow_link import measure_slow_link
from benchmarks.training import measure_steps, measure_updates

# Short steps are noisier, and cheaper to repeat.
ROUNDS = {"deep": 25, "busy": 5}


@dataclass(frozen=True)
class Suite:
    summary: str
    measure: Measure = measure_steps
    arms: tuple[str, ...] = ("ours", "fsdp2")
    extra_arms: tuple[str, ...] = ("ours-adamw",)
    """Run only when asked for."""
    models: tuple[str, ...] = ("gpt", "llama")
    workloads: tuple[str, ...] = ("wide",)
    meshes: tuple[tuple[int, ...], ...] = ()
    """By default, all ranks in one dimension."""
    settings: dict[str, Any] = field(default_factory=dict)
    on_two_hosts: bool = False

    def cases(
        self,
        ranks: int,
        models: Sequence[str] | None = None,
        workloads: Sequence[str] | None = None,
        arms: Sequence[str] | None = None,
        **settings: Any,
    ) -> Iterator[Case]:
        offered = self.arms + self.extra_arms
        chosen = tuple(arm for arm in dict.fromkeys(arms or self.arms) if arm in offered)
        if not chosen:
            return
        for model, workload, mesh in itertools.product(
            models or self.models, workloads or self.workloads, self.meshes or [(ranks,)]
        ):
            rounds = ROUNDS.get(workload, Case.rounds)
            case = Case(chosen, mesh, model=model, workload=workload, rounds=rounds)
            yield dataclasses.replace(case, **(self.settings | settings))

    def run(self, case: Case, deadline: float = math.inf) -> Result:
        with two_hosts() if self.on_two_hosts else contextlib.nullcontext(()) as hosts:
            return launch(self.measure, case, hosts, deadline)


SUITES = {
    "step": Suite(
        "a training step, with fused AdamW",
        arms=("ours", "fsdp2", "ddp", "limit"),
        extra_arms=("ours-adamw", "ours-gloo", "deepspeed"),
        workloads=("wide", "deep", "busy"),
    ),
    "hsdp": Suite("a step on two replicas of two shards", meshes=((2, 2),)),
    "bf16-offload": Suite(
        "a step in bf16, with CPU offload",
        extra_arms=("ours-adamw", "ours-host-cast", "ours-device-cast"),
        settings={"bf16_offload": True},
    ),
    "bf16-offload-emulated": Suite(
        "the same, multiplying in fp32, for a processor without bf16 arithmetic",
        settings={"bf16_offload": True, "fp32_products": True},
    ),
    "no-reshard": Suite(
        "a step with reshard_after_forward=False and our AdamW",
        arms=("ours-adamw", "ddp", "fsdp2"),
        extra_arms=("ours", "limit"),
        settings={"reshard": False},
    ),
    "optimizer": Suite(
        "clip and optimizer step alone",
        measure_updates,
        arms=("ours-adamw", "ours", "fsdp2", "flat"),
        extra_arms=(),
        workloads=("deep",),
    ),
    "shard-ops": Suite(
        "torch's clipping, and optimizers that are not ours, on 290 small parameters",
        measure_shard_ops,
        extra_arms=(),
        models=("gpt",),
        meshes=((2,),),
        settings={"fake_peers": True, "rounds": 15},
    ),
    "muon": Suite(
        "Muon's step alone", measure_muon, extra_arms=(), models=("llama",), workloads=("eight",)
    ),
    "host": Suite(
        "host time that sharding adds to a unit, on the fake process group",
        measure_host_time,
        extra_arms=(),
        models=("gpt",),
        meshes=((max(WORLDS),),),
        settings={"fake_peers": True, "rounds": 51},
    ),
    "start": Suite(
        "wrapping and the first step, at ten times the units",
        measure_start,
        extra_arms=(),
        models=("gpt",),
        workloads=("deep",),
        settings={"rounds": 5},
    ),
    "one-of-eight": Suite(
        "one rank's memory and time in a world of eight, on the fake process group",
        extra_arms=("ours-adamw", "ours-host-cast", "ours-device-cast"),
        meshes=((8,),),
        settings={"fake_peers": True},
    ),
    "features": Suite(
        "a step in bf16 with fp32 reductions, under each option for accelerators",
        measure_features,
        arms=(
            "ours",
            "ours-fp32-wire",
            "ours-all-kept",
            "ours-activations",
            "ours-profiled",
            "fsdp2",
        ),
        extra_arms=(),
        settings={"rounds": 3},
    ),
    "offload-features": Suite(
        "the same with CPU offload, under each way of stepping",
        measure_features,
        arms=("ours-overlap", "ours", "ours-torch-adamw", "fsdp2"),
        extra_arms=(),
        settings={"rounds": 3, "bf16_offload": True},
    ),
    "torch-names": Suite(
        "torch's own AdamW and clipping, offload, accumulation, LoRA and generation",
        torch_names.measure_torch_names,
        arms=torch_names.ARMS,
        extra_arms=(),
        models=("llama",),
        settings={"rounds": 3},
    ),
    "slow-link": Suite(
        "communication hidden on a rate-limited link (needs root and iproute2)",
        measure_slow_link,
        models=("gpt",),
        workloads=("long",),
        meshes=((2,), (2, 1)),
        settings={"rounds": 11},
        on_two_hosts=True,
    ),
}
