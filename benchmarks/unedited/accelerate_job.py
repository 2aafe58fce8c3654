"""A training script written for accelerate. fsdp2.yaml says how it is distributed."""

import torch
from accelerate import Accelerator

from benchmarks.models import build_model, next_token_loss
from benchmarks.unedited.steps import SIZE, time_steps

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = build_model("gpt", SIZE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
model, optimizer = accelerator.prepare(model, optimizer)


def step(batch: torch.Tensor) -> torch.Tensor:
    loss = next_token_loss(model, batch)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


time_steps(step)
