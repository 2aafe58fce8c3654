"""State dicts by name: every option, no side effects, and interchange with torch's."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as torch_helpers
from torch.distributed.fsdp import fully_shard as torch_fully_shard
from torch.distributed.tensor import DTensor, Shard

import hyper_parallel as hp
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
from tests.support import oracle

Options = hp.StateDictOptions
FULL = Options(full_state_dict=True)
FROM_RANK_0 = Options(full_state_dict=True, broadcast_from_rank0=True)


def fresh(mesh, name="adamw", **options):
    model, _ = twins(mesh, seed=1, **options)
    return model, OPTIMIZERS[name](two_groups(model))


def load(model, optimizer, states, options=None, lib=hp):
    return lib.set_state_dict(
        model, optimizer, model_state_dict=states[0], optim_state_dict=states[1], options=options
    )


def assert_goes_on_alike(mesh, model, optimizer, plain, reference):
    plain, reference = copy.deepcopy((plain, reference))
    model.uses_late = plain.uses_late = True
    train(model, optimizer, (2, 3), mesh)
    train(plain, reference, (2, 3))
    assert_same_weights(model, plain)


@on_ranks(2)
def test_reading_and_resuming_go_on_as_if_neither_had_happened(tmp_path):
    mesh = mesh_of("cpu")
    for name in OPTIMIZERS:
        model, optimizer, plain, reference = trained(mesh, name)
        with_state, steps = len(optimizer.state), []
        optimizer.register_step_pre_hook(lambda *_, steps=steps: steps.append(1))
        dcp.save(
            dict(enumerate(hp.get_state_dict(model, optimizer))), checkpoint_id=tmp_path / name
        )
        assert len(optimizer.state) == with_state and not steps
        assert_goes_on_alike(mesh, model, optimizer, plain, reference)

        model, optimizer = fresh(mesh, name)
        template = dict(enumerate(hp.get_state_dict(model, optimizer)))
        dcp.load(template, checkpoint_id=tmp_path / name)
        load(model, optimizer, template)
        assert len(optimizer.state) == with_state
        assert_goes_on_alike(mesh, model, optimizer, plain, reference)


@on_ranks(2)
def test_a_buffer_that_is_zero_on_one_rank_alone_is_not_initial_state():
    model, optimizer, _, _ = trained(mesh_of("cpu"), "momentum")
    state = hp.get_optimizer_state_dict(model, optimizer)
    if dist.get_rank() == 1:
        local_or_self(state["state"]["late.bias"]["momentum_buffer"]).fill_(1.0)
    hp.set_optimizer_state_dict(model, optimizer, state)
    assert model.late.bias in optimizer.state and model.late.weight not in optimizer.state


@on_ranks(3, devices=ALL_DEVICES)
def test_every_form_round_trips_with_and_without_offload(device):
    mesh = mesh_of(device)
    for offload in (False, True):
        model, optimizer, plain, reference = trained(mesh, offload=offload)
        home = "cpu" if offload else device
        for options in (
            Options(cpu_offload=True),
            Options(flatten_optimizer_state_dict=True),
            FULL,
            Options(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True),
        ):
            states = hp.get_state_dict(model, optimizer, options=options)
            if options.broadcast_from_rank0 and dist.get_rank() > 0:
                assert states == ({}, {})
            else:
                weight = states[0]["first.weight"]
                assert isinstance(weight, DTensor) != options.full_state_dict
                assert local_or_self(weight).device.type == ("cpu" if options.cpu_offload else home)
                if options.full_state_dict:
                    assert weight is states[0]["tied.weight"]
                    assert_same(states, hp.get_state_dict(plain, reference))
            other, other_optimizer = fresh(mesh, offload=offload)
            assert load(other, other_optimizer, states, options) == ([], [])
            assert_same(local_copy(other.state_dict()), local_copy(model.state_dict()), 0)
            assert_same(
                local_copy(other_optimizer.state_dict()), local_copy(optimizer.state_dict()), 0
            )
        assert_goes_on_alike(mesh, other, other_optimizer, plain, reference)


@on_ranks(2)
def test_checkpoints_pass_between_us_and_fsdp2_by_either_set_of_helpers(tmp_path):
    mesh = mesh_of("cpu")
    sides = [(hp.fully_shard, hp), (torch_fully_shard, torch_helpers)]
    sides += [(hp.fully_shard, torch_helpers), (torch_fully_shard, hp)]
    for number, (writer, reader) in enumerate([(0, 1), (1, 0), (2, 3), (3, 2)]):
        (shard, lib), path = sides[writer], tmp_path / str(number)
        model, optimizer, plain, reference = trained(mesh, shard=shard)
        model.uses_late = plain.uses_late = True  # torch's helpers need state for all or none
        train(model, optimizer, (4,), mesh)
        train(plain, reference, (4,))
        for options in (FULL, Options(flatten_optimizer_state_dict=True), None):
            ours = hp.get_state_dict(model, optimizer, options=options)
            theirs = torch_helpers.get_state_dict(model, optimizer, options=options)
            assert_same(local_copy(ours), local_copy(theirs), tolerance=0)
        dcp.save(dict(enumerate(lib.get_state_dict(model, optimizer))), checkpoint_id=path)

        shard, lib = sides[reader]
        model, optimizer = fresh(mesh, shard=shard)
        template = dict(enumerate(lib.get_state_dict(model, optimizer)))
        dcp.load(template, checkpoint_id=path)
        load(model, optimizer, template, lib=lib)
        assert_goes_on_alike(mesh, model, optimizer, plain, reference)

        states = hp.get_state_dict(plain, reference, options=FULL)
        load(model, optimizer, states, FULL, lib=lib)
        assert_same(
            hp.get_state_dict(model, optimizer, options=FULL),
            hp.get_state_dict(plain, reference),
            0,
        )


@on_ranks(2, devices=ALL_DEVICES)
def test_a_meta_model_is_filled_from_rank_0_and_keeps_its_ties(device):
    mesh, plain = mesh_of(device), plain_net()
    with torch.device("meta"):
        model = plain_net()
    offload = hp.CPUOffloadPolicy(pin_memory=device != "cpu")
    hp.fully_shard(model.narrow, mesh=mesh)
    hp.fully_shard(model, mesh=mesh, offload_policy=offload)
    assert hp.get_model_state_dict(model)["first.weight"].is_meta
    assert model.first.weight.is_meta
    optimizer, reference = (OPTIMIZERS["adamw"](net.parameters()) for net in (model, plain))
    hp.set_model_state_dict(
        model, {} if dist.get_rank() else plain.state_dict(), options=FROM_RANK_0
    )
    assert model.tied.weight is model.first.weight
    assert_goes_on_alike(mesh, model, optimizer, plain, reference)


@on_ranks(2)
def test_a_gathered_model_gives_its_shards_and_takes_new_ones(tmp_path):
    mesh = mesh_of("cpu")
    model, optimizer, plain, reference = trained(mesh)
    model.unshard()
    file = tmp_path / str(dist.get_rank())
    torch.save(hp.get_state_dict(model, optimizer, options=Options(cpu_offload=True)), file)
    other, other_optimizer = fresh(mesh)
    other.unshard()
    load(other, other_optimizer, torch.load(file, weights_only=False))
    assert_goes_on_alike(mesh, other, other_optimizer, plain, reference)


@on_ranks(2)
def test_an_unsharded_model_is_read_alone_and_filled_from_rank_0():
    model, expected = plain_net(dist.get_rank()), plain_net(0)
    optimizer, reference = (OPTIMIZERS["adamw"](net.parameters()) for net in (model, expected))
    train(expected, reference)
    states = ({}, {}) if dist.get_rank() else hp.get_state_dict(expected, reference, options=FULL)
    load(model, optimizer, states, FROM_RANK_0)
    assert_same(model.state_dict(), expected.state_dict(), tolerance=0)
    assert_same(optimizer.state_dict(), reference.state_dict(), tolerance=0)


@on_ranks(2)
def test_a_state_dict_that_does_not_fit_on_one_rank_changes_nothing_on_any():
    mesh = mesh_of("cpu")
    good = hp.get_state_dict(*trained(mesh)[:2], options=FULL)
    model, optimizer = fresh(mesh)
    before = local_copy(model.state_dict())
    damages = {
        "Missing keys: 'late.bias'": lambda m, o: m.pop("late.bias"),
        "Unexpected keys: 'stray'": lambda m, o: m.update(stray=torch.ones(1)),
        "size mismatch for 'late.bias'": lambda m, o: m.update({"late.bias": torch.ones(4)}),
        "lacks 'late.bias'": lambda m, o: o["param_groups"][0]["params"].remove("late.bias"),
        "'exp_avg' of 'first.bias'": lambda m, o: o["state"]["first.bias"].update(
            exp_avg=torch.ones(1)
        ),
        "broadcast_from_rank0": lambda m, o: m.clear(),
    }
    for match, damage in damages.items():
        states = copy.deepcopy(good)
        if dist.get_rank() == 1:
            damage(*states)
        with pytest.raises((RuntimeError, ValueError), match=match):
            load(model, optimizer, states, FULL)
        assert_same(local_copy(model.state_dict()), before, tolerance=0)
        assert not optimizer.state
    elsewhere = hp.get_model_state_dict(
        twins(mesh, shard_placement_fn=lambda p: Shard(p.ndim - 1))[0]
    )
    with pytest.raises(ValueError, match=r"'first.weight' is sharded in another way"):
        hp.set_model_state_dict(model, elsewhere)


@on_ranks(2, devices=ALL_DEVICES)
def test_no_two_values_of_a_state_dict_look_tied(device):
    alone = hp.init_device_mesh(device, (2, 1), mesh_dim_names=("other", "shard"))["shard"]
    options = torch_helpers.StateDictOptions(full_state_dict=True)
    for mesh in oracle.mesh_of(device), alone:
        pair = oracle.Twins(ranks=mesh.size(), rank=mesh.get_local_rank()).sharded(mesh)
        state = pair.train(steps=1).model.state_dict()
        for tensors in (
            [value.to_local() for value in state.values()],
            [value.full_tensor() for value in state.values()],
            torch_helpers.get_model_state_dict(pair.model, options=options).values(),
            hp.get_model_state_dict(pair.model, options=options).values(),
        ):
            assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(state)
        state["stem.weight"].to_local().mul_(2)  # they are still the live shards
        pair.plain.stem.weight.detach().mul_(2)
        pair.train(steps=1)
