"""Ranks that run different units, or in another order, all get an error and none hangs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.comm.pool import Buffer
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, batch, mesh_of, squares


class Wayward(Net):
    def forward(self, x, order=(0, 1, 2)):
        x = self.stem(x)
        for index in order:
            x = self.blocks[index](x)
        return self.head(x)


def go_astray(model, order):
    mine = order if dist.get_rank() == 1 else (0, 1, 2)
    model(batch(0, 0, model), mine).sum().backward()


@on_ranks(3, devices=ALL_DEVICES)
def test_ranks_that_differ_from_the_start_all_raise_and_can_go_on(device):
    for order, names in [
        ((0, 2), (r"blocks\.1", r"blocks\.2")),
        ((1, 0, 2), (r"blocks\.0", r"blocks\.1")),
        ((0, 1), (r"blocks\.2", "ends the forward")),
    ]:
        twins = Twins(Wayward).sharded(mesh_of(device))
        with pytest.raises(RuntimeError, match=r"conditional=True") as raised:
            go_astray(twins.model, order)
        assert all(raised.match(name) for name in names)
    twins.train(steps=2)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
@on_ranks(3, devices=("cpu", "cuda"), isolated=True)
def test_a_rank_that_departs_later_takes_all_with_it(device, shape):
    twins = Twins(Wayward).sharded(mesh_of(device, shape)).train()
    with pytest.raises(RuntimeError, match=r"rank 1 runs blocks\.2, but rank \d runs blocks\.1"):
        go_astray(twins.model, (0, 2))
        if device != "cpu":  # the host runs ahead, and learns of it after its next wait
            torch.accelerator.synchronize()
            squares(twins.model, 0, 0)
    with pytest.raises(RuntimeError, match="Ranks disagree"):
        squares(twins.model, 0, 0)


@on_ranks(2)
def test_ranks_that_freeze_differently():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    twins.model.blocks[1][dist.get_rank() * 2].bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"without blocks\.1\.0\.bias") as raised:
        squares(twins.model, 0, 0).backward()
    assert raised.match(r"without blocks\.1\.2\.bias")


@on_ranks(2)
def test_ranks_may_change_the_order_together():
    def loss(net, step, rank):
        order = [(0, 1, 2), (2, 0), (0, 1, 2), (1, 1), ()][step]
        return net(batch(step, rank, net), order).square().mean()

    Twins(Wayward).sharded(mesh_of("cpu")).train(loss, steps=5)


@on_ranks(2)
def test_a_rank_that_skips_its_backward_is_not_told_of_conditional_units():
    model = Twins().sharded(mesh_of("cpu")).model
    loss = squares(model, 0, 0)
    with pytest.raises(RuntimeError, match="To skip a backward, agree on it first"):
        squares(model, 0, 0) if dist.get_rank() else loss.backward()


@on_ranks(2, isolated=True)
def test_ranks_that_run_out_of_memory_in_a_gather_go_on_only_together():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=2)
    full = mock.patch.object(Buffer, "acquire", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(torch.OutOfMemoryError):
        squares(twins.model, 0, 0)
    twins.train(steps=2)
    if dist.get_rank() == 1:
        full.start()
    with pytest.raises(RuntimeError, match="rank 1 ran out of memory as it runs Net"):
        squares(twins.model, 0, 0)
