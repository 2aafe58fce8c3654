"""What it costs to keep ranks in one order, on the backends where that is dear."""

import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from tests import emulated_cuda, simdevice
from tests.ranks import EMULATED_CUDA, on_ranks
from tests.support.oracle import DIM, Net, Twins, mesh_of, sgd, squares


@pytest.mark.parametrize("inner_units", [False, True])
@on_ranks(2, devices=EMULATED_CUDA)
def test_the_first_steps_seldom_block_the_host(device, inner_units):
    model, mesh = Net(depth=24), mesh_of(device)
    for block in model.blocks:
        for unit in (block[0], block) if inner_units else (block,):
            hp.fully_shard(unit, mesh)
    optimizer, x = sgd(hp.fully_shard(model, mesh)), torch.ones(4, DIM, device=device)
    for most in 30 if inner_units else 20, 5, 0:
        with emulated_cuda.counting() as counts:
            model(x).sum().backward()
            hp.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert counts["host_syncs"] <= most


@on_ranks(2, devices=("sim",), isolated=True)
def test_a_store_without_check_still_tells_who_departed(device):
    with simdevice.hccl_limits():
        twins = Twins().sharded(mesh_of(device)).train(steps=2)
        if dist.get_rank() == 1:
            del twins.model.blocks[1]
        with pytest.raises(RuntimeError, match=r"rank 1 runs blocks\.2, but rank 0 runs blocks\.1"):
            squares(twins.model, 0, 0)
