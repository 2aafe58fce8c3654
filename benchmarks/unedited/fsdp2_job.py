"""A training script written for FSDP2."""

import torch

from benchmarks.models import build_model, next_token_loss
from benchmarks.unedited.steps import SIZE, shard_blocks, time_steps

model = build_model("gpt", SIZE)
shard_blocks(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def step(batch: torch.Tensor) -> torch.Tensor:
    loss = next_token_loss(model, batch)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


time_steps(step)
