"""What the first forward sets up, and the mistakes that it names on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.sharding.unit.blank_buffers import blank_buffers
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, sgd, shard, squares


@on_ranks(2, devices=ALL_DEVICES)
def test_parameters_left_on_meta_are_listed(device):
    with torch.device("meta"):
        model = shard(Net(), mesh_of(device))
    model.blocks.to_empty(device=device)
    if dist.get_rank() == 0:
        model.head.to_empty(device=device)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"to_empty\(device='{device}'\)") as raised:
            model(batch(0, 0, model))
        assert "stem.weight (meta)\n  stem.bias (meta)" in str(raised.value)
        assert "blocks" not in str(raised.value)
    model.to_empty(device=device)
    assert model(batch(0, 0, model)).shape == (4, 2)


@on_ranks(2, devices=ACCELERATORS)
def test_offloaded_parameters_on_the_device_are_listed(device):
    twins = Twins().sharded(mesh_of(device), offload_policy=hp.CPUOffloadPolicy())
    if dist.get_rank() == 1:
        twins.model.blocks[1].to(device)
    listing = rf"(?s)must be on the CPU.*blocks\.1\.0\.weight \({device}:\d\).*model\.to\('cpu'\)"
    with pytest.raises(RuntimeError, match=listing):
        squares(twins.model, 0, 0)
    twins.model.to("cpu")
    twins.train(steps=1)


@on_ranks(2, devices=ALL_DEVICES)
def test_ranks_that_built_different_models(device):
    model = Net(depth=2)
    model.blocks[1] = mlp(11 + dist.get_rank())
    shard(model, mesh_of(device))
    difference = r"rank 0 has blocks\.1\.0\.weight with shape \(11, 7\).*rank 1 has .*\(12, 7\)"
    with pytest.raises(RuntimeError, match=difference):
        squares(model, 0, 0)


@on_ranks(2)
def test_parameters_added_after_sharding():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    for net in twins.model, twins.plain:
        torch.manual_seed(1)
        net.head = nn.Linear(DIM, 5)
    with pytest.raises(RuntimeError, match=r"after fully_shard.*head\.weight, head\.bias"):
        squares(twins.model, 0, 0)
    hp.fully_shard(twins.model.head, mesh_of("cpu"))
    twins.optimizers = None
    twins.train(steps=2)


@on_ranks(2)
def test_steps_that_would_train_nothing():
    model = Net()
    early = sgd(model)
    shard(model, mesh_of("cpu"))
    squares(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match="Build it after fully_shard"):
        early.step()
    model.set_requires_gradient_sync(False)
    squares(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match=r"set_requires_gradient_sync\(True\)"):
        sgd(model).step()


@on_ranks(2, devices=ALL_DEVICES)
def test_meta_then_to_empty_then_load(device):
    for offload, home in zip(OFFLOADS, (device, "cpu"), strict=True):
        twins = Twins()
        source = shard(twins.model, mesh_of(device), offload_policy=offload)
        for state, assign in (source.state_dict(), False), (twins.plain.state_dict(), True):
            with torch.device("meta"):
                twins.model = shard(Net(), mesh_of(device), offload_policy=offload)
            if not assign:
                with pytest.raises(RuntimeError, match=r"stem\.weight is on the meta device"):
                    twins.model.load_state_dict(state)
                twins.model.to_empty(device=home)
            twins.model.load_state_dict(state, assign=assign)
            twins.optimizers = None
            twins.train(steps=1)


@on_ranks(2)
def test_buffers_stay_local():
    norm = hp.fully_shard(nn.Sequential(nn.BatchNorm1d(DIM), mlp()), mesh_of("cpu"))
    x = batch(0, dist.get_rank(), norm)
    norm(x).sum().backward()
    torch.testing.assert_close(norm[0].running_mean, 0.1 * x.mean(0))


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
