"""Consolidated optimizer state equals the plain optimizer's, and loads onto any mesh."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hyper_parallel as hp
from hyper_parallel.layout.nesting import leaves
from hyper_parallel.torch_internals.dtensor import local_or_self
from tests.checkpoint.state_twins import (
    OPTIMIZERS,
    assert_same,
    assert_same_weights,
    local_copy,
    mesh_of,
    plain_net,
    train,
    trained,
    twins,
    two_groups,
)
from tests.ranks import ALL_DEVICES, on_ranks


def resume(mesh, name, plain, state, source=0, **options):
    model, _ = twins(mesh, seed=1, **options)
    hp.set_model_state_dict(model, plain.state_dict())
    optimizer = OPTIMIZERS[name](two_groups(model))
    hp.load_consolidated_optimizer_state(model, optimizer, state, source_rank=source)
    return model, optimizer


def assert_goes_on_alike(mesh, model, optimizer, plain, reference):
    model.uses_late = plain.uses_late = True
    train(model, optimizer, (2, 3), mesh)
    train(plain, reference, (2, 3))
    assert_same_weights(model, plain)
    whole = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
    assert_same(whole, reference.state_dict())


@on_ranks(3)
def test_each_optimizer_gives_the_plain_state_and_resumes_from_it():
    mesh = mesh_of("cpu")
    for name in OPTIMIZERS:
        model, optimizer, plain, reference = trained(mesh, name)
        before = local_copy(optimizer.state_dict())
        state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=2)
        assert (state is None) == (dist.get_rank() != 2)
        model, resumed = resume(mesh, name, plain, state, source=2)
        if state is not None:
            assert_same(state, reference.state_dict())
            reference.load_state_dict(copy.deepcopy(state))
            for tensor in filter(torch.is_tensor, leaves(state).values()):
                assert type(tensor) is torch.Tensor
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
                tensor.fill_(torch.nan)  # neither optimizer may notice
        assert_same(local_copy(optimizer.state_dict()), before, tolerance=0)
        assert_goes_on_alike(mesh, model, resumed, plain, reference)


@on_ranks(4, devices=ALL_DEVICES)
def test_offloaded_hsdp_state_moves_to_another_mesh(device):
    model, optimizer, plain, reference = trained(mesh_of(device, 2, 2), offload=True)
    state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=3)
    if dist.get_rank() == 3:
        assert_same(state, reference.state_dict())
    assert_same(
        hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None),
        reference.state_dict(),
    )
    for entry in optimizer.state.values():
        assert local_or_self(entry["exp_avg"]).device.type == "cpu"
    mesh = mesh_of(device, 4)
    model, optimizer = resume(mesh, "adamw", plain, state, source=3)
    assert local_or_self(optimizer.state[model.first.bias]["exp_avg"]).device.type == device
    assert_goes_on_alike(mesh, model, optimizer, plain, reference)


@on_ranks(2)
def test_ignored_replicated_and_column_sharded_parameters():
    mesh, plain = mesh_of("cpu"), plain_net()
    plain.gain = nn.Parameter(torch.tensor(2.0))
    model = copy.deepcopy(plain)
    hp.fully_shard(
        model,
        mesh,
        ignored_params={model.late.weight},
        replicate_params={model.first.bias},
        shard_placement_fn=lambda p: Shard(1) if p.ndim == 2 else None,
    )
    optimizer, reference = (OPTIMIZERS["nadam"](net.parameters()) for net in (model, plain))
    for param in plain.parameters():
        param.grad = torch.randn_like(param)
    reference.step()
    hp.load_consolidated_optimizer_state(model, optimizer, reference.state_dict())
    for param in model.parameters():
        entry = optimizer.state[param]
        assert isinstance(entry["exp_avg"], DTensor) == isinstance(param, DTensor)
        assert local_or_self(entry["exp_avg"]).shape == local_or_self(param).shape
        assert type(entry["step"]) is type(entry["mu_product"]) is torch.Tensor
    whole = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
    assert_same(whole, reference.state_dict(), tolerance=0)


@on_ranks(4)
def test_tensor_parallel_slices_under_fsdp():
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3), nn.Linear(3, 3))
    model = copy.deepcopy(plain)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    hp.fully_shard(model, mesh=mesh["dp"])
    optimizer, reference = (OPTIMIZERS["adamw"](net.parameters()) for net in (model, plain))
    x = torch.randn(4, 5)
    for net, stepper, batch in (
        (model, optimizer, x.chunk(2)[mesh["dp"].get_local_rank()]),
        (plain, reference, x),
    ):
        net(batch).square().mean().backward()
        stepper.step()
    for recipient in (1, None):
        state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=recipient)
        if recipient in (None, dist.get_rank()):
            assert_same(state, reference.state_dict())
    assert_same_weights(model, plain)
    fresh = OPTIMIZERS["adamw"](model.parameters())
    hp.load_consolidated_optimizer_state(model, fresh, state, source_rank=2)
    assert_same(local_copy(fresh.state_dict()), local_copy(optimizer.state_dict()), tolerance=0)


@on_ranks(4)
def test_uneven_tensor_parallel_slices_and_plain_ones():
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    for rows, described in ((1, False), (5, False), (7, False), (6, True)):
        plain, model = nn.Linear(3, rows, bias=False), nn.Linear(3, rows, bias=False)
        part = distribute_tensor(plain.weight.detach(), mesh["tp"], [Shard(0)])
        model.weight = nn.Parameter(part.to_local() if described else part)
        infos = {model.weight: hp.SourceShardMetaInfo(mesh["tp"], (Shard(0),))}
        hp.fully_shard(model, mesh["dp"], source_shard_infos=infos if described else None)
        assert_same_weights(model, plain)


@on_ranks(3)
def test_a_mesh_that_is_part_of_the_world_needs_no_other_rank():
    mesh = DeviceMesh("cpu", [1, 2])
    if dist.get_rank() > 0:
        model, optimizer, plain, reference = trained(mesh)
        with pytest.warns(UserWarning, match="outside this model's mesh"):
            assert hp.consolidate_optimizer_state(model, optimizer) is None
        with pytest.raises(ValueError, match=r"source_rank=0 is not one of .*\[1, 2\]"):
            hp.load_consolidated_optimizer_state(model, optimizer, None)
        state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=2)
        model, optimizer = resume(mesh, "adamw", plain, state, source=2)
        assert_goes_on_alike(mesh, model, optimizer, plain, reference)
    dist.barrier()


class Hoarder(torch.optim.Optimizer):
    """Keeps state of every kind. Its `local` is a plain tensor of the shard's shape."""

    def __init__(self, params):
        super().__init__(params, {"lr": torch.tensor(0.5)})

    @torch.no_grad()
    def step(self):
        self.state["steps in all"] = 1
        for param in self.param_groups[0]["params"]:
            self.state[param] = {
                "wide": param.float() / 3,
                "signs": param > 0,
                "nested": [(param * 100).long(), {"label": "text"}],
                "local": local_or_self(param).double(),
                "count": torch.tensor(2**40 + 1),
                "nothing": None,
            }


