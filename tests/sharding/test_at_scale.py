"""What only hurts on many ranks or real devices: the store, new groups and autograd's threads."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.comm import mesh as meshes
from hyper_parallel.comm import order
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, sgd, shard, squares
from tests.support.record import logged, no_races


class CountingStore:
    def __init__(self, store, requests):
        self.store, self.requests = store, requests

    def clone(self):
        return CountingStore(self.store.clone(), self.requests)

    def __getattr__(self, name):
        self.requests.append(name)
        return getattr(self.store, name)


def store_requests(device, depth, *, root=True, micro_batches=1, **options):
    requests, real = [], order.private_store
    group = dist.new_group()  # with no history
    mesh = dist.DeviceMesh.from_group(group, device)
    model = nn.Sequential(*(nn.Linear(DIM, DIM) for _ in range(depth)))
    sharded = [hp.fully_shard(each, mesh, **options) for each in (*model, model)[: depth + root]]
    optimizer, x = sgd(model), torch.ones(1, DIM, device=device)
    with mock.patch.object(order, "private_store", lambda g: CountingStore(real(g), requests)):
        for trains in True, True, True, False, True:
            for micro in range(micro_batches):
                for each in sharded:
                    each.set_requires_gradient_sync(micro == micro_batches - 1, recurse=False)
                with torch.set_grad_enabled(trains):
                    loss = model(x).sum()
                if trains:
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return requests


@pytest.mark.parametrize(
    "options",
    [{}, {"root": False}, {"micro_batches": 3}, {"reshard_after_forward": False}],
    ids=str,
)
@on_ranks(2, devices=ALL_DEVICES)
def test_store_requests_do_not_grow_with_the_units(device, options):
    for depth in 8, 80:
        requests = store_requests(device, depth, **options)
        assert 0 < len(requests) <= 150


@on_ranks(4, devices=ALL_DEVICES, isolated=True)
def test_a_rank_that_differs_deep_in_the_first_step_is_named_on_all(device):
    model = shard(Net(depth=20), mesh_of(device, (2, 2)))
    if dist.get_rank() == 3:
        hp.get_hsdp_state(model).lazy_init()
        model.blocks[17].register_forward_pre_hook(lambda _, args: model.blocks[2](*args))
    with pytest.raises(RuntimeError, match=r"rank 3 runs blocks\.2\b") as raised:
        squares(model, 0, 0)
    assert raised.match(r"rank [012] runs blocks\.18")


@on_ranks(4, devices=ALL_DEVICES)
def test_groups_are_made_before_any_step_sends(device):
    twins, made = Twins().sharded(mesh_of(device), reshard_after_forward=2), []
    new_group = dist.new_group

    def note(*args, **kwargs):
        made.append([line for line in lines if "shared memory" not in line])
        return new_group(*args, **kwargs)

    with logged() as lines, mock.patch.object(dist, "new_group", note):
        twins.train(steps=1)
        assert made == [[]]
        lines.clear()
        twins.model.set_separate_reduce_scatter_group()
        assert made == [[], []]
        twins.train(steps=1)
    assert len(made) == 2


@on_ranks(8)
def test_with_a_bound_device_only_the_shard_group_is_split():
    mesh = mesh_of("cpu", (2, 4))
    twins, new_group = Twins().sharded(mesh, reshard_after_forward=2), dist.new_group

    def split_group(parent, runs, timeout):
        assert parent is mesh.get_group("shard") and runs == [[0, 1], [2, 3]]
        ranks = [dist.get_global_rank(parent, rank) for rank in runs[parent.rank() // 2]]
        return new_group(ranks, use_local_synchronization=True)

    with (
        mock.patch.object(meshes, "new_groups_split_the_world", return_value=True),
        mock.patch.object(dist, "split_group", side_effect=split_group) as splitting,
        mock.patch.object(dist, "new_group", side_effect=AssertionError),
    ):
        twins.train(steps=2)
    assert splitting.call_count == 1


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
