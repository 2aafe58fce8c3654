"""A LoRA script written for FSDP2."""

import torch

from benchmarks.models import add_adapters, build_model, next_token_loss
from benchmarks.unedited.steps import SIZE, shard_blocks, time_steps

model = build_model("gpt", SIZE)
add_adapters(model)
shard_blocks(model)
adapters = [param for param in model.parameters() if param.requires_grad]
optimizer = torch.optim.AdamW(adapters, lr=1e-3)


def step(batch: torch.Tensor) -> torch.Tensor:
    loss = next_token_loss(model, batch)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(adapters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


time_steps(step)
