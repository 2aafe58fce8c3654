"""A training script written for FSDP2."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.models import build_model, next_token_loss
from benchmarks.unedited.steps import SIZE, time_steps

torch.distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
torch.manual_seed(0)
model = build_model("gpt", SIZE)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def step(batch: torch.Tensor) -> torch.Tensor:
    loss = next_token_loss(model, batch)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


time_steps(step)
