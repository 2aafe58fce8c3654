"""Models that compute on two streams: no race, and the streams still overlap."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel as hp
from hyper_parallel.device.compute_streams import ComputeStreams
from tests import simdevice
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.oracle import DIM, Net, Twins, mesh_of, mlp, squares
from tests.support.record import no_races
from tests.support.streams import beside


class Branches(nn.Module):
    """`side` runs on the second stream, beside `main`. The caller may be left to wait for it."""

    def __init__(self, side_first):
        super().__init__()
        self.side, self.main, self.side_first = mlp(), mlp(), side_first

    def forward(self, x):
        if self.side_first:
            return beside(self.side, x), self.main(x)
        return reversed((self.main(x), beside(self.side, x)))


class TwoStreams(nn.Module):
    def __init__(self, side_first=True):
        super().__init__()
        self.stem, self.head = nn.Linear(DIM, DIM), nn.Linear(DIM, 2)
        self.blocks = nn.ModuleList(Branches(side_first) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        # Both take the same input, so no gradient orders one's backward after the other's.
        results = [tuple(block(x)) for block in self.blocks]
        return self.head(sum(wait() * main for wait, main in results))


def shard_branches(model, mesh, units, **options):
    for block in model.blocks:
        for name in units:
            own = name == "main" and "own mesh" in units
            where = DeviceMesh.from_group(dist.new_group(), mesh.device_type) if own else mesh
            if name != "own mesh":
                hp.fully_shard(block.get_submodule(name), where, **options)
    hp.fully_shard(model, mesh, **options)


LAYOUTS = [(), ("",), ("side",), ("main",), ("side", "main"), ("side", ""), ("main", "own mesh")]


@on_ranks(2, devices=ACCELERATORS)
def test_no_layout_races(device, monkeypatch):
    mesh = mesh_of(device)
    for units, side_first, frozen in itertools.product(LAYOUTS, (True, False), (False, True)):
        monkeypatch.setattr("hyper_parallel.layout.buckets.OWN_BUCKET_BYTES", 64 << 12 * frozen)
        twins = Twins(lambda first=side_first: TwoStreams(first))
        for net in twins.model, twins.plain:
            net.blocks[1].side.requires_grad_(not frozen)
        shard_branches(twins.model, mesh, units)
        with no_races(device):
            twins.train(steps=2)
            with torch.no_grad():
                twins.close("loss", *twins.both(lambda net: squares(net, 0, 0)))


@on_ranks(4, devices=ACCELERATORS)
def test_with_other_options(device):
    mesh, offload = mesh_of(device, (2, 2)), hp.CPUOffloadPolicy()
    for units, options in itertools.product(
        [("",), ("side", "main")],
        [{}, {"offload_policy": offload}, {"offload_activations": True}],
    ):
        twins = Twins(TwoStreams)
        shard_branches(twins.model, mesh, units, **options)
        with no_races(device):
            for switch in "set_requires_gradient_sync", "set_requires_all_reduce":
                setter = getattr(twins.model, switch)
                twins.train(steps=1, micro_batches=2, before_micro_batch=setter)


@on_ranks(2, devices=ACCELERATORS)
def test_a_model_on_one_stream_waits_for_no_other(device, monkeypatch):
    twins = Twins().sharded(mesh_of(device), offload_activations=True)
    module = torch.get_device_module(device)
    other, default = module.Stream(), module.current_stream()
    monkeypatch.delattr(ComputeStreams, "_switch_to_home")
    with no_races(device):
        for stream, earlier in (other, default), (default, other):  # as a graph's warm-up does
            stream.wait_stream(earlier)
            with module.stream(stream):
                twins.train(steps=2)


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        torch.sim.occupy(1.0, "slow")
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return Slow.forward(ctx, grad)


@pytest.mark.parametrize("side_first", [True, False])
@on_ranks(1, devices=("sim",))
def test_units_on_different_streams_overlap(side_first):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    with simdevice.paced(simdevice.Speeds(link=1e12)) as timeline:
        model = TwoStreams(side_first)
        del model.blocks[1]
        block = model.blocks[0]
        if not side_first:  # the second stream must not wait for `main` as it starts
            block.forward = lambda x: (beside(block.main, x), block.side(x))
        for branch in block.side, block.main:
            branch[0].register_forward_hook(lambda _, __, output: Slow.apply(output))
        shard_branches(model, mesh_of("sim"), ("side", "main"))
        for _ in range(2):
            squares(model, 0, 0).backward()
    spans = sorted((span.start, span.end) for span in timeline.spans if span.name == "slow")
    assert len(spans) == 8
    assert all(second[0] < first[1] for first, second in zip(spans[::2], spans[1::2], strict=True))


@on_ranks(2, devices=ACCELERATORS)
def test_a_failed_backward_leaves_no_prefetch_writing_to_freed_memory(device):
    def fail(_):
        raise torch.OutOfMemoryError

    twins = Twins(lambda: Net(depth=4)).sharded(mesh_of(device), offload_activations=True)
    layer = twins.train(steps=1).model.blocks[2][0]
    with no_races(device):
        hook = layer.register_forward_hook(lambda _, __, out: out.register_hook(fail) and None)
        with hook, pytest.raises(torch.OutOfMemoryError):
            squares(twins.model, 0, 0).backward()
        gc.collect()
        made_next = [torch.ones(64, device=device) for _ in range(256)]
        twins.model.zero_grad()
        twins.train(steps=1)
    assert all(each.eq(1).all() for each in made_next)
