"""The model may be called in any order, through any method, and gathered ahead by hand."""

import torch

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS, Generating, same_output, shows_shards
from tests.support.oracle import Twins, batch, mesh_of, sgd, squares
from tests.support.record import logged, no_races, units


@on_ranks(2, devices=ALL_DEVICES)
def test_methods_other_than_forward(device):
    twins = Twins(Generating).sharded(mesh_of(device))
    hp.register_fsdp_forward_method(twins.model, "project")
    for method in "piecewise", "project", "forward":
        with torch.no_grad():
            same_output(twins, lambda net, x, method=method: getattr(net, method)(x))
        assert shows_shards(twins.model)
        twins.train(lambda n, s, r, m=method: getattr(n, m)(batch(s, r, n)).tanh().sum(), steps=2)


@on_ranks(2, devices=ALL_DEVICES)
def test_evaluation_at_any_point(device):
    for mode in torch.inference_mode, torch.no_grad:
        for offload in OFFLOADS:
            twins = Twins().sharded(mesh_of(device), offload_policy=offload)
            with no_races(device):
                for step in range(2):
                    with mode():
                        same_output(twins)
                    assert shows_shards(twins.model)
                    loss = squares(twins.model, step, twins.rank)
                    with mode():
                        same_output(twins)
                    loss.backward()
                    (sum(squares(twins.plain, step, rank) for rank in range(2)) / 2).backward()
                    twins.step()


@on_ranks(2, devices=ALL_DEVICES)
def test_unshard_prefetch_and_reshard(device):
    twins = Twins().sharded(mesh_of(device))
    block, plain = twins.model.blocks[0], twins.plain.blocks[0]
    state = hp.get_hsdp_state(block)
    handle = block.unshard(async_op=True)
    assert isinstance(handle, hp.UnshardHandle) and state.is_shard
    handle.wait()
    assert not state.is_shard and block[0].weight is state.hsdp_params[0].unsharded_param
    twins.close("weight", block[0].weight, plain[0].weight)
    with torch.no_grad():
        twins.both(lambda net: net.blocks[0][0].weight.mul_(2))
    twins.close("edited", block.state_dict()["0.weight"], plain[0].weight)
    block.reshard()
    assert state.is_shard and block[0].weight is state.hsdp_params[0].sharded_param
    twins.check_weights()

    with logged() as lines, torch.no_grad():
        block.prefetch()
        same_output(twins)
    assert units(lines, "gather") == ["blocks.0", "Net", "blocks.1", "blocks.2"]

    twins.backward()
    twins.optimizers = twins.both(sgd)
    block.unshard()
    for optimizer in twins.optimizers:
        optimizer.step()
    same_output(twins)


@on_ranks(2)
def test_a_prefetch_is_good_for_one_forward():
    twins = Twins().sharded(mesh_of("cpu"))
    with torch.no_grad():
        twins.model.prefetch()
        same_output(twins)
        twins.both(lambda net: net.stem.weight.mul_(0.5))
        same_output(twins)
