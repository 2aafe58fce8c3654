"""Tensor and expert parallelism underneath, and larger meshes through `dp_mesh_dims`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, squares

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def grid(device, shape=(2, 2), names=("dp", "tp")):
    return hp.init_device_mesh(device, shape, mesh_dim_names=names)


def clip_step_and_consolidate(twins, loss=squares):
    twins.optimizers = twins.both(
        lambda net: torch.optim.Adam(net.parameters(), lr=0.01, eps=1e-3, foreach=False)
    )
    for step in range(2):
        twins.backward(loss, step)
        norm = hp.clip_grad_norm_(twins.model.parameters(), 0.1)
        twins.close("norm", norm, nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1))
        twins.step()
    got = hp.consolidate_optimizer_state(twins.model, twins.optimizers[0], recipient_rank=None)
    want = twins.optimizers[1].state_dict()
    torch.testing.assert_close(got["state"], want["state"], atol=1e-5, rtol=1e-5)


@on_ranks(4, devices=ALL_DEVICES)
def test_tensor_parallel_dtensors(device):
    mesh = grid(device)
    for options in {}, {"offload_policy": hp.CPUOffloadPolicy()}:
        twins = Twins(lambda: Net(lambda: mlp(10), 2), rank=mesh["dp"].get_local_rank(), ranks=2)
        for block in twins.model.blocks:
            parallelize_module(block, mesh["tp"], PLAN)
        clip_step_and_consolidate(twins.sharded(mesh["dp"], **options))


@on_ranks(4)
def test_dp_mesh_dims_on_a_mesh_with_tensor_parallelism():
    for shape, dims in [
        ((1, 2, 2), hp.DataParallelMeshDims("b", "a")),
        ((2, 1, 2), hp.DataParallelMeshDims(("a", "b"))),
        ((2, 1, 2), hp.DataParallelMeshDims(replicate=("a", "b"))),
    ]:
        mesh = grid("cpu", shape, ("a", "b", "tp"))
        twins = Twins(lambda: Net(lambda: mlp(10), 2), rank=dist.get_rank() // 2, ranks=2)
        for block in twins.model.blocks:
            parallelize_module(block, mesh["tp"], PLAN)
        clip_step_and_consolidate(twins.sharded(mesh, dp_mesh_dims=dims))


@on_ranks(4)
def test_dp_mesh_dims_with_parameters_on_the_whole_mesh():
    mesh = grid("cpu")
    twins = Twins(rank=mesh["dp"].get_local_rank(), ranks=2)
    distribute_module(twins.model, mesh)
    twins.sharded(mesh, dp_mesh_dims=hp.DataParallelMeshDims(shard="dp"))
    assert twins.model.head.weight.placements == (Shard(0), Replicate())

    def loss(net, step, rank):
        if net is twins.plain:
            return squares(net, step, rank)
        x = DTensor.from_local(batch(step, rank, net), mesh, [Shard(0), Replicate()])
        return net(x).to_local().square().mean()

    clip_step_and_consolidate(twins, loss)


class SumOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        dist.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.group = nn.Parameter(torch.randn(5, DIM, DIM) / 4), None

    def forward(self, x):
        out = (x.detach() @ self.weight).tanh().sum(0)
        return out if self.group is None else SumOver.apply(out, self.group)


@on_ranks(4, devices=ALL_DEVICES)
def test_plain_slices_of_uneven_experts(device):
    for shape in (1, 2, 2), (2, 1, 2):
        mesh = grid(device, shape, ("replicate", "shard", "ep"))
        twins, infos = Twins(lambda: Net(Experts, 2), rank=dist.get_rank() // 2, ranks=2), {}
        for block in twins.model.blocks:
            block.weight = nn.Parameter(block.weight.chunk(2)[mesh["ep"].get_local_rank()])
            block.group = mesh["ep"].get_group()
            infos[block.weight] = hp.SourceShardMetaInfo(mesh["ep"], (Shard(0),))
        twins.sharded(mesh["replicate", "shard"], source_shard_infos=infos)
        assert twins.model.blocks[0].weight.shape == (5, DIM, DIM)
        clip_step_and_consolidate(twins)


@on_ranks(4)
def test_slices_that_cannot_be_described():
    mesh = grid("cpu")
    info = hp.SourceShardMetaInfo(mesh["tp"], (Shard(0),))
    block = parallelize_module(mlp(10), mesh["tp"], {"0": ColwiseParallel()})
    with pytest.raises(ValueError, match=r"0\.weight is a DTensor"):
        hp.fully_shard(block, mesh["dp"], source_shard_infos={block[2].weight: info})
    layer = nn.Linear(DIM, 1 + mesh["tp"].get_local_rank() * 3)
    with pytest.raises(ValueError, match=r"slices of weight.*torch\.chunk"):
        hp.fully_shard(layer, mesh["dp"], source_shard_infos={layer.weight: info})


@on_ranks(4)
def test_a_parameter_may_choose_its_own_mesh():
    common = pytest.importorskip("torch.distributed.fsdp._fully_shard._fsdp_common")
    if not hasattr(common, "ShardPlacementResult"):
        pytest.skip("this torch has no ShardPlacementResult")
    other = FSDPMeshInfo(mesh_of("cpu"), shard_mesh_dim=0)

    def place(param):
        return common.ShardPlacementResult(Shard(1), other) if param.ndim == 2 else None

    twins = Twins().sharded(mesh_of("cpu", (2, 2)), shard_placement_fn=place)
    assert twins.model.head.weight.placements == (Shard(1),)
    assert twins.model.head.bias.placements == (Replicate(), Shard(0))
    clip_step_and_consolidate(twins)
