"""Clipping and the optimizers on what `fully_shard` really makes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.torch_internals.dtensor import local_or_self
from tests.optim.flat_shards import assert_same_bits, piece
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.record import no_races


def swapped(make, **options):
    config = hp.SwapOptimizerConfig(min_numel=64, swap_times=4, **options)
    return lambda params, **settings: hp.swap_optimizer(make(params, **settings), config)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 33), nn.Linear(33, 1))


def shard(model, device, shape=(2,), **options):
    mesh = hp.init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in (model[0], model[2], model):
        hp.fully_shard(module, mesh, **options)
    return model


def train(model, optimizer, device, steps, clip=hp.clip_grad_norm_):
    norms = []
    for step in steps:
        batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(step))
        if isinstance(model, hp.HSDPModule):
            batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
        model(batch.to(device, model[0].weight.dtype)).square().mean().backward()
        norms.append(clip(model.parameters(), 0.05).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@on_ranks(2, devices=ALL_DEVICES)
def test_trains_as_one_process_does(device, shape):
    plain = network()
    peer = torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-4)
    norms = train(plain, peer, "cpu", range(3), torch.nn.utils.clip_grad_norm_)
    for make in (hp.optim.AdamW, swapped(hp.optim.AdamW), swapped(torch.optim.AdamW)):
        for options in ({}, {"offload_policy": hp.CPUOffloadPolicy()}):
            model = shard(network(), device, shape, **options)
            optimizer = make(model.parameters(), lr=0.01, eps=1e-4)
            assert train(model, optimizer, device, range(3)) == pytest.approx(norms, rel=1e-5)
            for param, whole in zip(model.parameters(), plain.parameters(), strict=True):
                expected = piece(whole, param.device_mesh, param.placements)
                torch.testing.assert_close(local_or_self(param).cpu(), expected)
            state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
            torch.testing.assert_close(state["state"], peer.state_dict()["state"])


@pytest.mark.parametrize(
    "make",
    [
        hp.optim.AdamW,
        swapped(hp.optim.AdamW),
        swapped(torch.optim.Adam, include_master_params=True),
    ],
    ids=["flat", "swapped", "masters"],
)
@pytest.mark.parametrize("main_grad", [False, True])
@on_ranks(2, devices=ACCELERATORS)
def test_bf16_training_resumes_to_the_bit(device, tmp_path, make, main_grad):
    def build():
        policy = hp.MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=main_grad)
        model = shard(network().bfloat16(), device, mp_policy=policy)
        return model, make(model.parameters(), lr=0.01)

    first, second = build(), build()
    with no_races(device, device_syncs=0):
        train(*first, device, range(2))
    hp.save_checkpoint(tmp_path, *first)
    hp.load_checkpoint(tmp_path, *second)
    assert train(*first, device, range(2, 4)) == train(*second, device, range(2, 4))
    assert_same_bits(*(copy.deepcopy(each.state_dict()) for _, each in (first, second)))
    assert_same_bits(*(list(model.parameters()) for model, _ in (first, second)))


@on_ranks(2)
def test_an_update_that_communicates_gets_the_same_batches_on_all_ranks(device):
    results = []
    for make in (torch.optim.Muon, swapped(torch.optim.Muon)):
        model = shard(network(), device)
        train(model, make([model[0].weight, model[2].weight]), device, range(2))
        results.append(list(model.parameters()))
    assert_same_bits(*results)
