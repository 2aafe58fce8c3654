"""A mixture of experts with expert parallelism, trained by Muon beside AdamW.

torchrun --nproc-per-node 4 examples/experts_muon.py --ep 2 --save run

Run it again with another --ep: it goes on from that checkpoint.
"""

import argparse
import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import hyper_parallel as hp

VOCABULARY, WIDTH, EXPERTS, BATCH = 64, 32, 4, 128


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / WIDTH)

    def forward(self, rows: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        """`choices` count from this rank's first expert."""
        up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (self.up, self.down))
        out = torch.zeros_like(rows)
        for expert in range(len(up)):
            chosen = choices == expert
            out[chosen] = F.gelu(rows[chosen] @ up[expert]) @ down[expert]
        return out


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dense, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts()
        self.group: Any = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + F.gelu(self.dense(x))
        gates, choices = self.router(x).softmax(-1).max(-1)
        run = self.experts if self.group is None else self.dispatch
        return x + gates[:, None] * run(x, choices)

    def dispatch(self, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        """Send each row to the rank that has its expert, and bring the result back."""
        ranks, (choices, order) = self.group.size(), choices.sort(stable=True)
        counts = torch.bincount(choices // (EXPERTS // ranks), minlength=ranks)
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=self.group)
        sent, received = counts.tolist(), arriving.tolist()
        local = choices.new_empty(sum(received))
        dist.all_to_all_single(local, choices % (EXPERTS // ranks), received, sent, self.group)
        rows = all_to_all_single_autograd(x[order], received, sent, self.group)
        out = all_to_all_single_autograd(self.experts(rows, local), sent, received, self.group)
        return out[order.argsort()]


def build_model() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = (Block() for _ in range(2))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def build_optimizers(model: nn.Module, library: Any = hp.optim) -> list[torch.optim.Optimizer]:
    """Muon takes matrices only, and is meant for the hidden ones."""
    params = dict(model.named_parameters())
    hidden = [params.pop(name) for name in list(params) if name.endswith("dense.weight")]
    return [library.Muon(hidden, lr=0.02), library.AdamW(params.values(), lr=3e-3)]


def global_batch(step: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (BATCH,), generator=torch.Generator().manual_seed(step))


def loss_on(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(tokens), (tokens + 1) % VOCABULARY)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small mixture of experts with Muon.")
    parser.add_argument("--ep", type=int, default=2, choices=(1, 2, 4), help="expert ranks")
    parser.add_argument("--steps", type=int, default=20, help="steps to take in this run")
    parser.add_argument("--save", metavar="FOLDER", help="resume from there, and save at the end")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("launch it with torchrun, as in: torchrun --nproc-per-node 4 experts_muon.py")
    ranks = int(os.environ["WORLD_SIZE"])
    if ranks % args.ep or BATCH % ranks:
        parser.error(f"--ep must divide the {ranks} ranks, and they the batch of {BATCH}")

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type
    dense = hp.init_device_mesh(device, (ranks,), mesh_dim_names=("dp",))
    sparse = hp.init_device_mesh(device, (ranks // args.ep, args.ep), mesh_dim_names=("edp", "ep"))

    model = build_model()
    for block in (module for module in model if isinstance(module, Block)):
        block.group = sparse["ep"].get_group()
        for name, weight in list(block.experts.named_parameters()):
            spread = distribute_tensor(weight.detach(), sparse["ep"], [Shard(0)])
            setattr(block.experts, name, nn.Parameter(spread))
        # An expert sees tokens of all ranks, though fewer ranks hold it.
        experts: Any = hp.fully_shard(block.experts, sparse["edp"])
        experts.set_gradient_divide_factor(ranks)
        hp.fully_shard(block, dense)
    hp.fully_shard(model, dense)
    optimizers = build_optimizers(model)

    step = 0
    if args.save:
        with contextlib.suppress(FileNotFoundError):
            step = hp.load_checkpoint(args.save, model, optimizers)
    for _ in range(args.steps):
        step += 1
        loss = loss_on(model, global_batch(step).chunk(ranks)[dist.get_rank()].to(device))
        loss.backward()
        hp.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        if dist.get_rank() == 0:
            print(f"step {step}  loss {mean.item():.5f}", flush=True)
    if args.save:
        hp.save_checkpoint(args.save, model, optimizers, extra=step, keep=1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
