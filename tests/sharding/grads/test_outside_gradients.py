"""A gradient from outside its unit leaves by the same door as the unit's own."""

import pytest
import torch

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Twins, batch, mesh_of, squares, whole
from tests.support.record import no_races


def penalty(net):
    return 0.1 * net.blocks[1][0].weight.square().sum()


def penalty_after(net, step, rank):
    return squares(net, step, rank) + penalty(net)


def penalty_before(net, step, rank):
    return penalty(net) + squares(net, step, rank)


def read_without_a_call(net, step, rank):
    return (batch(step, rank, net) @ net.blocks[1][0].weight.t()).square().mean()


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4, devices=ALL_DEVICES)
def test_every_hook_sees_the_sum_once(device, shape):
    for loss in penalty_after, penalty_before, read_without_a_call:
        offload = hp.CPUOffloadPolicy() if loss is penalty_before else hp.OffloadPolicy()
        twins, calls = Twins().sharded(mesh_of(device, shape), offload_policy=offload), []
        block = twins.model.blocks[1]
        block.set_all_reduce_hook(lambda flat, calls=calls: calls.append(flat.mul_(0.5) is flat))
        for param in twins.plain.blocks[1].parameters():
            param.register_hook(lambda grad: grad * 0.5)
        twins.both(lambda net: net.blocks[1][0].weight.register_hook(lambda g: g.clamp(max=0.01)))
        block[0].weight.register_post_accumulate_grad_hook(lambda _, c=calls: c.append("after"))
        with no_races(device):
            twins.train(loss, steps=2)
        assert calls == [True, "after"] * 2


@on_ranks(2)
def test_it_accumulates_without_sync_and_in_main_grad():
    twins = Twins().sharded(mesh_of("cpu"))
    twins.train(lambda net, *_: penalty(net), steps=1)  # before any forward
    sync = twins.model.set_requires_gradient_sync
    twins.train(penalty_before, steps=2, micro_batches=3, before_micro_batch=sync)

    policy = hp.MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=True)
    layer = hp.fully_shard(torch.nn.Linear(3, 3).bfloat16(), mesh_of("cpu"), mp_policy=policy)
    for size in 1.0, *[2.0**-10] * 8:  # each later term would be lost in a bf16 sum
        (layer.weight @ torch.full((3,), size, dtype=torch.bfloat16)).sum().backward()
    assert whole(layer.weight.main_grad).equal(torch.full((3, 3), 1 + 2.0**-7))
