"""HSDP over torch's tensor parallelism, on a mesh of (replicate, shard, tp).

torchrun --nproc-per-node 8 examples/hsdp_tp.py --replicas 2 --tp 2

The global batch is the same on every mesh, so the losses are too.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as hp

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 64, 64, 8, 16, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        # -1 heads: under tensor parallelism a rank has only some of them.
        query, key, value = (
            layer(normed).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def build_model() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = (Block() for _ in range(2))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def global_batch(step: int) -> torch.Tensor:
    """Rows that count upwards from a random start."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(LENGTH + 1)) % VOCABULARY


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer with HSDP and TP.")
    parser.add_argument("--replicas", type=int, default=1, help="copies of the sharded model")
    parser.add_argument("--tp", type=int, default=2, choices=(1, 2, 4, 8), help="ranks a layer")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("launch it with torchrun, as in: torchrun --nproc-per-node 4 hsdp_tp.py")
    ranks = int(os.environ["WORLD_SIZE"])
    if args.replicas < 1 or ranks % (args.replicas * args.tp):
        parser.error(f"--replicas times --tp must divide the {ranks} ranks")
    data_ranks = ranks // args.tp
    if BATCH % data_ranks:
        parser.error(f"{data_ranks} data-parallel ranks cannot share a batch of {BATCH} equally")

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type
    shape = (args.replicas, data_ranks // args.replicas, args.tp)
    mesh = hp.init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard", "tp"))

    # Tensor parallelism first, then sharding over the other two dimensions.
    model = build_model()
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in list(model)[1:-1]:
        parallelize_module(
            block, mesh["tp"], {**plan, "out": RowwiseParallel(), "down": RowwiseParallel()}
        )
    hp.auto_shard(model, mesh["replicate", "shard"])
    optimizer = hp.optim.AdamW(model.parameters(), lr=3e-3)

    for step in range(1, args.steps + 1):
        # The ranks of one TP group must see the same rows.
        rows = global_batch(step).chunk(data_ranks)[dist.get_rank() // args.tp]
        loss = loss_on(model, rows.to(device))
        loss.backward()
        hp.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        if dist.get_rank() == 0:
            print(f"step {step}  loss {mean.item():.5f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
