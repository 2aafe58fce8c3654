import copy
import gc
from functools import partial

import pytest
import torch
from torch import optim

import hyper_parallel as hp
from hyper_parallel.optim.mover import mover_of
from hyper_parallel.torch_internals.dtensor import local_or_self
from tests import simdevice
from tests.optim.flat_shards import assert_same_bits, sharded, step_all
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks

SHAPES = [(64, 32), (32,), (32, 32), (1, 5), (), (40, 31), (9,)]


def swapped(params):
    config = hp.SwapOptimizerConfig(include_master_params=True)
    return hp.swap_optimizer(optim.AdamW(params, fused=True), config)


MAKERS = [partial(optim.AdamW, fused=True), optim.NAdam, hp.optim.AdamW, swapped]


def build(make, device):
    dtype = torch.bfloat16 if make is swapped else torch.float32
    shards = sharded(device, SHAPES, [dtype] * len(SHAPES))
    return shards, make([{"params": shards.params[:-1]}, {"params": shards.params[-1:]}])


def devices(optimizer):
    return [
        {key: local_or_self(value).device.type for key, value in state.items()}
        for state in optimizer.state_dict()["state"].values()
    ]


def allocated():
    gc.collect()
    return torch.sim.memory_allocated()


@on_ranks(2, devices=ALL_DEVICES)
def test_training_goes_on_as_if_nothing_had_moved(device):
    for make in MAKERS:
        mine, theirs = build(make, device), build(make, device)
        optimizer = mine[1]
        hp.onload_optimizer_states(optimizer)
        for _ in range(3):
            for _ in range(2):
                hp.offload_optimizer_states(optimizer)
            assert mover_of(optimizer).is_offloaded
            assert all(set(state.values()) == {"cpu"} for state in devices(optimizer))
            assert_same_bits(optimizer.state_dict(), theirs[1].state_dict())
            with pytest.raises(RuntimeError, match=r"onload_optimizer_states\(optimizer\)"):
                optimizer.step()
            for _ in range(2):
                with torch.inference_mode():
                    hp.onload_optimizer_states(optimizer)
            assert not mover_of(optimizer).is_offloaded
            assert devices(optimizer) == devices(theirs[1])
            step_all(mine, theirs)
        assert_same_bits(mine[0].params, theirs[0].params)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_load_while_offloaded_is_kept(device):
    for make in MAKERS:
        for steps_before in (0, 1):
            mine, theirs = build(make, device), build(make, device)
            for _ in range(steps_before):
                step_all(mine, theirs)
            other = build(make, device)
            step_all(other)
            step_all(other)
            hp.offload_optimizer_states(mine[1])
            for _, optimizer in (mine, theirs):
                optimizer.load_state_dict(copy.deepcopy(other[1].state_dict()))
            assert all(set(state.values()) == {"cpu"} for state in devices(mine[1]))
            hp.onload_optimizer_states(mine[1])
            assert devices(mine[1]) == devices(theirs[1])
            step_all(mine, theirs)
            assert_same_bits(mine[0].params, theirs[0].params)


@on_ranks(1, devices=ACCELERATORS)
def test_loaded_state_follows_weights_that_return_after_it(device):
    param = torch.nn.Parameter(torch.ones(4, device=device))
    optimizer = optim.AdamW([param], fused=True)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.data = param.data.cpu()
    hp.offload_optimizer_states(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(2):
        hp.offload_optimizer_states(optimizer)
        hp.onload_optimizer_states(optimizer)
    param.data = param.data.to(device)
    optimizer.step()
    assert optimizer.state[param]["step"].item() == 2


@on_ranks(1, devices=("sim",))
def test_nothing_stays_on_the_device_and_nothing_grows(device):
    for make in MAKERS:
        shards, optimizer = build(make, device)
        bare = allocated()
        step_all((shards, optimizer))
        earlier = optimizer.state_dict()  # holding one must pin nothing
        seen = set()
        for _ in range(50 if make is hp.optim.AdamW else 3):
            with simdevice.watch() as report:
                hp.offload_optimizer_states(optimizer)
                assert torch.sim.memory_allocated() == bare
                held = [local_or_self(v) for s in optimizer.state.values() for v in s.values()]
                for tensor in held:
                    tensor.mul_(1)
                hp.onload_optimizer_states(optimizer)
                for tensor in held:
                    tensor.mul_(1)
            assert (report.races, report.device_syncs) == ([], 0)
            step_all((shards, optimizer))
            seen.add((torch.sim.memory_allocated(), torch.sim.pinned_allocations()))
        assert len(seen) == 1
        del earlier


@on_ranks(1, devices=("sim",))
def test_flat_state_moves_as_flat_buffers(device):
    shards = sharded(device, [(16,)] * 9)  # three runs
    optimizer = hp.optim.AdamW(shards.params)
    step_all((shards, optimizer))
    down, up = torch.sim.d2h_copies(), torch.sim.h2d_copies()
    hp.offload_optimizer_states(optimizer)
    hp.onload_optimizer_states(optimizer)
    assert (torch.sim.d2h_copies() - down, torch.sim.h2d_copies() - up) == (6, 6)


@on_ranks(1, devices=("sim",))
def test_nested_state(device):
    results = []
    for offload in (False, True):
        param = torch.nn.Parameter(torch.arange(5.0).to(device))
        optimizer = optim.LBFGS([param], lr=0.1, max_iter=3)
        bare = allocated()

        def closure(param=param):
            param.grad = param.detach() ** 3
            return (param**4).sum() / 4

        for _ in range(2):
            optimizer.step(closure)
            optimizer.zero_grad()
            if offload:
                hp.offload_optimizer_states(optimizer)
                assert allocated() == bare
                hp.onload_optimizer_states(optimizer)
        results.append(param)
    assert_same_bits(*results)
