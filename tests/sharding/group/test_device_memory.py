"""Launches, syncs, bytes and memory on the simulated accelerator."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import hyper_parallel as hp
from hyper_parallel.comm.whole import mover
from hyper_parallel.device import capabilities, pinned
from tests import simdevice
from tests.ranks import on_ranks
from tests.support.oracle import mesh_of

SIM = ("sim",)
BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


class Stack(nn.Module):
    def __init__(self, width, depth, vocabulary=50):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 3 * width),
                nn.GELU(),
                nn.Linear(3 * width, width),
            )
            for _ in range(depth)
        )
        self.register_buffer("scale", torch.ones(()))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).float().logsumexp(-1).mean() * self.scale


def build(library, mesh, width, depth, *, offload=False, bf16=False, **policy):
    model = Stack(width, depth)
    options = {"mp_policy": library.MixedPrecisionPolicy(**(BF16 if bf16 else {}))}
    if offload:
        options["offload_policy"] = library.CPUOffloadPolicy(**policy)
    for module in *model.blocks, model:
        library.fully_shard(module, mesh=mesh, **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def step(model, optimizer, micro_batches=1, tokens=2):
    for _ in range(micro_batches):
        model(torch.zeros(tokens, dtype=torch.long, device="sim")).backward()
    optimizer.step()
    optimizer.zero_grad()


def peak(library, *shape, tokens=2, **options):
    gc.collect()
    start = torch.sim.memory_allocated()
    model, optimizer = build(library, *shape, **options)
    step(model, optimizer)
    torch.sim.reset_peak_memory_stats()
    step(model, optimizer, tokens=tokens)
    return torch.sim.max_memory_allocated() - start


def compare_peaks(mesh, allowance, shapes=("deep", "wide", "busy")):
    sizes = {"deep": (48, 6, 2), "wide": (96, 3, 2), "busy": (32, 3, 128)}
    for name in shapes:
        width, depth, tokens = sizes[name]
        for offload, bf16 in (False, False), (True, False), (False, True), (True, True):
            options = {"offload": offload, "bf16": bf16, "tokens": tokens}
            ours, theirs = (peak(library, mesh, width, depth, **options) for library in (hp, fsdp))
            assert ours <= theirs + allowance(name, width, depth), (name, options)


@pytest.mark.parametrize("like_nccl", [False, True])
@on_ranks(2, devices=SIM)
def test_peak_memory_is_no_more_than_fsdp2s(like_nccl, monkeypatch):
    if like_nccl:
        monkeypatch.setitem(capabilities._TABLE, "simccl", capabilities._TABLE["nccl"])
        monkeypatch.setattr("hyper_parallel.layout.buckets.OWN_BUCKET_BYTES", 1024)
    # Where activations set the peak, a prefetched unit's biases and norms are there twice.
    staged = 4 * 6 if like_nccl else 0
    padding = 2 * 16
    compare_peaks(
        mesh_of("sim"), lambda name, width, depth: (staged * width + padding) * (name == "busy")
    )


@on_ranks(4, devices=SIM)
def test_peak_memory_under_hsdp():
    # Each unit's bucket starts and ends on 512 bytes.
    compare_peaks(mesh_of("sim", (2, 2)), lambda name, width, depth: 1024 * (depth + 1), ["deep"])


@on_ranks(2, devices=SIM)
def test_with_offload_the_peak_does_not_grow_with_depth():
    shallow, deep = (peak(hp, mesh_of("sim"), 96, depth, offload=True) for depth in (4, 12))
    activations_a_layer = 2 * 96 * 4 * 9
    assert deep - shallow <= 8 * activations_a_layer < 96 * 96 * 6 * 4 / 2


@pytest.mark.parametrize(("cast_on_device", "most"), [(False, 8), (True, 12)])
@on_ranks(2, devices=SIM)
def test_offload_moves_little_and_holds_nothing(cast_on_device, most):
    options = {"offload": True, "bf16": True, "cast_on_device": cast_on_device}
    model, optimizer = build(hp, mesh_of("sim"), 48, 6, **options)
    step(model, optimizer, 2)
    elements = sum(param.to_local().numel() for param in model.parameters())
    for micro_batches in 1, 3:
        moved = torch.sim.h2d() + torch.sim.d2h()
        allocations = torch.sim.pinned_allocations()
        with simdevice.watch() as report:
            step(model, optimizer, micro_batches)
        moved = torch.sim.h2d() + torch.sim.d2h() - moved
        assert most - 1 < moved / elements / micro_batches <= most
        assert report.races == [] and report.device_syncs == 0
        assert torch.sim.pinned_allocations() == allocations
        assert torch.sim.memory_allocated() == model.scale.nbytes


@on_ranks(2, devices=SIM)
def test_pinned_memory_wastes_little(monkeypatch):
    monkeypatch.setattr(pinned, "_pinned_block", blocks := mock.Mock(wraps=pinned._pinned_block))
    for width, depth, bf16 in (53, 7, False), (75, 4, True), (106, 11, True):
        gc.collect()
        before, allocations = torch.sim.pinned_bytes(), blocks.call_count
        model, _ = build(hp, mesh_of("sim"), width, depth, offload=True, bf16=bf16)
        model(torch.zeros(2, dtype=torch.long, device="sim")).backward()
        params = list(model.parameters())
        assert all(p.to_local().is_pinned() and p.grad.to_local().is_pinned() for p in params)
        needed = sum(p.numel() for p in params) / 2 * (10 if bf16 else 8)
        assert torch.sim.pinned_bytes() - before < 1.1 * needed
        assert 0 < blocks.call_count - allocations <= depth + 1
        del model, params, _


@pytest.mark.parametrize("like_nccl", [False, True])
@on_ranks(4, devices=SIM)
def test_one_launch_a_unit_and_phase_and_no_host_wait(like_nccl, monkeypatch):
    monkeypatch.setattr("hyper_parallel.layout.buckets.OWN_BUCKET_BYTES", 64)
    if like_nccl:
        monkeypatch.setitem(capabilities._TABLE, "simccl", capabilities._TABLE["nccl"])
    for offload in False, True:
        model, optimizer = build(hp, mesh_of("sim", (2, 2)), 16, 3, offload=offload)
        step(model, optimizer)
        with simdevice.watch() as report:
            step(model, optimizer)
        kinds = [
            sum(kind in name.replace("_", "") for name in report.collectives)
            for kind in ("allgather", "reducescatter", "allreduce")
        ]
        assert kinds == [6, 4, 4] and len(report.collectives) == 14
        assert report.races == [] and report.device_syncs == 0
        assert report.host_waits == offload, report.host_wait_reasons


@on_ranks(2, devices=SIM)
def test_replicas_are_made_equal_through_bounded_staging(monkeypatch):
    monkeypatch.setattr(mover, "STAGING_BYTES", 4096)
    torch.manual_seed(torch.distributed.get_rank())
    model, _ = build(hp, mesh_of("sim", (2, 1)), 96, 2, offload=True)
    torch.sim.reset_peak_memory_stats()
    hp.get_hsdp_state(model).lazy_init()
    assert torch.sim.max_memory_allocated() <= 4096 + model.scale.nbytes
    torch.manual_seed(0)
    for got, want in zip(model.parameters(), Stack(96, 2).parameters(), strict=True):
        assert torch.equal(got.to_local(), want)


@on_ranks(2, devices=SIM)
def test_a_deleted_model_frees_its_memory():
    for shape, offload in ((2,), False), ((2, 1), False), ((2,), True):
        model, optimizer = build(hp, mesh_of("sim", shape), 16, 2, offload=offload)
        step(model, optimizer)
        model.set_requires_gradient_sync(False)
        model(torch.zeros(2, dtype=torch.long, device="sim")).backward()
        del model, optimizer
        # The device's autograd thread lets go of its last backward when it starts another.
        torch.ones(1, device="sim", requires_grad=True).exp().sum().backward()
        gc.collect()
        assert torch.sim.memory_allocated() <= 16 and torch.sim.pinned_bytes() == 0  # that one's
