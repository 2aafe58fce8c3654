"""A generation script written for FSDP2. Its model has no cache, and reads the last few tokens."""

from dataclasses import replace

import torch

from benchmarks.models import build_model
from benchmarks.unedited.steps import SIZE, shard_blocks, time_steps

WINDOW, NEW_TOKENS = 16, 8

model = build_model("gpt", replace(SIZE, tokens=WINDOW))
shard_blocks(model)


@torch.no_grad()
def generate(batch: torch.Tensor) -> torch.Tensor:
    """Returns the loss of the tokens that it chose."""
    tokens, loss = batch[:1, :WINDOW], torch.zeros(())
    for _ in range(NEW_TOKENS):
        best = model(tokens[:, -WINDOW:])[:, -1].log_softmax(-1).max(-1, keepdim=True)
        tokens, loss = torch.cat([tokens, best.indices], dim=1), loss - best.values.sum()
    return loss


time_steps(generate)
