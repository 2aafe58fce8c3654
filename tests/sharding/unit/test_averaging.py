"""Whatever is stepped is averaged once, or was declared as not to be."""

import warnings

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
def test_a_head_outside_every_unit_is_named_until_it_is_declared(shares_optimizer):
    def step(declared):
        model = nn.Sequential(Net(), nn.Linear(2, 2))
        shard(model[0], mesh_of("cpu"), ignored_params=set(model[1].parameters()) & declared(model))
        squares(model, 0, dist.get_rank()).backward()
        sgd(model if shares_optimizer else model[1]).step()

    with pytest.warns(UserWarning, match=r"1\.weight, 1\.bias.*ignored_params"):
        step(lambda model: set())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(lambda model: set(model.parameters()))


@on_ranks(2)
def test_a_child_that_something_else_averages_is_left_to_it():
    for wrap in replicate, nn.parallel.DistributedDataParallel:
        twins = Twins()
        stem = twins.model.stem
        twins.model.stem = wrap(stem)
        twins.sharded(mesh_of("cpu")).backward()
        twins.close("stem", stem.weight.grad, twins.plain.stem.weight.grad)
        twins.close("head", twins.model.head.weight.grad, twins.plain.head.weight.grad)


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