@on_ranks(2)
def test_state_of_every_kind_survives_on_bf16_parameters():
    plain = plain_net().bfloat16()
    model = hp.fully_shard(copy.deepcopy(plain), mesh=mesh_of("cpu"))
    optimizer, reference = Hoarder(model.parameters()), Hoarder(plain.parameters())
    optimizer.step()
    reference.step()
    state = hp.consolidate_optimizer_state(model, optimizer, recipient_rank=None)
    assert_same(state, reference.state_dict(), tolerance=0)
    for saved in (state, hp.get_optimizer_state_dict(model, optimizer)):
        fresh = Hoarder(model.parameters())
        if saved is state:
            hp.load_consolidated_optimizer_state(model, fresh, saved)
        else:
            hp.set_optimizer_state_dict(model, fresh, saved)
        assert_same(local_copy(fresh.state_dict()), local_copy(optimizer.state_dict()), tolerance=0)
        assert type(fresh.state[model.first.bias]["local"]) is torch.Tensor


@on_ranks(2, devices=ALL_DEVICES)
def test_what_one_rank_finds_wrong_all_raise_and_nothing_changes(device):
    model, optimizer, plain, reference = trained(mesh_of(device))
    before = local_copy(optimizer.state_dict())

    def refused(state, match):
        with pytest.raises(ValueError, match=match):
            hp.load_consolidated_optimizer_state(
                model, optimizer, None if dist.get_rank() else state
            )
        assert_same(local_copy(optimizer.state_dict()), before, tolerance=0)

    refused(None, "On rank 0.*got NoneType")
    refused(optimizer.state_dict(), "is a DTensor")
    refused(OPTIMIZERS["adamw"](plain.parameters()).state_dict(), r"\[6\] parameters.*\[3, 3\]")
    refused(OPTIMIZERS["sgd"](two_groups(plain)).state_dict(), "lack 'betas'")
    state = copy.deepcopy(reference.state_dict())
    state["state"][5]["exp_avg"] = torch.zeros(5, 7)
    refused(state, r"'exp_avg' of 'first.weight' has shape \(5, 7\), where \(7, 5\)")
    del state["state"][5]["exp_avg"]
    refused(state, "'first.weight' lacks 'exp_avg'")

    for rank, match in ((2, "not a rank in a world of 2"), (dist.get_rank(), "must pass the same")):
        with pytest.raises(ValueError, match=match):
            hp.consolidate_optimizer_state(model, optimizer, recipient_rank=rank)
    entry = optimizer.state[model.first.weight]
    entry["rows"] = torch.zeros(4, 5)  # the shard's shape on rank 0 alone
    with pytest.raises(ValueError, match=r"'rows' of 'first.weight'.*plain tensor"):
        hp.consolidate_optimizer_state(model, optimizer)
    if dist.get_rank() == 0:
        del entry["rows"]
    with pytest.raises(ValueError, match=r"rank 1 has the state 'rows' of 'first.weight'"):
        hp.consolidate_optimizer_state(model, optimizer)
