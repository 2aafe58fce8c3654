"""Each test makes a mistake, does what the message says, and then gets the right result.

Remedies that a feature's own tests follow are not repeated here.
"""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Replicate

import hyper_parallel as hp
from tests.ranks import on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, sgd, shard, squares


def says(remedy):
    return pytest.raises((ValueError, TypeError, RuntimeError), match=remedy)


def tied():
    net = Net()
    net.blocks[1][0].weight = net.blocks[0][0].weight
    return net


def lazy():
    net = Net()
    net.head = nn.LazyLinear(2)
    return net


@on_ranks(2)
def test_while_sharding():
    mesh, cube = mesh_of("cpu"), hp.init_device_mesh("cpu", (1, 2, 1), mesh_dim_names=(*"rsx",))
    twins = Twins()
    with says("Pass its data-parallel part"):
        twins.sharded(cube)
    with says(r"pass list\(container\)"):
        hp.fully_shard(twins.model.blocks, cube["r", "s"])
    hp.fully_shard(list(twins.model.blocks), cube["r", "s"])
    with says("list it in replicate_params"):
        hp.fully_shard(twins.model, cube["r", "s"], shard_placement_fn=lambda p: Replicate())
    with says("List the parameters themselves"):
        hp.fully_shard(twins.model, cube["r", "s"], replicate_params={twins.model.head.bias.data})
    hp.fully_shard(twins.model, cube["r", "s"], replicate_params={twins.model.head.bias})
    twins.train(steps=1)

    twins = Twins(tied)
    hp.fully_shard(twins.model.blocks[0], mesh)
    with says("Give both units the same"):
        hp.fully_shard(twins.model.blocks[1], mesh, mp_policy=hp.MixedPrecisionPolicy(torch.half))
    hp.fully_shard(twins.model.blocks[1], mesh)
    with says(r"model\.get_submodule\(name\)"):
        hp.auto_shard(twins.model, mesh, conditional=["stem"])
    with says("Give memory too"):
        hp.auto_shard(twins.model, mesh, batch=torch.ones(4, DIM))
    hp.auto_shard(twins.model, mesh, conditional=[twins.model.get_submodule("stem")])
    twins.train(steps=1)

    twins = Twins(lazy)
    with says("Run the lazy module once"):
        hp.fully_shard(twins.model, mesh)
    twins.both(lambda net: (torch.manual_seed(0), net(torch.ones(DIM))))
    for needs_units in hp.summary, lambda net: hp.profile(net).__enter__():
        with says("Call auto_shard or fully_shard first"):
            needs_units(twins.model)
    twins.sharded(mesh).train(steps=1)
    assert "blocks.0" in hp.summary(twins.model)


@on_ranks(2)
def test_in_a_step():
    twins = Twins()
    early = sgd(model := twins.model)
    shard(model, mesh_of("cpu"))
    model.set_requires_gradient_sync(False)
    twins.backward()
    with says("Build it after fully_shard"):
        early.step()
    with says(r"Call set_requires_gradient_sync\(True\) before the last backward"):
        sgd(model).step()
    model.set_requires_gradient_sync(True)
    twins.backward(step=1)
    twins.step()

    weight = model.head.weight
    with says(r"Call backward\(inputs=...\)"):
        torch.autograd.grad(squares(model, 0, twins.rank), weight, create_graph=True)
    model.zero_grad()
    squares(model, 0, twins.rank).backward(inputs=[weight])
    losses = [squares(twins.plain, 0, rank) for rank in range(2)]
    (sum(losses) / 2).backward(inputs=[twins.plain.head.weight])
    twins.step()

    with says(r"Call set_manual_backward_finalization\(True\)"):
        model.finalize_backward()
    model.set_manual_backward_finalization(True)
    twins.backward()
    handle = model.finalize_backward(async_op=True)
    with says(r"Call wait\(\) on the handle"):
        squares(model, 0, twins.rank)
    handle.wait()
    twins.step()


