"""A large head is gathered and reduced apart from the rest of the root, wherever it is used."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.device import capabilities
from hyper_parallel.sharding.grads import narrow_wire
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, shard, squares, whole
from tests.support.record import logged, no_races, units


class Headed(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(DIM, 256, bias=False)


def count_as_large(monkeypatch):
    monkeypatch.setitem(capabilities._TABLE, "simccl", capabilities._TABLE["nccl"])
    monkeypatch.setattr("hyper_parallel.layout.buckets.OWN_BUCKET_BYTES", 512)
    monkeypatch.setattr("hyper_parallel.layout.sending.LEAST_LAUNCH_BYTES", 1024)


@on_ranks(2, devices=ACCELERATORS)
def test_it_is_awaited_after_the_first_block_and_reduced_before_the_last(device, monkeypatch):
    count_as_large(monkeypatch)
    twins = Twins(Headed).sharded(mesh_of(device))
    with no_races(device):
        twins.train(steps=1)
        with logged() as lines:
            twins.train(steps=1)
    waits = units(lines, "wait for gather")
    assert waits[:4] == ["Headed", "blocks.0", "Headed", "blocks.1"]
    reductions = units(lines, "reduce-scatter")
    assert reductions == ["Headed", "blocks.2", "blocks.1", "blocks.0", "Headed"]


def reads_it_first(net, step, rank):
    def project(_, args):
        return args[0] @ net.head.weight[:DIM]

    with net.stem.register_forward_pre_hook(project):
        return squares(net, step, rank)


def one_rank_looks_first(net, step, rank):
    def look(*_):
        assert rank or all(each.isfinite().all() for each in net.head.parameters())

    with net.stem.register_forward_pre_hook(look):
        return squares(net, step, rank)


def fails_first(net, step, rank):
    with net.stem.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        squares(net, step, rank)
    assert type(net.head._parameters) is dict
    return squares(net, step, rank)


def skipped_by_one_rank(net, step, rank):
    hidden = []
    with net.blocks[-1].register_forward_hook(lambda *args: hidden.append(args[-1])):
        loss = squares(net, step, rank)
    return hidden[0].square().mean() if rank else loss


def twice(net, step, rank):
    return squares(net, step, rank) + squares(net, step + 1, rank)


def recomputed(net, step, rank):
    return checkpoint(net, batch(step, rank, net), use_reentrant=False).square().mean()


@on_ranks(2, devices=ACCELERATORS)
def test_any_use_of_it_gives_the_plain_numbers(device, monkeypatch):
    count_as_large(monkeypatch)
    losses = reads_it_first, one_rank_looks_first, fails_first, skipped_by_one_rank
    for loss in *losses, twice, recomputed:
        for options in {}, {"reshard_after_forward": True, "offload_policy": hp.CPUOffloadPolicy()}:
            twins = Twins(Headed).sharded(mesh_of(device), **options)
            with no_races(device):
                twins.train(loss, steps=2)
                sync = twins.model.set_requires_gradient_sync
                twins.train(loss, steps=1, micro_batches=2, before_micro_batch=sync)


@on_ranks(2, devices=ACCELERATORS)
def test_its_gradient_is_sent_in_parts_with_the_same_bits(device, monkeypatch):
    results = []
    for is_large, switch in (False, "0"), (True, "0"), (True, "1"):
        if is_large:
            count_as_large(monkeypatch)
        monkeypatch.setenv(narrow_wire.SWITCH, switch)
        torch.manual_seed(0)
        mesh = torch.distributed.device_mesh.DeviceMesh.from_group(dist.new_group(), device)
        policy = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = shard(Headed(), mesh, mp_policy=policy)
        with no_races(device):
            squares(model, 0, dist.get_rank()).backward()
        plan = hp.get_hsdp_state(model).param_groups[-1].gradient_plan()
        assert (plan.sending(narrow=switch == "1", is_last=False).cuts > 1) == is_large
        results.append([whole(param.grad) for param in model.parameters()])
    assert all(a.equal(b) and a.equal(c) for a, b, c in zip(*results, strict=True))
