"""State that is swapped, flat, in fp32 on bf16 shards, or parked on the host."""

import copy

import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.comm.whole import mover
from hyper_parallel.torch_internals.dtensor import local_or_self
from tests.checkpoint.state_twins import (
    OPTIMIZERS,
    assert_same,
    assert_same_weights,
    local_copy,
    mesh_of,
    train,
    trained,
    twins,
    two_groups,
)
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks

FULL = hp.StateDictOptions(full_state_dict=True)


def swapped(optimizer, **config):
    return hp.swap_optimizer(optimizer, hp.SwapOptimizerConfig(swap_times=2, min_numel=2, **config))


def flat_adamw(params):
    return hp.optim.AdamW(params, lr=0.01, eps=1e-4)


def reload(how, model, optimizer, other, other_optimizer):
    hp.set_model_state_dict(other, hp.get_model_state_dict(model))
    if how == "consolidated":
        state = hp.consolidate_optimizer_state(model, optimizer)
        hp.load_consolidated_optimizer_state(other, other_optimizer, state)
    else:
        state = copy.deepcopy(hp.get_optimizer_state_dict(model, optimizer, options=how))
        hp.set_optimizer_state_dict(other, other_optimizer, state, options=how)


@on_ranks(2, devices=ALL_DEVICES)
def test_swapped_and_flat_optimizers_equal_the_plain_one(device):
    mesh = mesh_of(device)
    for name, build in (
        ("adamw", flat_adamw),
        ("adamw", lambda params: swapped(flat_adamw(params))),
        ("momentum", lambda params: swapped(OPTIMIZERS["momentum"](params))),
    ):
        for how in ("consolidated", None):
            (model, plain), (other, _) = twins(mesh), twins(mesh, seed=1)
            optimizer, resumed = build(two_groups(model)), build(two_groups(other))
            reference = OPTIMIZERS[name](two_groups(plain))
            train(model, optimizer, mesh=mesh)
            train(plain, reference)
            reload(how, model, optimizer, other, resumed)
            other.uses_late = plain.uses_late = True
            train(other, resumed, (2,), mesh)
            train(plain, reference, (2,))
            assert_same_weights(other, plain)
            state = hp.consolidate_optimizer_state(other, resumed, recipient_rank=None)
            assert_same(state["state"], reference.state_dict()["state"])


@pytest.mark.parametrize("masters", [False, True])
@on_ranks(2)
def test_fp32_state_on_bf16_shards_stays_fp32(masters):
    mesh = mesh_of("cpu")

    def build():
        policy = hp.MixedPrecisionPolicy(torch.bfloat16, apply_grad_on_fp32_main_grad=True)
        model, _ = twins(mesh, dtype=torch.bfloat16, mp_policy=policy)
        if masters:
            return model, swapped(
                OPTIMIZERS["nadam"](model.parameters()), include_master_params=True
            )
        return model, flat_adamw(model.parameters())

    model, optimizer = build()
    initial = hp.get_optimizer_state_dict(model, optimizer)["state"]["first.weight"]
    train(model, optimizer, mesh=mesh)
    real = optimizer.state[model.first.weight]
    assert {key: value.dtype for key, value in initial.items()} == dict.fromkeys(
        real, torch.float32
    )
    assert ("master_param" in real) == masters
    for how in ("consolidated", None, FULL):
        other, resumed = build()
        reload(how, model, optimizer, other, resumed)
        assert_same(local_copy(resumed.state_dict()), local_copy(optimizer.state_dict()), 0)


@on_ranks(2, devices=ACCELERATORS)
def test_swapped_state_is_never_whole_on_the_device(device, monkeypatch):
    monkeypatch.setattr(mover, "STAGING_BYTES", 32 << 10)
    model = hp.fully_shard(torch.nn.Linear(512, 513), mesh=mesh_of(device))
    optimizer = swapped(torch.optim.AdamW(model.parameters()))
    model(torch.ones(512, device=device)).sum().backward()
    optimizer.step()
    fresh = swapped(torch.optim.AdamW(model.parameters()))
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    hp.get_optimizer_state_dict(model, fresh)
    hp.load_consolidated_optimizer_state(
        model, fresh, hp.consolidate_optimizer_state(model, optimizer)
    )
    assert torch.accelerator.max_memory_allocated() - before <= mover.STAGING_BYTES
    assert_same(local_copy(fresh.state_dict()), local_copy(optimizer.state_dict()), 0)


@on_ranks(2, devices=ALL_DEVICES)
def test_parked_state_is_read_and_loaded_where_it_is(device):
    mesh = mesh_of(device)
    model, optimizer, plain, reference = trained(mesh)
    with hp.offloaded(model, optimizer):
        state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
        assert_same(state, reference.state_dict())
        assert_same(
            hp.get_state_dict(model, optimizer, options=FULL), hp.get_state_dict(plain, reference)
        )
        hp.load_consolidated_optimizer_state(model, optimizer, state)
        assert local_or_self(optimizer.state[model.first.weight]["exp_avg"]).device.type == "cpu"
    train(model, optimizer, (2,), mesh)
    train(plain, reference, (2,))
    assert_same_weights(model, plain)
