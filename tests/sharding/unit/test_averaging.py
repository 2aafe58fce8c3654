"""Whatever is stepped is averaged once, or was declared as not to be."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.tensor import Shard

import hyper_parallel as hp
from tests.ranks import on_ranks
from tests.support.oracle import Net, Twins, mesh_of, sgd, shard, squares


@pytest.mark.parametrize("shares_optimizer", [True, False])
@on_ranks(2)
def test_a_head_outside_every_unit_is_refused_once_its_gradients_differ(shares_optimizer):
    for is_declared in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(Net(), nn.Linear(2, 2))
        ignored = set(model[1].parameters()) if is_declared else None
        shard(model[0], mesh_of("cpu"), ignored_params=ignored)
        optimizer = sgd(model if shares_optimizer else model[1])
        for _ in range(2):
            squares(model, 0, 0).backward()
            optimizer.step()
        model[1].bias.grad.copy_(torch.eye(2)[dist.get_rank()])  # their sums are equal
        if is_declared:
            optimizer.step()
        else:
            before = model[1].bias.clone()
            with pytest.raises(RuntimeError, match=r"1\.bias trains beside.*ignored_params"):
                optimizer.step()
            assert model[1].bias.equal(before)


@on_ranks(2)
def test_a_child_that_something_else_averages_is_left_to_it():
    for wrap in replicate, nn.parallel.DistributedDataParallel:
        twins = Twins()
        stem = twins.model.stem
        twins.model.stem = wrap(stem)
        twins.sharded(mesh_of("cpu")).backward()
        twins.close("stem", stem.weight.grad, twins.plain.stem.weight.grad)
        twins.close("head", twins.model.head.weight.grad, twins.plain.head.weight.grad)
    for model in twins.model, nn.Sequential(twins.model):
        with pytest.raises(ValueError, match=r"cannot wrap.*weight is sharded.*Remove the wrapper"):
            nn.parallel.DistributedDataParallel(model)
    twins.backward()


@on_ranks(2)
def test_an_argument_that_matches_nothing_raises():
    mesh = hp.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    info = hp.SourceShardMetaInfo(mesh["tp"], [Shard(0)])
    for argument, listed in (
        ("source_shard_infos", lambda model: {"stem.weight": info}),
        ("source_shard_infos", lambda model: {Net().stem.weight: info}),
        ("replicate_params", lambda model: {Net().stem.weight}),
        ("replicate_params", lambda model: {model.stem.weight.data}),
        ("ignored_params", lambda model: {"stem.weight"}),
        ("ignored_params", lambda model: {Net().stem.weight}),
    ):
        model = Net()
        with pytest.raises((TypeError, ValueError, RuntimeError), match=argument):
            shard(model, mesh["dp"], **{argument: listed(model)})
            squares(model, 0, 0).backward()
            sgd(model).step()


@on_ranks(2)
def test_what_is_taken_for_a_replica_is_checked_to_be_one():
    mesh = hp.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "ep"))
    dims = hp.DataParallelMeshDims(shard="dp")
    torch.manual_seed(0)
    squares(shard(Net(), mesh, dp_mesh_dims=dims), 0, 0).backward()
    model = Net()
    nn.init.constant_(model.head.weight, dist.get_rank())
    with pytest.raises((ValueError, RuntimeError), match=r"head\.weight.*source_shard_infos"):
        squares(shard(model, mesh, dp_mesh_dims=dims), 0, 0)