@on_ranks(2)
def test_reading_a_weight_inside_join():
    twins = Twins().sharded(mesh_of("cpu"))
    model, x = twins.model, batch(0, 0, twins.model)
    with says(r"call unshard\(\) on it before the block"), torch.no_grad(), hp.join(model):
        x @ model.blocks[0][0].weight.T
    model.blocks[0].set_reshard_after_forward(False)
    model.blocks[0].unshard()
    with torch.no_grad(), hp.join(model):
        for _ in range(1 + twins.rank):
            found, expected = twins.both(lambda net: net(x)[:, :1] * net.blocks[0][0].weight[0])
            torch.testing.assert_close(found, expected)


@on_ranks(2)
def test_with_optimizers():
    twins = Twins().sharded(mesh_of("cpu"))
    twins.optimizers = [hp.swap_optimizer(sgd(twins.model)), sgd(twins.plain)]
    twins.backward()
    with says(r"Call step\(\) on the optimizer that swap_optimizer returned"):
        twins.optimizers[0].optimizer.step()
    twins.step()
    hp.offload_optimizer_states(twins.optimizers[0])
    twins.backward(step=1)
    with says("Call hyper_parallel.onload_optimizer_states"):
        twins.optimizers[0].step()
    hp.onload_optimizer_states(twins.optimizers[0])
    twins.step()

    with says("Shard with CPUOffloadPolicy"):
        hp.swap_optimizer(hp.optim.WholeTensorOptimizer(twins.model.parameters(), torch.optim.SGD))
    twins = Twins().sharded(mesh_of("cpu"), offload_policy=hp.CPUOffloadPolicy())
    whole = hp.optim.WholeTensorOptimizer(twins.model.parameters(), torch.optim.Adafactor)
    twins.optimizers = [whole, torch.optim.Adafactor(twins.plain.parameters())]
    twins.train(steps=2)


@on_ranks(2)
def test_with_files(tmp_path):
    def fresh():
        return shard(Net(), mesh_of("cpu"))

    def is_loaded(model):
        twins.model = model
        twins.check_weights()

    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    model, optimizer = twins.model, twins.optimizers[0]
    with says("Use save_checkpoint"):
        pickle.dumps(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    with says(r"Its state_dict\(\)"):
        hp.save_checkpoint(tmp_path / "run", model, optimizer, extra=schedule)
    hp.save_checkpoint(tmp_path / "run", model, extra=schedule.state_dict())
    with says("Load the model alone"):
        hp.load_checkpoint(tmp_path / "run", other := fresh(), sgd(other))
    assert hp.load_checkpoint(tmp_path / "run", other)["step_size"] == 3
    is_loaded(other)

    hp.export_safetensors(model, tmp_path / "export")
    with says("Use load_pretrained"):
        hp.load_checkpoint(tmp_path / "export", other := fresh())
    hp.load_pretrained(other, tmp_path / "export")
    is_loaded(other)
    other = Net()
    other.new = mlp()
    with says("pass strict=False"):
        hp.load_pretrained(shard(other, mesh_of("cpu")), tmp_path / "export")
    hp.load_pretrained(other, tmp_path / "export", strict=False)
    is_loaded(other)

    dcp.save({"model": hp.get_model_state_dict(model)}, checkpoint_id=tmp_path / "torch")
    with says("Load it with get_state_dict, dcp.load and set_state_dict"):
        hp.load_checkpoint(tmp_path / "torch", other := fresh())
    state, optimizer_state = hp.get_state_dict(other, its := sgd(other))
    dcp.load({"model": state}, checkpoint_id=tmp_path / "torch")
    hp.set_state_dict(other, its, model_state_dict=state, optim_state_dict=optimizer_state)
    is_loaded(other)

    hp.save_checkpoint(tmp_path / "part", model, sgd(model.blocks))
    with says("With strict=False, they start without state"):
        hp.load_checkpoint(tmp_path / "part", other := fresh(), sgd(other))
    hp.load_checkpoint(tmp_path / "part", other, sgd(other), strict=False)
    hp.load_checkpoint(tmp_path / "part", other, its := sgd(other.blocks))
    its.add_param_group({"params": [*other.stem.parameters(), *other.head.parameters()]})
    is_loaded(other)
    twins.optimizers = [its, sgd(twins.plain)]
    twins.train(steps=1)
