"""`offload_activations`: the same bits, in device memory that does not grow with depth."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests import simdevice
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.oracle import Twins, mesh_of
from tests.support.record import no_races

SIM = ("sim",)
WIDTH, ROWS = 6, 256
ACTIVATION = WIDTH * ROWS * 4


class Block(nn.Module):
    """It saves views, its own output, and a mask that all blocks share."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        a, b, c = self.up(x).chunk(3, -1)
        return (x + self.down(a.sin() * b.t().cos().t() * c[1:2] * mask)).tanh()


class Model(nn.Module):
    def __init__(self, depth, checkpointing):
        super().__init__()
        wrap = checkpoint_wrapper if checkpointing == "inside" else lambda block: block
        self.blocks = nn.ModuleList(wrap(Block()) for _ in range(depth))
        self.head, self.checkpointing = nn.Linear(WIDTH, 1), checkpointing

    def forward(self, x):
        mask = x.detach().sign()
        for block in self.blocks:
            if self.checkpointing in ("reentrant", "outside"):
                x = checkpoint(block, x, mask, use_reentrant=self.checkpointing == "reentrant")
            else:
                x = block(x, mask)
        return self.head(x).square().mean()


def build(mesh, depth=4, checkpointing=None, blocks=True, root=True, **options):
    torch.manual_seed(0)
    model = Model(depth, checkpointing)
    for block in model.blocks:
        hp.fully_shard(block, mesh, offload_activations=blocks, **options)
    return hp.fully_shard(model, mesh, offload_activations=root, **options)


def inputs(seed=0):
    generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    x = torch.randn(ROWS, WIDTH, generator=generator)
    return x.to(torch.accelerator.current_accelerator()).requires_grad_()


def once(model):
    model(inputs()).backward()


def oldest_first(model):
    for loss in [model(inputs(seed)) for seed in range(3)]:
        loss.backward()


def twice(model):
    loss = model(inputs())
    loss.backward(retain_graph=True)
    loss.backward()


def second_order(model):
    x = inputs()
    (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
    slope.square().sum().backward()


def after_an_abandoned_forward(model):
    model(inputs(1))
    once(model)


def partway_first(model):
    """What the first backward has prefetched for an earlier block is not used."""
    hidden = []
    with model.blocks[2].register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
        loss = model(inputs())
    torch.autograd.grad(loss, hidden, retain_graph=True)
    loss.backward()


def gradients(model, program):
    with no_races(torch.accelerator.current_accelerator().type):
        program(model)
    return [param.grad.to_local().cpu() for param in model.parameters()]


@on_ranks(2, devices=ACCELERATORS)
def test_the_numbers_are_the_same_to_the_bit(device):
    mesh = mesh_of(device)
    bf16 = {"mp_policy": hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for program, options in (
        (once, {}),
        (once, bf16 | {"offload_policy": hp.CPUOffloadPolicy()}),
        (once, {"checkpointing": "reentrant"}),
        (once, {"checkpointing": "inside"}),
        (oldest_first, {"checkpointing": "outside"}),
        (oldest_first, {}),
        (twice, {}),
        (partway_first, {}),
        (second_order, {}),
        (after_an_abandoned_forward, {}),
    ):
        wanted = gradients(build(mesh, blocks=False, root=False, **options), program)
        got = gradients(build(mesh, **options), program)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def peak(model, program=once):
    program(model)
    gc.collect()
    torch.sim.reset_peak_memory_stats()
    before = torch.sim.memory_allocated()
    with simdevice.watch() as report:
        program(model)
    assert report.races == [] and report.device_syncs == 0
    assert torch.sim.memory_allocated() == before
    return torch.sim.max_memory_allocated() - before


@on_ranks(2, devices=SIM)
def test_the_peak_does_not_grow_with_depth():
    mesh = mesh_of("sim")
    for program, options in (
        (once, {"root": False}),
        (once, {"blocks": False}),
        (twice, {}),
        *((once, {"checkpointing": kind}) for kind in ("reentrant", "inside", "outside")),
    ):
        shallow, deep = (peak(build(mesh, depth, **options), program) for depth in (5, 7))
        assert deep - shallow < ACTIVATION / 2, options
    shallow, deep = (peak(build(mesh, depth, blocks=False, root=False)) for depth in (1, 3))
    assert deep - shallow > 2 * 6 * ACTIVATION


@on_ranks(2, devices=SIM)
def test_backward_prefetches_and_no_weight_travels():
    model, uploaded = build(mesh_of("sim"), 5), []
    once(model)
    model.blocks[1].register_full_backward_pre_hook(lambda *_: uploaded.append(torch.sim.h2d()))
    x = inputs()
    down, up = torch.sim.d2h(), torch.sim.h2d()
    with simdevice.watch() as report:
        model(x).backward()
    assert report.host_waits == 0, report.host_wait_reasons
    each = (uploaded[0] - up) / ACTIVATION / 2  # block 2 has run, and block 1 is on its way
    assert 6 < each < 12 and (torch.sim.d2h() - down) / ACTIVATION < 4 * each + 6


class Saves(nn.Linear):
    def forward(self, x, then=lambda saved: saved):
        return then(super().forward(x).exp())


@on_ranks(2, devices=SIM)
def test_changes_in_place_are_still_refused_and_dtensors_travel_too():
    mesh = mesh_of("sim")
    first, second, third = (
        hp.fully_shard(Saves(WIDTH, WIDTH), mesh, offload_activations=True) for _ in range(3)
    )
    hidden = first(inputs())
    loss = third(second(hidden + 0)).sum()
    hidden.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    def as_dtensor(x):
        return DTensor.from_local(x, mesh, [Replicate()]).tanh().sin().to_local()

    results, copied = [], []
    for then in as_dtensor, lambda x: x.tanh().sin():
        x, before = inputs(), torch.sim.d2h()
        third(second(first(x / 9, then) / 9) / 9).sum().backward()
        copied.append(torch.sim.d2h() - before)
        results.append(x.grad.cpu())
    assert torch.equal(*results) and copied[0] >= copied[1] - 1024


@on_ranks(2)
def test_on_the_cpu_it_moves_nothing():
    Twins().sharded(mesh_of("cpu"), offload_activations=True).train(steps=1)
    with pytest.raises(TypeError, match="offload_activations must be True or False"):
        hp.fully_shard(nn.Linear(1, 1), offload_activations="no")
