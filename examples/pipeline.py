"""A transformer cut into pipeline stages, each of them sharded, with one checkpoint for all.

torchrun --nproc-per-node 4 examples/pipeline.py --stages 2 --save run

Run it again with another --stages: it goes on from that checkpoint, with the same losses.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import hyper_parallel as hp

VOCABULARY, WIDTH, LENGTH, BATCH, MICRO_BATCHES = 64, 32, 16, 16, 4


class Layers(nn.ModuleDict):
    """Any run of the model's layers, under the names that they have in the whole."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.values():
            x = layer(x)
        return x


class Block(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        return super().forward(x, mask, is_causal=True)


def build_stage(index: int, count: int) -> Layers:
    torch.manual_seed(0)
    layers = [
        ("embed", nn.Embedding(VOCABULARY, WIDTH)),
        *((f"block{number}", Block()) for number in range(2)),
        ("head", nn.Linear(WIDTH, VOCABULARY)),
    ]
    each = len(layers) // count
    return Layers(dict(layers[index * each : (index + 1) * each]))


def global_batch(step: int) -> torch.Tensor:
    """Rows that count upwards from a random start."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(LENGTH + 1)) % VOCABULARY


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer in sharded stages.")
    parser.add_argument("--stages", type=int, default=2, choices=(1, 2, 4))
    parser.add_argument("--steps", type=int, default=20, help="steps to take in this run")
    parser.add_argument("--save", metavar="FOLDER", help="resume from there, and save at the end")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("launch it with torchrun, as in: torchrun --nproc-per-node 4 pipeline.py")
    data_ranks, left_over = divmod(int(os.environ["WORLD_SIZE"]), args.stages)
    if left_over or BATCH % (data_ranks * MICRO_BATCHES):
        parser.error(f"each of the {args.stages} stages needs the same number of ranks: 1, 2 or 4")

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type
    mesh = hp.init_device_mesh(device, (args.stages, data_ranks), mesh_dim_names=("pp", "dp"))
    pp, dp = mesh["pp"], mesh["dp"]

    part = build_stage(pp.get_local_rank(), args.stages)
    for module in (*part.values(), part):
        # Many micro-batches then share one gather.
        hp.fully_shard(module, dp, reshard_after_forward=False)
    optimizer = hp.optim.AdamW(part.parameters(), lr=3e-3)
    stage = PipelineStage(
        part, pp.get_local_rank(), args.stages, torch.device(device), group=pp.get_group()
    )
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=next_token_loss)

    # A list says that other ranks hold other layers.
    step = 0
    if args.save:
        with contextlib.suppress(FileNotFoundError):
            step = hp.load_checkpoint(args.save, [part], optimizer)
    for _ in range(args.steps):
        step += 1
        rows = global_batch(step).chunk(data_ranks)[dp.get_local_rank()].to(device)
        losses: list[torch.Tensor] = []
        inputs = [rows[:, :-1].contiguous()] if stage.is_first else []  # older stages check strides
        schedule.step(*inputs, target=rows[:, 1:] if stage.is_last else None, losses=losses)
        hp.clip_grad_norm_(part.parameters(), 1.0, pp_mesh=pp)
        optimizer.step()
        optimizer.zero_grad()
        total = sum(losses, torch.zeros((), device=device)).detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}  loss {total.item() / data_ranks / MICRO_BATCHES:.5f}", flush=True)
    if args.save:
        hp.save_checkpoint(args.save, [part], optimizer, extra=step, keep=1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
