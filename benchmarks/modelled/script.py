"""The training script that every arm runs. It knows only torch's names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from benchmarks.modelled.jobs import Job
from benchmarks.modelled.llama import Llama, add_adapters


class Script:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.model = Llama(job.shape, job.recompute)
        if job.lora_rank:
            add_adapters(self.model, job.lora_rank)
        self.shard(**self.options())
        self.model.to_empty(device=self.device_of_shards())
        for param in self.model.parameters():
            nn.init.constant_(param, 0.02)
        self.params = [param for param in self.model.parameters() if param.requires_grad]
        in_blocks = self.model.blocks.parameters()
        matrices = dict.fromkeys(param for param in in_blocks if job.muon and param.ndim == 2)
        self.optimizers = [self.adamw([param for param in self.params if param not in matrices])]
        self.optimizers += [self.muon(list(matrices))] if matrices else []
        self.tokens = torch.zeros(job.tokens, dtype=torch.int64, device="sim")

    def options(self) -> dict[str, Any]:
        job = self.job
        options: dict[str, Any] = {
            "mesh": init_device_mesh("sim", (job.ranks,)),
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16, job.reduce_dtype),
        }
        if job.offloaded:
            options["offload_policy"] = CPUOffloadPolicy()
        if job.reshard_after_forward is not None:
            options["reshard_after_forward"] = job.reshard_after_forward
        return options

    def shard(self, **options: Any) -> None:
        for module in (*self.model.blocks, self.model):
            fully_shard(module, **options)

    def device_of_shards(self) -> str:
        return "cpu" if self.job.offloaded else "sim"

    def adamw(self, params: list[Tensor]) -> Optimizer:
        if self.job.tuning:
            return torch.optim.AdamW(params, fused=True)
        return torch.optim.AdamW(params)

    def muon(self, params: list[Tensor]) -> Optimizer:
        return torch.optim.Muon(params)

    def clip(self, limit: float) -> Tensor:
        return nn.utils.clip_grad_norm_(self.params, limit)

    def step(self, limit: float) -> Tensor:
        """Returns the gradients' norm before it was clipped to `limit`."""
        for _ in range(self.job.micro_batches):
            loss = self.model(self.tokens)
            loss.backward()
        norm = self.clip(limit)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        return norm

    @torch.no_grad()
    def infer(self) -> None:
        """Each result is read, as evaluation does to add it up and generation to know its end."""
        for _ in range(self.job.forwards):
            self.model(self.tokens).item()
