"""Starting with no process group, and on torch's fake one."""

import os

import torch
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.sharding.unit.blank_buffers import blank_buffers
from hyper_parallel.torch_internals.fake_group import start_fake_group
from tests.ranks import on_ranks
from tests.support.oracle import Net, Twins, mesh_of, shard, squares


@on_ranks(1, isolated=True)
def test_plain_python_is_a_world_of_one():
    twins = Twins()
    dist.destroy_process_group()
    for name in "RANK", "WORLD_SIZE", "LOCAL_RANK":
        del os.environ[name]
    twins.sharded(None).train()
    assert dist.get_world_size() == 1


@on_ranks(1, isolated=True)
def test_the_fake_group_needs_no_peers():
    dist.destroy_process_group()
    start_fake_group(1024)
    for shape in (1024,), (4, 256):
        model = shard(Net(), mesh_of("cpu", shape))
        for _ in range(2):
            squares(model, 0, 0).backward()
            hp.clip_grad_norm_(model.parameters(), 1.0)
        assert all(len(param.grad.to_local()) == 1 for param in model.parameters())


@on_ranks(1)
def test_buffers_that_to_empty_left_blank_are_known():
    with torch.device("meta"):
        model = Net()
        for name in "written", "through_data", "replaced", "blank":
            model.blocks[0].register_buffer(name, torch.ones(2))
    block = shard(model, mesh_of("cpu")).to_empty(device="cpu").blocks[0]
    block.written.fill_(1)
    block.through_data.data.fill_(1)
    block.replaced = torch.ones(2)
    assert blank_buffers(model) == blank_buffers(model.double()) == ["blocks.0.blank"]
