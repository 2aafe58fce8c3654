"""What real devices and their backends ask of us, beyond the right numbers."""

import gc
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.checkpoint.staging import HostCopy
from hyper_parallel.comm import direct
from hyper_parallel.comm.abort import break_connections
from hyper_parallel.comm.transport import Transport
from hyper_parallel.device import capabilities, pinned
from hyper_parallel.device.streams import streams_of
from hyper_parallel.sharding.params.flat import Shards
from tests import simdevice
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.oracle import DIM, Net, Twins, mesh_of, squares
from tests.support.record import no_races

SIM = ("sim",)
OFFLOAD = hp.CPUOffloadPolicy()
BF16 = hp.MixedPrecisionPolicy(torch.bfloat16)


def like_nccl(monkeypatch, backend="simccl"):
    monkeypatch.setitem(capabilities._TABLE, backend, capabilities._TABLE["nccl"])
    monkeypatch.setattr("hyper_parallel.layout.buckets.OWN_BUCKET_BYTES", 64)


class Joined(nn.Module):
    """The gradient of `weight` is a slice of a larger one, at an odd offset."""

    def __init__(self):
        super().__init__()
        self.gain, self.weight = nn.Parameter(torch.ones(1)), nn.Parameter(torch.randn(16, DIM))
        self.odd = nn.Linear(DIM, 18)

    def forward(self, x):
        joined = torch.cat([self.gain, self.weight.flatten()]) * 0.1
        hidden = self.odd(x)[:, :16].tanh()
        return hidden @ joined[1:].view(16, DIM) * joined[0]


@pytest.mark.parametrize("coalesced", [False, True])
@on_ranks(4, devices=SIM)
def test_every_piece_starts_and_ends_on_16_bytes(coalesced, monkeypatch):
    if coalesced:
        like_nccl(monkeypatch)
    for shape, tolerance, options in (
        ((4,), 1e-5, {"reshard_after_forward": 2}),
        ((2, 2), 1e-5, {"offload_policy": OFFLOAD}),
        ((2, 2), 1e-5, {"comm_fusion": False}),
        ((4,), 5e-2, {"mp_policy": BF16}),
    ):
        twins = Twins(lambda: Net(Joined, depth=2), tolerance=tolerance)
        twins.sharded(mesh_of("sim", shape), **options).train(steps=1)
        with simdevice.watch() as report:
            twins.backward()
        assert report.collectives and (report.unaligned, report.races) == ([], []), options
        twins.check_gradients()


@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy", "nccl-legacy"])
def test_nccl_is_known_by_all_its_names(name):
    known = capabilities.capabilities_of(name, "cuda")
    assert known.coalesces and known.averages


@on_ranks(2)
def test_coalescing_gives_way_to_the_debug_wrapper(monkeypatch):
    """torch 2.11's wrapper has no coalesced calls."""
    like_nccl(monkeypatch, "gloo")
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    for group, launches in (dist.group.WORLD, 1), (dist.new_group(), 2):
        transport = Transport(group, torch.device("cpu"))
        wholes = [torch.full((4,), float(dist.get_rank())) for _ in range(2)]
        pieces = [torch.empty(2) for _ in wholes]
        gathers = transport.plan_gather(wholes)()
        for request in gathers:
            request.wait()
        scatters = transport.reduce_scatter(pieces, wholes, dist.ReduceOp.SUM, None)
        for request in scatters:
            request.wait()
        assert len(gathers) == len(scatters) == launches
        assert torch.cat(pieces).tolist() == [2 * dist.get_rank()] * 4


@on_ranks(2, devices=SIM)
def test_a_failed_coalesced_call_leaves_the_group_usable(monkeypatch):
    like_nccl(monkeypatch)
    transport = Transport(dist.group.WORLD, torch.device("sim"))
    pieces, wholes = ([torch.ones(size, device="sim")] * 2 for size in (4, 8))
    with pytest.raises(TypeError):
        transport.reduce_scatter(
            pieces, [wholes[0], mock.Mock(is_complex=bool)], dist.ReduceOp.SUM, None
        )
    dist.all_reduce(pieces[0])
    assert pieces[0].tolist() == [2] * 4


