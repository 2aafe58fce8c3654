"""The main job, which scripts/check-package runs on two ranks where only torch is installed."""

import copy
import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp


def check_installation():
    package = Path(hp.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
    assert (package / "py.typed").is_file(), "py.typed was not shipped"
    for extra in ("numpy", "safetensors", "transformers"):
        assert importlib.util.find_spec(extra) is None, f"{extra} was installed, though an extra"
    for name in hp.__all__:
        getattr(hp, name)
    for module in pkgutil.walk_packages(hp.__path__, "hyper_parallel."):
        if {"mindspore", "__main__"}.isdisjoint(module.name.split(".")):
            importlib.import_module(module.name)


def build():
    blocks = [nn.Sequential(nn.Linear(15, 15), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Linear(15, 1))


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).square().mean().backward()
        hp.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def sharded(model, mesh):
    hp.auto_shard(model, mesh)
    return model, hp.optim.AdamW(model.parameters())


def main(saves):
    check_installation()
    mesh = hp.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    plain, batches = build(), torch.randn(4, 2, 8, 15)
    own = batches[:, dist.get_rank()]
    assert hp.plan(plain, devices=2, memory="1GB", batch=own[0]).best is not None
    model, optimizer = sharded(copy.deepcopy(plain), mesh)
    reference = torch.optim.AdamW(plain.parameters())

    train(model, optimizer, own[:2])
    train(plain, reference, batches[:2])
    state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
    torch.testing.assert_close(state["state"], reference.state_dict()["state"])
    hp.save_checkpoint(saves, model, optimizer, extra={"step": 2})

    model, optimizer = sharded(build(), mesh)
    assert hp.load_checkpoint(saves, model, optimizer) == {"step": 2}
    train(model, optimizer, own[2:])
    train(plain, reference, batches[2:])
    for shard, whole in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(shard.full_tensor(), whole)
    if dist.get_rank() == 0:
        print(hp.summary(model))
        print("Trained, consolidated, saved and resumed as one process does.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
