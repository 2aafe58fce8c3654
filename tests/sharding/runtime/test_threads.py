"""Steps whose parts run on other threads, the user's or autograd's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp
from tests.support.record import no_races


class WithLoss(Net):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.square().mean(), "logits": logits}


@on_ranks(2)
def test_any_thread_may_run_any_part_of_a_step():
    def loss(net, step, rank):
        return net(batch(step, rank, net))["loss"]

    def from_two_threads(net, step, rank):
        return sum(pool.submit(loss, net, step + i, rank).result() for i, pool in enumerate(pools))

    twins = Twins(WithLoss).sharded(mesh_of("cpu"))
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        pools = first, second
        for pool in first, second, first, second:
            pool.submit(twins.train, loss, 1).result()
        twins.train(lambda *args: first.submit(loss, *args).result())
        twins.train(from_two_threads)


class Slow(torch.autograd.Function):
    """Holds the host's thread until the device's, if there is one, has run all that it can."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        threading.Event().wait(0.05)
        return grad


class HostBranch(nn.Module):
    """Part of it goes through the host, with a table that lives there, beside a residual path."""

    def __init__(self):
        super().__init__()
        self.before, self.after = mlp(), mlp()
        self.table = nn.Parameter(torch.randn(DIM), requires_grad=False)

    def forward(self, x):
        # It does not depend on `x`, so the device can leave the unit before the host is done.
        on_host = Slow.apply(self.before(self.table.to(x.device)).cpu()).tanh() * self.table
        return self.after(x) + on_host.to(x.device)


@pytest.mark.parametrize("recomputed", [None, False, True])
@on_ranks(2, devices=ACCELERATORS)
def test_a_unit_with_a_branch_on_the_host(device, recomputed):
    class Model(Net):
        def forward(self, x):
            x, penalty = self.stem(x), 0
            for block in self.blocks:
                plain = recomputed is None
                x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=recomputed))
                penalty = penalty + Slow.apply(x.cpu()).square().mean()
            return self.head(x).square().mean().cpu() + penalty / 100

    twins = Twins(lambda: Model(HostBranch), tolerance=1e-4)
    twins.sharded(mesh_of(device), ignored_params={block.table for block in twins.model.blocks})
    with no_races(device):
        twins.train(lambda net, step, rank: net(batch(step, rank, net)), steps=2)


@on_ranks(1, devices=ACCELERATORS)
def test_an_engine_started_directly_may_not_enter_units_from_two_threads(device):
    class OnHost(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(device)).cpu()

    model = nn.Sequential(nn.Linear(DIM, DIM), OnHost(DIM, DIM))
    for module in *model, model:
        hp.fully_shard(module, mesh_of(device))

    def start_engine():
        loss = model(torch.ones(DIM)).sum()
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones(()),), False, False, (), True, True
        )

    with pytest.raises(RuntimeError, match=r"set_multithreading_enabled\(False\)"):
        start_engine()
    model.zero_grad()
    with torch.autograd.set_multithreading_enabled(False):
        start_engine()
    assert model[1].bias.grad.to_local().tolist() == [1] * DIM
