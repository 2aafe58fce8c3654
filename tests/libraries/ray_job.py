"""A job for Ray Train that is written for FSDP2. `ray_cluster.py` launches it."""

import os
import sys
from pathlib import Path

import ray

STEPS, SAVE_AFTER = 4, 2


def users_hook():
    os.environ["USERS_HOOK"] = "ran"


def loop(config):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    from tests.integrations.switching import sharder_of, trained_weights
    from tests.support.oracle import DIM, Net

    folder, rank = config["folder"], ray.train.get_context().get_world_rank()
    save = ray.train.get_checkpoint()
    torch.manual_seed(0 if save is None else 1)
    model = Net()
    for unit in (*model.blocks, model):
        fully_shard(unit)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if save is not None:
        dcp.load(loaded := state(), checkpoint_id=save.path)
        parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
        set_state_dict(model, optimizer, **parts)
    for step in range(0 if save is None else SAVE_AFTER, STEPS):
        rows = torch.randn(4, DIM, generator=torch.Generator().manual_seed(10 * step + rank))
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == SAVE_AFTER:
            dcp.save(state(), checkpoint_id=folder / "save")
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder / "save"))
            if config["fails"]:
                ray.train.get_all_reported_checkpoints()  # waits until Ray has taken it
                raise RuntimeError("This failure is planned.")
    seen = {"sharder": sharder_of(model), "resumed": save is not None}
    if seen["sharder"] == "ours":
        seen["memory"] = sys.modules["hyper_parallel"].get_hsdp_state(model).unit.settings.memory
    seen["hook"] = os.environ.get("USERS_HOOK")
    torch.save((trained_weights(model), seen), folder / f"end{rank}.pt")


def train(address, folder, name):
    import ray.train.torch

    ray.init(address, runtime_env={"worker_process_setup_hook": users_hook})
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config={"folder": folder / name, "fails": name == "ours"},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=str(folder), failure_config=ray.train.FailureConfig(max_failures=1)
        ),
    ).fit()


def shard_nothing(address):
    def look():
        fsdp2 = sys.modules["hyper_parallel.integrations.fsdp2"]
        return fsdp2._is_on, os.environ["USERS_HOOK"], os.environ["SUBMITTED"]

    ray.init(address)
    print("the worker saw", ray.get(ray.remote(look).remote()))
    ray.shutdown()


if __name__ == "__main__":
    address, folder, name = sys.argv[1:]
    if name == "idle":
        shard_nothing(address)
    else:
        train(address, Path(folder), name)
