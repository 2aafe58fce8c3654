"""If it trains in one process, it trains the same sharded: odd parameters and uneven work."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.sharding.test_same_numbers import OFFLOADS, accumulations
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, squares, whole
from tests.support.record import logged, no_races, units


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(6))

    def forward(self, x, choice):
        return x if choice is None else self.experts[choice](x).tanh()


@on_ranks(4, devices=ALL_DEVICES)
def test_experts_used_by_some_ranks_or_none(device):
    def loss(net, step, rank):
        choice = None if rank == step % 4 else (step + rank // 2) % 5
        return net(batch(step, rank, net), choice).square().mean()

    for way in range(4):
        twins = Twins(lambda: Net(Experts, 2))
        twins.sharded(mesh_of(device, (2, 2)), offload_policy=OFFLOADS[way % 2])
        before = accumulations(twins.model)[way]
        with no_races(device):
            twins.train(loss, steps=2, micro_batches=2 if before else 1, before_micro_batch=before)


class Multimodal(Net):
    def __init__(self):
        super().__init__(depth=2)
        self.vision = Net(depth=2)

    def forward(self, x, sees):
        return super().forward(x) + (self.vision(x) if sees else 0)


@on_ranks(2, devices=ALL_DEVICES)
def test_conditional_unit_with_units_inside(device):
    def loss(net, step, rank):
        return net(batch(step, rank, net), step % 4 in (rank, 3)).square().mean()

    for policy in (None, True):
        twins, mesh = Twins(Multimodal), mesh_of(device)
        for block in twins.model.vision.blocks:
            hp.fully_shard(block, mesh)
        hp.fully_shard(twins.model.vision, mesh, conditional=True)
        twins.sharded(mesh, reshard_after_forward=policy).train(loss, steps=5)


@on_ranks(2)
def test_a_rank_may_discard_a_units_result():
    class Choosy(Net):
        def forward(self, x, keep):
            x = self.stem(x)
            return self.head(x + [block(x) for block in self.blocks][keep])

    def loss(net, step, rank):
        return net(batch(step, rank, net), (step + rank) % 3).square().mean()

    Twins(Choosy).sharded(mesh_of("cpu")).train(loss)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0, DIM))
        self.hollow = nn.Parameter(torch.empty(DIM, 0))
        self.transposed = nn.Parameter(torch.randn(DIM, DIM).t() / 3)
        self.precise = nn.Parameter(torch.randn(DIM, dtype=torch.float64))
        self.count = nn.Parameter(torch.arange(DIM), requires_grad=False)
        self.frozen = nn.Parameter(torch.randn(DIM), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))
        self.first, self.second = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.second(self.first(x).tanh()) @ self.transposed * self.scalar
        nothing = x @ self.hollow @ self.empty
        return (x * self.precise).float() + nothing + self.count * self.frozen / 9


@on_ranks(3, devices=ALL_DEVICES)
def test_any_parameter(device):
    for options in {}, {"offload_policy": OFFLOADS[1]}, {"comm_fusion": False}:
        twins = Twins(lambda: Net(Odd, 2)).sharded(mesh_of(device), **options).train(steps=2)
        block = twins.model.blocks[0]
        assert block.first.weight is block.second.weight
        assert all(isinstance(param, DTensor) for param in block.parameters())


@on_ranks(2)
def test_sparse_gradients_recurrence_and_weight_norm():
    class Legacy(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, DIM, sparse=True)
            self.lstm = nn.LSTM(DIM, DIM)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(DIM, DIM))

        def forward(self, x):
            return self.normed(self.lstm(x + self.table(x.argmax(1) % 5))[0])

    twins = Twins(lambda: Net(Legacy, 2)).sharded(mesh_of("cpu"))
    for step in range(2):
        twins.backward(step=step)
        twins.check_gradients()


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.out = nn.Linear(DIM, DIM)
        self.out.weight = self.stem.weight

    def forward(self, x):
        return self.out(x) @ super().forward(x).new_ones(DIM, 2) + super().forward(x)


@on_ranks(2, devices=ALL_DEVICES)
def test_weights_tied_across_units_are_reduced_once(device):
    twins, mesh = Twins(Tied), mesh_of(device)
    model = twins.model
    hp.fully_shard(model.stem, mesh)
    twins.sharded(mesh).train()
    assert model.out.weight is model.stem.weight
    assert model.blocks[0][0].weight is model.blocks[2][0].weight
    with logged() as lines:
        twins.backward()
    groups = {g for m in model.modules() if (s := hp.get_hsdp_state(m)) for g in s.param_groups}
    assert len(units(lines, "reduce-scatter")) == len(groups) == 7


@on_ranks(2)
def test_tying_after_sharding():
    twins = Twins().sharded(mesh_of("cpu"))
    for net in twins.model, twins.plain:
        net.blocks[1][0].weight = net.blocks[0][0].weight
    twins.train()


@on_ranks(2)
def test_tied_units_must_agree():
    model, mesh = Tied(), mesh_of("cpu")
    hp.fully_shard(model.stem, mesh)
    with pytest.raises(ValueError, match="weight is tied to weight of Linear"):
        hp.fully_shard(model.out, mesh, mp_policy=hp.MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(ValueError, match="another mesh"):
        hp.fully_shard(model.out, mesh_of("cpu", (2, 1)))


@on_ranks(4, devices=ALL_DEVICES)
def test_freezing_and_unfreezing(device):
    for way, offload in zip((2, 3), OFFLOADS, strict=True):
        twins = Twins().sharded(mesh_of(device, (2, 2)), offload_policy=offload)
        sync = accumulations(twins.model)[way]
        for step, frozen in enumerate(["", "weight", "blocks.1", "", "stem", "bias", "", ""]):
            for net in twins.model, twins.plain:
                for name, param in net.named_parameters():
                    param.requires_grad_(not frozen or frozen not in name)
            sync(step % 2 == 1)  # so some changes fall in the middle of an accumulation
            twins.backward(step=step)
            if step % 2:
                twins.step()


@on_ranks(2)
def test_frozen_parameters_are_not_sent_in_reductions():
    twins = Twins()
    twins.both(lambda net: net.blocks[1].requires_grad_(False))
    twins.sharded(mesh_of("cpu"))
    with logged() as lines:
        twins.train(steps=1)
    assert units(lines, "reduce-scatter") == ["blocks.2", "blocks.0", "Net"]


@on_ranks(2)
def test_ranks_that_edit_a_weight_differently_get_an_error():
    table = hp.fully_shard(nn.Embedding(4, DIM, max_norm=0.1), mesh_of("cpu"))
    with pytest.raises(RuntimeError, match="weight was changed in place"):
        table(torch.tensor([dist.get_rank()])).sum().backward()


@on_ranks(2)
def test_buffers_stay_local():
    norm = hp.fully_shard(nn.Sequential(nn.BatchNorm1d(DIM), mlp()), mesh_of("cpu"))
    x = batch(0, dist.get_rank(), norm)
    norm(x).sum().backward()
    torch.testing.assert_close(norm[0].running_mean, 0.1 * x.mean(0))


@on_ranks(2, devices=ALL_DEVICES)
def test_hooks_on_parameters_see_reduced_gradients(device):
    twins, seen = Twins(), []
    twins.both(lambda net: net.stem.bias.register_hook(lambda grad: 3 * grad))
    twins.sharded(mesh_of(device))
    twins.model.head.bias.register_post_accumulate_grad_hook(lambda p: seen.append(whole(p.grad)))
    twins.backward()
    twins.check_gradients()
    twins.close("head.bias", *seen, twins.plain.head.bias.grad)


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
def test_a_unit_that_only_an_earlier_micro_batch_used():
    def loss(net, step, rank):
        return net(batch(step, rank, net), step % 2 == 0).square().mean()

    for shape, way in ((2,), 2), ((2, 1), 3):
        twins, mesh = Twins(Multimodal), mesh_of("cpu", shape)
        hp.fully_shard(twins.model.vision, mesh)
        twins.sharded(mesh).train(loss, 2, 2, accumulations(twins.model)[way])


@on_ranks(2)
def test_float16_headroom_leaves_flowing_gradients_alone():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(4 * DIM))

        def forward(self, x):
            return x * 1 + self.table.view(4, DIM)

    twins = Twins(lambda: nn.Sequential(*(Positions() for _ in range(3))).half(), tolerance=0.02)
    for module in *twins.model, twins.model:
        hp.fully_shard(module, mesh_of("cpu"), comm_fusion=False)
    twins.backward(lambda n, s, r: n(batch(s, r, n).half()).float().square().sum())
    twins.check_gradients()


@on_ranks(1, devices=ACCELERATORS)
def test_a_packed_sequence_keeps_its_sizes_on_the_host(device):
    class Reading(nn.Linear):
        def forward(self, packed):
            return packed.batch_sizes.device.type, packed.data.device.type

    layer = hp.fully_shard(Reading(3, 3), mesh_of(device))
    assert layer(nn.utils.rnn.pack_sequence([torch.ones(2, 3)])) == ("cpu", device)
