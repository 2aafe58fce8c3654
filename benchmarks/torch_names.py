"""Jobs that use only torch's optimizer and clipping, on any device. These run on every rank."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from benchmarks.arms import ADAMW, LIBRARIES, check_losses_agree
from benchmarks.cases import Case, Result
from benchmarks.features import FSDP2
from benchmarks.models import add_adapters, make_batch, next_token_loss
from benchmarks.timing import Timed, interleave

ARMS = ("fsdp2", "ours", "ours-auto")
FORWARDS = 8


@dataclass(frozen=True)
class Job:
    timed: str = "step"
    """The method of `Script` that is timed."""
    prepare: str | None = None
    """One that runs before it, off the clock."""
    micro_batches: int = 1
    lora: bool = False
    offloaded: bool = False
    kept: bool = False


JOBS = {
    "clip and step": Job("update", prepare="renew_gradients"),
    "offload": Job(offloaded=True),
    "accumulate": Job(micro_batches=4),
    "LoRA": Job(lora=True),
    "generate": Job("infer", prepare="step"),
    "generate, kept": Job("infer", prepare="step", kept=True),
}


class Script(FSDP2):
    """It names each library's `fully_shard`, as `replace_fsdp2` would leave no FSDP2 to time."""

    def __init__(self, case: Case, job: Job, arm: str) -> None:
        self.job, self.library = job, LIBRARIES[arm.removesuffix("-auto")]
        super().__init__(replace(case, bf16_offload=job.offloaded))
        if arm == "ours-auto":
            self.model.set_memory_budget("auto")

    def options(self) -> dict[str, Any]:
        return super().options() | ({"reshard_after_forward": False} if self.job.kept else {})

    def wrap(self, model: nn.Module) -> Any:
        if self.job.lora:
            add_adapters(model.bfloat16())
        return super().wrap(model)

    def stepped_parameters(self) -> Iterable[torch.Tensor]:
        return (param for param in self.model.parameters() if param.requires_grad)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters, **ADAMW)

    def compute_gradients(self) -> None:
        for _ in range(self.job.micro_batches):
            super().compute_gradients()

    def renew_gradients(self) -> None:
        self.optimizer.zero_grad()
        self.compute_gradients()

    @torch.no_grad()
    def infer(self) -> None:
        """Forwards of one sequence on unchanged weights, each read by the host."""
        for _ in range(FORWARDS):
            sequence = make_batch(self.case.size, self.batches)[:1].to(self.case.device)
            self.losses.append(next_token_loss(self.model, sequence).cpu())

    def timed(self) -> Timed:
        run, prepare = getattr(self, self.job.timed), self.job.prepare
        return Timed(run, getattr(self, prepare)) if prepare else Timed(run)


def measure_torch_names(case: Case) -> Result:
    result = Result(case.label, {}, compared=False)
    for name, job in JOBS.items():
        scripts = {arm: Script(case, job, arm) for arm in case.arms}
        arms = {arm: script.timed() for arm, script in scripts.items()}
        found = Result(name, interleave(arms, case.rounds, case.device, warmup=3))
        if not case.fake_peers:
            check_losses_agree(case, scripts, in_bf16=True)
        result.samples_ms |= {f"{name}: {arm}": ms for arm, ms in found.samples_ms.items()}
        result.figures |= {f"{name}: {label}": r for label, r in found.over("fsdp2").items()}
    return result
