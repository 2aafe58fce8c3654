"""Situations in which a missing wait shows, as a race report or as wrong numbers."""

import pytest
import torch

import hyper_parallel as hp
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.late_worker import LateWorker
from tests.support.oracle import DIM, Twins, mesh_of, sgd, squares
from tests.support.record import no_races

OFFLOAD = hp.CPUOffloadPolicy()


@torch.no_grad()
def halve(params):
    for param in params:
        param.mul_(0.5)


@on_ranks(2, devices=ACCELERATORS)
def test_the_host_never_writes_to_what_is_being_uploaded(device):
    x = torch.ones(4, DIM, device=device)
    for policy in hp.MixedPrecisionPolicy(), hp.MixedPrecisionPolicy(torch.bfloat16):
        twins = Twins().sharded(mesh_of(device), mp_policy=policy, offload_policy=OFFLOAD)
        model, state = twins.model, twins.plain.state_dict()
        shards, optimizer = list(model.parameters()), sgd(model)
        squares(model, 0, 0).backward()
        with no_races(device):
            with torch.no_grad():
                model(x)
            halve(shards)
            model(x)
            optimizer.step()
            model(x)
            model.load_state_dict(state)
            model(x)
            model(x)
        with no_races(device):
            model.blocks[0].unshard()
            halve(shards)


@on_ranks(2, devices=ACCELERATORS)
def test_training_does_not_depend_on_the_host_workers_speed(device, monkeypatch):
    LateWorker(monkeypatch)
    policy = hp.MixedPrecisionPolicy(torch.float64)
    twins = Twins().sharded(mesh_of(device), mp_policy=policy, offload_policy=OFFLOAD)
    with no_races(device):
        twins.train(steps=1)
        twins.train(steps=2, micro_batches=2)

        squares(twins.model, 8, 0).backward()
        x = torch.ones(4, DIM, device=device, requires_grad=True)
        x.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            twins.model(x).sum().backward()
        twins.model.zero_grad(set_to_none=False)
        twins.train(steps=1)


@on_ranks(2, devices=ACCELERATORS)
def test_parked_weights_may_be_read_and_written_at_once(device):
    twins = Twins().sharded(mesh_of(device))
    with no_races(device):
        twins.model.offload_weights()
        twins.check_weights()
        on_host = twins.model.state_dict()
        twins.model.onload_weights()
        halve(on_host.values())
    twins.check_weights()


@on_ranks(2, devices=ACCELERATORS)
def test_the_next_forward_follows_the_post_optimizer_event(device):
    model, module = Twins().sharded(mesh_of(device)).train(steps=1).model, getattr(torch, device)
    x, side = torch.ones(4, DIM, device=device), module.Stream()
    side.wait_stream(module.current_stream())
    with no_races(device):
        with module.stream(side):
            halve(model.parameters())
        model.set_post_optim_event(side.record_event())
        model(x)
