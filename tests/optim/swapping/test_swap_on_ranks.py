import copy
import gc
from functools import partial

import pytest
import torch
from torch import optim

import hyper_parallel as hp
from hyper_parallel.optim.state import moved
from hyper_parallel.torch_internals.dtensor import local_or_self
from tests import simdevice
from tests.optim.flat_shards import assert_same_bits, sharded, step_all
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.record import no_races

SHAPES = [(301, 9), (5, 3), (1, 1100), (), (41, 31), (1101,), (35, 33)]
LARGE = [(1024, 128), *[(128, 64), (128,)] * 16, (64, 64)]
REQUIRED = [
    optim.Adam,
    partial(optim.Adam, amsgrad=True, fused=True),
    partial(optim.AdamW, amsgrad=True),
    partial(optim.AdamW, foreach=True),
    partial(optim.AdamW, fused=True),
    partial(hp.optim.AdamW, amsgrad=True),
    optim.SGD,
    partial(optim.SGD, momentum=0.9, dampening=0.5),
    partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    partial(optim.RMSprop, momentum=0.9, centered=True),
]
OTHERS = [optim.Adadelta, optim.Adagrad, optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD]


class Signum(optim.Optimizer):
    """Not element-wise, and it refuses a trial, so nothing is known of its state beforehand."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for param in (p for g in self.param_groups for p in g["params"] if p.grad is not None):
            assert param.shape in SHAPES + LARGE
            state = self.state[param]
            state["average"] = state.get("average", 0) * 0.5 + param.grad
            param.sub_(state["average"].sign() * param.abs().mean(), alpha=0.1)


def pair(make, device, shapes=SHAPES, dtypes=None, local_device=None, **config):
    mine, theirs = (sharded(device, shapes, dtypes, local_device) for _ in range(2))
    # torch's multi-tensor kernels refuse a mix of DTensors and plain tensors.
    optimizers = [
        make([{"params": each.params[:-1]}, {"params": each.params[-1:], "lr": 0.3}], lr=0.1)
        for each in (mine, theirs)
    ]
    swapped = hp.swap_optimizer(optimizers[0], hp.SwapOptimizerConfig(**config))
    return (mine, swapped), (theirs, optimizers[1])


def train_and_compare(mine, theirs, script=((4,), (), (0, 5), ())):
    for missing in script:
        step_all(mine, theirs, missing=missing)
        assert_same_bits(mine[0].params, theirs[0].params)
        assert_same_bits(mine[1].state_dict(), theirs[1].state_dict())


def on_host(optimizer, param):
    state = optimizer.state[param]
    return {key for key in state if key != "step" and local_or_self(state[key]).is_cpu}


def allocated():
    gc.collect()
    torch.sim.reset_peak_memory_stats()
    return torch.sim.memory_allocated()


@on_ranks(2, devices=ALL_DEVICES)
def test_same_bits_as_unswapped(device):
    for make in REQUIRED:
        train_and_compare(*pair(make, device))
    for make in (*OTHERS, Signum):
        train_and_compare(*pair(make, device, swap_times=3), script=((), (4,)))
    dtypes = [torch.bfloat16, torch.float32, torch.float64] * 2 + [torch.bfloat16]
    for make in (optim.AdamW, hp.optim.AdamW):
        train_and_compare(*pair(make, device, dtypes=dtypes, min_numel=0, swap_times=5))


@on_ranks(2, devices=ACCELERATORS)
def test_options_choose_what_is_on_the_host(device):
    for config, large, small in [
        ({}, {"exp_avg", "exp_avg_sq"}, set()),
        ({"state_keys": ["exp_avg_sq"], "min_numel": 15}, {"exp_avg_sq"}, {"exp_avg_sq"}),
        ({"swap_times": 1, "packed_swap": False}, {"exp_avg", "exp_avg_sq"}, set()),
        ({"min_numel": 10**6}, set(), set()),
    ]:
        for make in (optim.AdamW, hp.optim.AdamW):
            mine, theirs = pair(make, device, **config)
            with no_races(device):
                train_and_compare(mine, theirs, script=((4,), ()))
            assert [on_host(mine[1], param) for param in mine[0].params[:2]] == [large, small]


@on_ranks(2, devices=("sim",))
def test_host_resident_parameters_never_touch_the_device(device):
    for make in (optim.AdamW, hp.optim.AdamW):
        mine, theirs = pair(make, device, local_device="cpu")
        before = allocated()
        train_and_compare(mine, theirs)
        assert torch.sim.max_memory_allocated() == before


@on_ranks(1, devices=ACCELERATORS)
def test_plain_models_with_other_layouts_and_optimizers(device):
    for make in (optim.Adafactor, optim.Muon, optim.Rprop, partial(optim.AdamW, fused=True)):
        results = []
        for wrap in (hp.swap_optimizer, lambda optimizer: optimizer):
            torch.manual_seed(0)
            params = [torch.randn(40, 30).to(device).t(), torch.randn(50, 60).to(device)]
            optimizer = wrap(make(params))
            for _ in range(3):
                for param in params:
                    param.grad = torch.empty_like(param).copy_(torch.randn(param.shape))
                optimizer.step()
            results.append((params, optimizer.state_dict()))
        assert_same_bits(*results)


@pytest.mark.parametrize("make", [optim.AdamW, hp.optim.AdamW, Signum])
@on_ranks(2, devices=("sim",))
def test_peak_traffic_and_ordering(device, make):
    shapes = [(128, 64)] * 64 if make is Signum else LARGE  # Signum cannot split a large one
    (shards, optimizer), peer = pair(make, device, shapes)
    start = allocated()
    step_all(peer)
    state_bytes = allocated() - start
    swapped_bytes = sum(
        local_or_self(value).nbytes
        for state in peer[1].state.values()
        for value in state.values()
        if value.numel() >= 1024
    )
    for step in range(3):
        shards.give_grads()
        before, up, down = allocated(), torch.sim.h2d(), torch.sim.d2h()
        copies = torch.sim.h2d_copies(), torch.sim.d2h_copies()
        with simdevice.watch() as report:
            optimizer.step()
            for state in optimizer.state.values():  # the host may read at once
                for value in map(local_or_self, state.values()):
                    if value.is_cpu:
                        value.sum()
        assert (report.races, report.device_syncs) == ([], 0)
        peak = (torch.sim.max_memory_allocated() - before) / state_bytes
        print(f"step {step}: {peak:.1%} of the state at the peak")
        assert peak < (0.25 if step and make is not Signum else 0.4)
        if make is not Signum:
            assert report.host_waits == 1
            assert torch.sim.h2d() - up == (swapped_bytes if step else 0)
            assert torch.sim.d2h() - down == swapped_bytes
            # One a batch, and one more for each of the 8 pieces of the first parameter.
            assert torch.sim.h2d_copies() - copies[0] <= 16 + 8 + 2
            assert torch.sim.d2h_copies() - copies[1] <= 16 + 8 + 2
    optimizer.zero_grad()
    assert allocated() - start < 1.03 * state_bytes
    assert torch.sim.pinned_bytes() < 1.1 * swapped_bytes


@on_ranks(1, devices=ACCELERATORS)
def test_state_that_a_changed_setting_brings_is_swapped_too(device):
    mine, theirs = pair(optim.RMSprop, device)
    train_and_compare(mine, theirs, script=[(0,)])
    for _, optimizer in (mine, theirs):
        optimizer.state.clear()
        optimizer.param_groups[0]["momentum"] = 0.9
    train_and_compare(mine, theirs, script=[(), ()])
    assert on_host(mine[1], mine[0].params[0]) == {"square_avg", "momentum_buffer"}


@on_ranks(1, devices=("sim",))
def test_packing_and_missing_gradients_set_the_copies(device):
    for packed, missing, expected in [(None, (), 4), (False, (), 32), (False, range(8), 16)]:
        (shards, optimizer), _ = pair(
            optim.Adam, device, [(64, 64)] * 16, swap_times=4, packed_swap=packed
        )
        step_all((shards, optimizer))
        shards.give_grads(missing)
        up, down = torch.sim.h2d_copies(), torch.sim.d2h_copies()
        optimizer.step()
        assert (torch.sim.h2d_copies() - up, torch.sim.d2h_copies() - down) == (expected,) * 2


@on_ranks(1, devices=ACCELERATORS)
def test_a_failed_step_leaves_no_copy_under_way(device, monkeypatch):
    mine, theirs = pair(optim.Adam, device, LARGE)
    step_all(mine, theirs)
    with no_races(device):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(optim.Adam, "step", lambda self: 1 / 0)
            mine[0].give_grads()
            mine[1].step()
        local_or_self(mine[1].state[mine[0].params[0]]["exp_avg"]).mul_(1)
    theirs[0].give_grads()
    train_and_compare(mine, theirs, script=[()])


@on_ranks(2, devices=("sim",))
def test_loading_never_brings_the_state_to_the_device(device):
    for source in ("cpu", device):
        for make in (partial(optim.AdamW, fused=True), hp.optim.AdamW):
            mine, theirs = pair(make, device)
            step_all(theirs)
            mine[0].give_grads()
            for param, other in zip(mine[0].params, theirs[0].params, strict=True):
                local_or_self(param).detach().copy_(local_or_self(other))
            saved = copy.deepcopy(theirs[1].state_dict())
            for state in saved["state"].values():
                state.update({k: moved(v, torch.device(source)) for k, v in state.items()})
            before = allocated()
            mine[1].load_state_dict(saved)
            assert torch.sim.max_memory_allocated() - before < 8192  # counters and small state
            assert local_or_self(mine[1].state[mine[0].params[0]]["exp_avg"]).is_pinned()
            train_and_compare(mine, theirs, script=[()])
            mine[1].load_state_dict(mine[1].state_dict())
            train_and_compare(mine, theirs, script=[()])


@on_ranks(2, devices=ALL_DEVICES)
def test_masters_train_as_an_fp32_model_does(device):
    for make, grad_dtype in [(optim.Adam, None), (hp.optim.AdamW, torch.float32), (Signum, None)]:
        low = [torch.bfloat16] * len(SHAPES)
        (shards, optimizer), _ = pair(make, device, dtypes=low, include_master_params=True)
        _, (wide, peer) = pair(make, device)
        assert optimizer.supports_main_grad
        for param, twin in zip(shards.params, wide.params, strict=True):
            local_or_self(twin).detach().copy_(local_or_self(param))
        for _ in range(3):
            shards.give_grads(dtype=grad_dtype)
            for param, twin in zip(shards.params, wide.params, strict=True):
                twin.grad = param.grad.float()
            optimizer.step()
            peer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            for param, twin in zip(shards.params, wide.params, strict=True):
                assert_same_bits(param, twin.bfloat16())
                assert_same_bits(optimizer.state[param], peer.state[twin] | {"master_param": twin})
        assert "master_param" in on_host(optimizer, shards.params[0])