@on_ranks(2, isolated=True)
def test_breaking_gloos_connections_frees_a_stuck_rank():
    group, store = dist.new_group(), dist.group.WORLD.get_group_store()
    direct.connect(group)
    if dist.get_rank() == 0:
        stuck = [link.allreduce([torch.ones(1)]) for link in (group, direct.connections_of(group))]
        threading.Thread(target=break_connections, args=([group], torch.device("cpu"))).start()
        for request in stuck:
            with pytest.raises(RuntimeError):
                request.wait()
        store.set("freed", "")
    store.wait(["freed"])


def forward_alone(model):
    squares(model, 0, 0)


def prefetch(model):
    model.blocks[1].unshard(async_op=True)


def failed_backward(model):
    x = torch.ones(4, DIM, device="sim", requires_grad=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()


def upload_by_the_user(model):
    for value in list(model.state_dict().values())[1:]:
        value.to_local().to("sim", non_blocking=True)


@pytest.mark.parametrize("last_use", [forward_alone, prefetch, failed_backward, upload_by_the_user])
@on_ranks(2, devices=SIM)
def test_a_deleted_models_pinned_memory_outlasts_its_copies(last_use):
    for policy in hp.MixedPrecisionPolicy(), BF16:
        model = Twins().sharded(mesh_of("sim"), offload_policy=OFFLOAD, mp_policy=policy).model
        squares(model, 0, 0).backward()
        model.zero_grad()
        with no_races("sim"):
            last_use(model)
            del model
            # The device's autograd thread lets go of its last backward when it starts another.
            torch.ones(1, device="sim", requires_grad=True).exp().sum().backward()
            gc.collect()
        assert torch.sim.pinned_bytes() == 0


@on_ranks(1, devices=SIM)
def test_a_block_waits_for_the_lanes_with_its_last_slice_and_no_sooner():
    (first,), (second,) = pinned.allocate_host([[64], [64]], pin=True)
    target, source = second.tensor(torch.float32), torch.ones(16, device="sim")
    with simdevice.watch() as report:
        del first, second
        gc.collect()
    assert report.host_waits == 0
    with no_races("sim"):
        streams_of(source.device).reduce.run(lambda t=target: t.copy_(source, non_blocking=True))
        del target
    assert torch.sim.pinned_bytes() == 0


def failing_at(call, function):
    calls = iter(range(1, 1000))

    def counted(*args, **kwargs):
        if next(calls) == call:
            raise torch.OutOfMemoryError
        return function(*args, **kwargs)

    return counted


@on_ranks(2, devices=ACCELERATORS)
def test_parked_weights_may_be_written_after_a_failed_onload(device, monkeypatch):
    model = Twins().sharded(mesh_of(device)).model
    model.offload_weights()
    on_host = model.state_dict()
    monkeypatch.setattr(Shards, "onload", failing_at(3, Shards.onload))
    with no_races(device):
        with pytest.raises(torch.OutOfMemoryError):
            model.onload_weights()
        for value in on_host.values():
            value.to_local().zero_()


@pytest.mark.parametrize("swapped", [False, True])
@on_ranks(1, devices=ACCELERATORS)
def test_optimizer_state_may_be_written_after_an_upload_is_cut_short(device, swapped):
    model = nn.Linear(64, 64).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    if swapped:
        config = hp.SwapOptimizerConfig(packed_swap=False, swap_times=1)
        optimizer = hp.swap_optimizer(optimizer, config)
    model(torch.ones(64, device=device)).sum().backward()
    optimizer.step()
    if not swapped:
        hp.offload_optimizer_states(optimizer)
    failing = mock.patch.object(torch.Tensor, "copy_", failing_at(2, torch.Tensor.copy_))
    with no_races(device):
        with failing, pytest.raises(torch.OutOfMemoryError):
            optimizer.step() if swapped else hp.onload_optimizer_states(optimizer)
        for value in optimizer.state[model.weight].values():
            value.zero_()


@on_ranks(1, devices=SIM)
def test_freeing_a_saves_pinned_copy_never_waits_for_training():
    streams_of(torch.device("sim")).gather.run(list)
    pieces = [SimpleNamespace(data=torch.ones(size, device="sim")) for size in (16, 512)]
    HostCopy().copy(pieces)
    with simdevice.watch() as report:
        pieces.clear()
    assert (report.host_waits, torch.sim.pinned_bytes()) == (0, 0)
