"""A change to a shard or to a gathered weight is never lost or missed."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.torch_internals.tensors import CAN_EXPLAIN_ACCESS
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS, same_output, shows_shards
from tests.support.oracle import DIM, Net, Twins, mesh_of, squares
from tests.support.record import logged, no_races, units


@on_ranks(2, devices=ALL_DEVICES)
def test_edits_to_the_shards_reach_the_next_forward(device):
    bf16 = {"mp_policy": hp.MixedPrecisionPolicy(torch.bfloat16)}
    for options in {}, {"offload_policy": OFFLOADS[1]}, {"offload_policy": OFFLOADS[1], **bf16}:
        twins = Twins(tolerance=0.03).sharded(
            mesh_of(device), reshard_after_forward=False, **options
        )
        shards = twins.both(lambda net: list(net.parameters()))
        with no_races(device):
            for mode in torch.no_grad, torch.enable_grad, torch.no_grad:
                with mode():
                    same_output(twins, lambda net, x: net(x).float())
                assert shows_shards(twins.model)  # the graph is gone, so no backward is pending
                with torch.no_grad():
                    for param in (*shards[0], *shards[1]):
                        param.mul_(-0.5)


@on_ranks(2, devices=ALL_DEVICES)
def test_staying_gathered_between_micro_batches(device):
    twins = Twins().sharded(mesh_of(device), reshard_after_forward=False)

    def before(last):
        twins.model.set_reshard_after_backward(last)
        twins.model.set_requires_gradient_sync(last)

    with logged() as lines:
        twins.train(steps=2, micro_batches=3, before_micro_batch=before)
    assert len(units(lines, "gather")) == len(units(lines, "reduce-scatter")) == 2 * 4
    twins.model.set_reshard_after_backward(False)
    twins.train()  # the optimizer's step makes what was kept stale


@on_ranks(2)
def test_ranks_that_edit_a_weight_differently_get_an_error():
    table = hp.fully_shard(nn.Embedding(4, DIM, max_norm=0.1), mesh_of("cpu"))
    with pytest.raises(RuntimeError, match="weight was changed in place"):
        table(torch.tensor([dist.get_rank()])).sum().backward()


def clamp_in_place(weight):
    with torch.no_grad():
        weight.clamp_(-0.2, 0.2)


def clamp_through_data(weight):
    weight.data.clamp_(-0.2, 0.2)


def clamp_by_rebinding(weight):
    weight.data = weight.data.clamp(-0.2, 0.2)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_forward_may_change_its_weights(device):
    class Clamped(nn.Linear):
        def forward(self, x):
            self.clamp(self.weight)
            return super().forward(x)

    for clamp, offload in itertools.product(
        (clamp_in_place, clamp_through_data, clamp_by_rebinding), OFFLOADS
    ):
        Clamped.clamp = staticmethod(clamp)
        twins = Twins(lambda: Net(lambda: Clamped(DIM, DIM), 2))
        twins.sharded(mesh_of(device), offload_policy=offload)
        for step in range(2):
            squares(twins.model, step, twins.rank).backward()
            for rank in range(2):
                (squares(twins.plain, step, rank) / 2).backward()
            twins.step()


@on_ranks(2)
def test_a_forwards_change_does_not_undo_a_later_one():
    twins = Twins().sharded(mesh_of("cpu"))
    for net in twins.model, twins.plain:
        net.register_forward_pre_hook(lambda net, args: clamp_in_place(net.stem.weight))
        squares(net, 0, 0).item()
        nn.init.constant_(net.stem.weight, 0.05)
        squares(net, 0, 0).item()
    twins.check_weights()


@on_ranks(2)
def test_an_edit_that_no_shard_can_hold_is_refused():
    def permuted(norm, args):
        norm.weight.data[dist.get_rank()] = 0

    def shrunk(norm, args):
        norm.weight.data.mul_(0.99)

    for edit, dtype, message in (permuted, None, "differently"), (shrunk, torch.bfloat16, "round"):
        policy = hp.MixedPrecisionPolicy(dtype)
        norm = hp.fully_shard(nn.LayerNorm(DIM), mesh_of("cpu"), mp_policy=policy)
        with norm.register_forward_pre_hook(edit), pytest.raises(RuntimeError, match=message):
            norm(torch.ones(DIM))
        norm.unshard()
        assert nn.Parameter(norm.weight).tolist() == [1] * DIM


@on_ranks(2, devices=ALL_DEVICES if CAN_EXPLAIN_ACCESS else ("cpu",))
def test_reading_a_kept_view_of_a_freed_weight_raises(device):
    twins, kept = Twins().sharded(mesh_of(device)), []
    layer = twins.model.blocks[0][0]
    layer.register_forward_hook(lambda layer, *_: kept.append(layer.weight.detach().t()))
    message = r"view of blocks\.0\.0\.weight.*Clone" if CAN_EXPLAIN_ACCESS else "data pointer"
    for use in lambda view: view.sum(1), torch.Tensor.zero_:
        twins.train(steps=1)
        with pytest.raises(RuntimeError, match=message):
            use(kept[0])
