"""`GradScaler` keeps its scale and flag on the device, but offloaded gradients are not there."""

import functools

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, squares

SETTINGS = {"lr": 0.1, "eps": 1}  # with a large eps, Adam's update depends on the scale
TORCH_FUSED = functools.partial(torch.optim.AdamW, fused=True)


def swapped(params, **settings):
    return hp.swap_optimizer(TORCH_FUSED(params, **settings), hp.SwapOptimizerConfig(min_numel=1))


def train_with_a_scaler(device, make, scaler, *, offloads_root, clips):
    twins, offload = Twins(lambda: Net(depth=1)), {"offload_policy": hp.CPUOffloadPolicy()}
    hp.fully_shard(twins.model.blocks[0], mesh_of(device), **offload)
    hp.fully_shard(twins.model, mesh_of(device), **(offload if offloads_root else {}))
    optimizer = make(twins.model.parameters(), **SETTINGS)
    plain = torch.optim.AdamW(twins.plain.parameters(), **SETTINGS)
    for step in range(3):
        overflow = torch.inf if (step, twins.rank) == (1, 1) else 1
        scaler.scale(squares(twins.model, step, twins.rank) * overflow).backward()
        if clips:
            scaler.unscale_(optimizer)
            hp.clip_grad_norm_(twins.model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step != 1:
            (sum(squares(twins.plain, step, rank) for rank in range(2)) / 2).backward()
            torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1 if clips else torch.inf)
            plain.step()
            plain.zero_grad()
    assert scaler.get_scale() == 4
    twins.check_weights()


@on_ranks(2, devices=ALL_DEVICES)
def test_the_host_reads_the_scale_and_flag_once_they_have_arrived(device):
    """Emulated CUDA finds the races. The simulated device bills a read before our wait in it."""
    overlapping = functools.partial(hp.optim.AdamW, overlap=True, fused=True)
    for make, scaler, offloads_root, clips in [
        (torch.optim.AdamW, torch.amp.GradScaler, True, False),
        (TORCH_FUSED, torch.amp.GradScaler, True, False),
        (TORCH_FUSED, torch.amp.GradScaler, False, False),
        (TORCH_FUSED, ShardedGradScaler, False, True),
        (overlapping, torch.amp.GradScaler, False, False),
        (overlapping, ShardedGradScaler, True, True),
        (swapped, torch.amp.GradScaler, False, False),
    ]:
        made = scaler(device, init_scale=8)
        train_with_a_scaler(device, make, made, offloads_root=offloads_root, clips=clips)

    if device != "cpu":
        twins = Twins().sharded(mesh_of(device), offload_policy=hp.CPUOffloadPolicy())
        twins.backward()
        with pytest.raises(RuntimeError, match="Pass a float or a CPU tensor"):
            TORCH_FUSED(twins.model.parameters(), torch.tensor(0.1, device=device)).step()
