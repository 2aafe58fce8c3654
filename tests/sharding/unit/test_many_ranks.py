"""What only hurts on many ranks: requests to the store, and new process groups."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.comm import direct
from hyper_parallel.comm import mesh as meshes
from hyper_parallel.comm.ranks import RankSet
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, mesh_of, sgd, shard, squares
from tests.support.record import logged


class CountingStore:
    def __init__(self, store, requests):
        self.store, self.requests = store, requests

    def clone(self):
        return CountingStore(self.store.clone(), self.requests)

    def __getattr__(self, name):
        self.requests.append(name)
        return getattr(self.store, name)


def store_requests(device, depth, *, root=True, micro_batches=1, **options):
    requests, real = [], RankSet.new_store
    group = dist.new_group()  # with no history
    if device == "cpu":
        direct.connect(group)  # gloo takes only a real store
    mesh = dist.DeviceMesh.from_group(group, device)
    model = nn.Sequential(*(nn.Linear(DIM, DIM) for _ in range(depth)))
    sharded = [hp.fully_shard(each, mesh, **options) for each in (*model, model)[: depth + root]]
    optimizer, x = sgd(model), torch.ones(1, DIM, device=device)
    with mock.patch.object(RankSet, "new_store", lambda g: CountingStore(real(g), requests)):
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
def test_store_requests_do_not_grow_with_the_units(device, options, monkeypatch):
    # The watchdog asks whenever its rank stalls, which depends on the machine's load.
    monkeypatch.setattr("hyper_parallel.comm.watchdog.POLL_SECONDS", 600)
    few, many = (store_requests(device, depth, **options) for depth in (8, 40))
    # A rank arrives once at each meeting. Its other requests depend on who comes last.
    assert 0 < few.count("add") == many.count("add") <= 15
    assert len(many) <= 6 * many.count("add")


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
