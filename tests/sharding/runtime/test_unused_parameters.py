"""Parameters and units that only some ranks or some micro-batches use."""

from torch import nn

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS, accumulations
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of
from tests.support.record import no_races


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


@on_ranks(2)
def test_a_unit_that_only_an_earlier_micro_batch_used():
    def loss(net, step, rank):
        return net(batch(step, rank, net), step % 2 == 0).square().mean()

    for shape, way in ((2,), 2), ((2, 1), 3):
        twins, mesh = Twins(Multimodal), mesh_of("cpu", shape)
        hp.fully_shard(twins.model.vision, mesh)
        twins.sharded(mesh).train(loss, 2, 2, accumulations(twins.model)[way])
