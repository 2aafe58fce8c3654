"""Activation checkpointing and other saved-tensor hooks, inside and around units."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, batch, mesh_of, mlp, squares
from tests.support.record import logged, no_races, units

BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def checkpointed(where, reentrant):
    run = functools.partial(checkpoint, use_reentrant=reentrant)

    class Block(nn.Sequential):
        def forward(self, x):
            return run(super().forward, x) if where == "inside" else super().forward(x)

    class Checkpointed(Net):
        def forward(self, x):
            first, second, third = self.blocks
            x = self.stem(x)
            if where == "across":
                return self.head(third(run(lambda x: second(first(x).tanh()), x)))
            for block in self.blocks:
                x = run(block, x) if where == "outside" else block(x)
            return run(self.head, x)

    return Checkpointed(lambda: Block(*mlp()))


@on_ranks(2, devices=ALL_DEVICES)
def test_activation_checkpointing_costs_no_gather(device):
    for reentrant in False, True:
        for where in "inside", "outside", "across":
            twins = Twins(functools.partial(checkpointed, where, reentrant))
            with no_races(device):
                twins.sharded(mesh_of(device)).train(steps=2)
            with logged() as lines:
                twins.backward()
            assert len(units(lines, "gather")) == 6, (where, reentrant)
            assert len(units(lines, "reduce-scatter")) == 4, (where, reentrant)


@on_ranks(2)
def test_checkpointing_the_whole_model():
    for reentrant in False, True:

        def loss(net, step, rank, reentrant=reentrant):
            x = batch(step, rank, net).requires_grad_()
            return checkpoint(lambda x: net(x).square().mean(), x, use_reentrant=reentrant)

        twins = Twins().sharded(mesh_of("cpu")).train(loss)
        assert all(hp.get_hsdp_state(m).is_shard for m in (twins.model, *twins.model.blocks))


@on_ranks(2)
def test_the_users_saved_tensor_hooks_still_run():
    twins, packed = Twins().sharded(mesh_of("cpu")), []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.clone()

    def loss(net, step, rank):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return squares(net, step, rank)

    twins.train(loss, steps=1)
    count = len(packed) // 3
    assert packed[:count] == packed[count : 2 * count] != []


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("span", [1, 4])
@on_ranks(2)
def test_no_pattern_of_checkpoints_keeps_every_unit_gathered(reentrant, span):
    wholes, counts = {}, []

    def count(module, args):
        wholes[module] = module.weight
        held = [w for w in wholes.values() if w.untyped_storage().size() or w.grad is not None]
        counts.append(len(held))

    class Checkpointed(Net):
        def part(self, x, start):
            for block in self.blocks[start : start + span]:
                x = x + block(x)
            return x

        def forward(self, x):
            x = self.stem(x)
            for start in range(0, len(self.blocks), span):
                x = checkpoint(self.part, x, start, use_reentrant=reentrant)
            return self.head(x)

    twins = Twins(lambda: Checkpointed(depth=8)).sharded(mesh_of("cpu"))
    for block in twins.model.blocks:
        block[0].register_forward_pre_hook(count)
    twins.train(lambda net, step, rank: squares(net, step, rank) - squares(net, 9, rank) / 2)
    assert max(counts) <= 3


@on_ranks(2)
def test_a_checkpoint_inside_a_block_sees_the_cast_inputs_again():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x, extra):
            return checkpoint(lambda x, e: self.body(x + e["bias"]), x, extra, use_reentrant=False)

    def loss(net, step, rank):
        x = batch(step, rank, net)
        return net(x, {"bias": x / 2}).float().square().mean()

    Twins(lambda: Net(Block), tolerance=0.02).sharded(mesh_of("cpu"), mp_policy=BF16).train(loss)
