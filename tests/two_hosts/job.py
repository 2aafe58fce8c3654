"""One rank of an HSDP (2, 2) job that resumes from its checkpoint, as a user would write it."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.comm.groups import state_of

STEPS, SAVE_EVERY = 30, 5


def note(folder, event, **facts):
    """One short append is atomic, so all ranks share a file."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    who = {"rank": int(os.environ["RANK"]), "pid": os.getpid(), "attempt": attempt}
    with open(folder / "events", "a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), **who, **facts}) + "\n")


def train(folder):
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(67, 67), nn.Tanh(), nn.Dropout(0.1)) for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Linear(67, 1))
    for module in (*blocks, model):
        hp.fully_shard(module, mesh)
    optimizer = hp.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())

    done = 0
    try:
        extra = hp.load_checkpoint(folder / "saves", model, optimizer)
        done = extra["step"]
        torch.set_rng_state(extra["rng"])
    except FileNotFoundError:
        pass
    note(folder, "started", step=done)
    for step in range(done + 1, STEPS + 1):
        batch = torch.randn(16, 67)
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        hp.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            extra = {"step": step, "rng": torch.get_rng_state()}
            hp.save_checkpoint(folder / "saves", model, optimizer, extra=extra, keep=2)
        note(folder, "stepped", step=step)
        time.sleep(0.05)  # so that the kill lands before the job is over

    shares = {dim: state_of(mesh.get_group(dim)).link is not None for dim in ("replicate", "shard")}
    assert shares == {"replicate": False, "shard": True}, f"Shared memory was used on {shares}"
    weights = {name: param.full_tensor() for name, param in model.named_parameters()}
    torch.save(weights, folder / f"weights-{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        train(Path(sys.argv[1]))
    except Exception as error:
        note(Path(sys.argv[1]), "raised", error=str(error).partition(". ")[0].split("] ", 1)[-1])
        raise
