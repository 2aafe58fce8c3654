"""Copies of a sharded model."""

import copy
import pickle

import pytest
import torch

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS, Generating, same_output
from tests.support.oracle import Net, Twins, mesh_of, shard, squares


@on_ranks(2, devices=ALL_DEVICES)
def test_deepcopy_is_an_independent_sharded_model(device):
    for offload in OFFLOADS:
        twins, mesh = Twins(Generating), mesh_of(device)
        twins.both(lambda net: setattr(net.blocks[2][0], "weight", net.blocks[0][0].weight))
        hp.fully_shard(list(twins.model.blocks[:2]), mesh, offload_policy=offload)
        hp.fully_shard(twins.model.blocks[2], mesh, offload_policy=offload)
        hp.fully_shard(twins.model, mesh, offload_policy=offload)
        hp.register_fsdp_forward_method(twins.model, "project")
        twins.train(steps=1)
        pending = squares(twins.model, 0, 0)
        copies = copy.copy(twins)
        copies.model, copies.plain, copies.optimizers = *twins.both(copy.deepcopy), None
        del pending
        assert copies.model.blocks[2][0].weight is copies.model.blocks[0][0].weight
        copies.train(steps=2)
        with torch.no_grad():
            same_output(copies, lambda net, x: net.piecewise(net.project(x)))
        twins.check_weights()
        twins.train(steps=1)
    with pytest.raises(TypeError, match="save_checkpoint"):
        pickle.dumps(twins.model)


@on_ranks(2)
def test_one_rank_may_copy_alone():
    first, second, mesh = Twins(Net), Twins(Net), mesh_of("cpu")
    shard(first.model, mesh)
    alone = [copy.deepcopy(first.model) for _ in range(first.rank)]
    shard(second.model, mesh)
    second.train(steps=2)
    first.model, first.plain = first.both(copy.deepcopy)
    alone += [copy.deepcopy(first.model) for _ in range(first.rank)]
    first.train(steps=2)


@on_ranks(2, isolated=True)
def test_ranks_that_run_different_copies_all_raise():
    model, rank = shard(Net(), mesh_of("cpu")), torch.distributed.get_rank()
    copies = [copy.deepcopy(model) for _ in range(2)]
    with pytest.raises(RuntimeError, match="different deep copies"):
        squares(copies[rank], 0, rank)
    with pytest.raises(RuntimeError, match="rank 1 has a deep copy of"):
        squares([model, copies[0]][rank], 0, rank)
    other = copy.deepcopy(shard(Net(), mesh_of("cpu")))
    with pytest.raises(RuntimeError, match="rank 0 has a deep copy of"):
        squares([other, copies[0]][rank], 0, rank)
    for each in model, *copies:
        squares(each, 0, rank).backward()
    with pytest.raises(RuntimeError, match=r"[Rr]ank 1"):
        squares(copies[rank], 1, rank).backward()
