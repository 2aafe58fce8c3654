"""Shards are views of a flat buffer, which they may leave."""

import copy
import io

import pytest
import torch
from torch.distributed.tensor import DTensor

from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS
from tests.support.oracle import Twins, batch, mesh_of, squares


def storages(model):
    return {param.to_local().untyped_storage().data_ptr() for param in model.parameters()}


@on_ranks(2, devices=ALL_DEVICES)
def test_state_dict_aliases_the_live_shards(device):
    for offload in OFFLOADS:
        twins = Twins().sharded(mesh_of(device), offload_policy=offload)
        early = twins.model.state_dict()
        twins.train(steps=1)
        pending = squares(twins.model, 0, 0)
        file = io.BytesIO()
        torch.save(twins.model.state_dict(), file)
        file.seek(0)
        for state in early, torch.load(file), copy.deepcopy(early):
            for name, want in twins.plain.state_dict().items():
                twins.close(name, state[name], want)
        pending.backward()


@on_ranks(2)
def test_shards_that_leave_the_flat_buffer_are_repacked():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    assert len(storages(twins.model)) == 4
    twins.both(lambda net: net.double())
    twins.both(lambda net: net.blocks[1][0].float().double())
    twins.optimizers = None
    twins.train(lambda n, s, r: n(batch(s, r, n).double()).square().mean(), steps=2)
    assert len(storages(twins.model)) == 4


@pytest.mark.parametrize("zero_copy", [True, False])
@on_ranks(2)
def test_an_optimizer_may_rebind_data(zero_copy):
    for shape in (2,), (2, 1):
        twins = Twins().sharded(mesh_of("cpu", shape), comm_fusion_zero_copy=zero_copy)
        assert len(storages(twins.model)) == (4 if zero_copy else 16)
        for step in range(3):
            twins.backward(step=step)
            for param in (*twins.model.parameters(), *twins.plain.parameters()):
                if step == 1 and isinstance(param, DTensor):
                    param._local_tensor.data = (param.data - 0.1 * param.grad).to_local()
                else:
                    param.data = param.data - 0.1 * param.grad
                param.grad = None
            twins.check_weights()
