"""Weights that several units share."""

import pytest
import torch
from torch import nn

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, mesh_of
from tests.support.record import logged, units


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
