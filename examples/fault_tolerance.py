"""Replica groups that may die and come back, with torchft. Each is a sharded job of its own.

torchft_lighthouse --min_replicas 1 --bind localhost:29510
torchrun --master-port 29600 --nproc-per-node 2 examples/fault_tolerance.py --group 0
torchrun --master-port 29601 --nproc-per-node 2 examples/fault_tolerance.py --group 1

Kill one group, and the other goes on. Start it again, and it takes the other's state and rejoins.
"""

import argparse
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch import nn

import hyper_parallel as hp

WIDTH, BATCH = 15, 24
PATIENCE = timedelta(seconds=60)


def build_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 31), nn.Tanh(), nn.Linear(31, WIDTH))


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def batch_of(group: int, step: int) -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(100 * step + group))


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return (model(rows) - rows.flip(1)).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train one replica group of a torchft job.")
    parser.add_argument("--group", type=int, required=True, help="this group's number")
    parser.add_argument("--lighthouse", default="http://localhost:29510")
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("launch it with torchrun; the top of this file shows how")

    mesh = hp.init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    model = build_model()
    units: list[Any] = [hp.fully_shard(module, mesh) for module in (model[0], model)]
    optimizer = build_optimizer(model)

    def load_state(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    # Each rank averages and recovers with the ranks that hold the same shards in other groups.
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(PATIENCE),
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        load_state_dict=load_state,
        min_replica_size=1,
        use_async_quorum=False,
        replica_id=f"group{args.group}",
        lighthouse_addr=args.lighthouse,
        timeout=PATIENCE,
    )
    for unit in units:
        unit.set_all_reduce_hook(lambda gradients: manager.allreduce(gradients).wait())

    while manager.current_step() < args.steps:
        manager.start_quorum()
        step = manager.current_step()
        optimizer.zero_grad()
        loss = loss_on(model, batch_of(args.group, step).chunk(mesh.size())[dist.get_rank()])
        loss.backward()
        mean = loss.detach() / mesh.size()
        dist.all_reduce(mean)
        if manager.should_commit():  # not if a group has died during this step
            optimizer.step()
            if dist.get_rank() == 0:
                groups = manager.num_participants()
                print(f"step {step}  groups {groups}  loss {mean.item():.6f}", flush=True)
    manager.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
