"""Bad input gets an early error that names the cause, on every rank, with nothing lost."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import hyper_parallel as hp
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, sgd, shard, squares


@on_ranks(2)
def test_a_refused_call_leaves_the_model_as_it_was():
    twins, mesh = Twins(), mesh_of("cpu")
    model = twins.model
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    params = list(model.parameters())
    both = {"ignored_params": {model.head.bias}, "replicate_params": {model.head.bias}}
    for module, options, message in [
        (model, {"mesh": hp.init_device_mesh("cpu", (1, 1, 2))}, "3 dimensions"),
        (model.blocks, {}, "ModuleList has no forward"),
        ([], {}, "empty list"),
        (model, both, r"head\.bias is in both"),
        (model, {"reshard_after_forward": 3}, "divisor of the 2 ranks"),
        (model, {"shard_placement_fn": lambda p: Shard(1)}, r"Shard\(1\) for stem\.bias"),
        (model, {"shard_placement_fn": lambda p: Replicate()}, "replicate_params"),
        (model, {"mp_policy": hp.MixedPrecisionPolicy(torch.int8)}, "param_dtype"),
        (model, {"dp_mesh_dims": hp.DataParallelMeshDims("dp")}, "mesh_dim_names"),
        (nn.LazyLinear(3), {}, "weight has no shape yet"),
    ]:
        with pytest.raises(ValueError, match=message):
            hp.fully_shard(module, **{"mesh": mesh, **options})
    assert [(type(module), vars(module)) for module in model.modules()] == before
    assert all(now is was for now, was in zip(model.parameters(), params, strict=True))

    twins.sharded(mesh)
    for module in model, model.blocks[0], model.head:
        with pytest.raises(ValueError, match="already sharded"):
            hp.fully_shard(module, mesh)
    with pytest.raises(ValueError, match="Unknown reduce op 'max'"):
        model.set_reduce_op_type("max")
    twins.train(steps=1)


@on_ranks(2, devices=ALL_DEVICES)
def test_parameters_left_on_meta_are_listed(device):
    with torch.device("meta"):
        model = shard(Net(), mesh_of(device))
    model.blocks.to_empty(device=device)
    if dist.get_rank() == 0:
        model.head.to_empty(device=device)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"to_empty\(device='{device}'\)") as raised:
            model(batch(0, 0, model))
        assert "stem.weight (meta)\n  stem.bias (meta)" in str(raised.value)
        assert "blocks" not in str(raised.value)
    model.to_empty(device=device)
    assert model(batch(0, 0, model)).shape == (4, 2)


@on_ranks(2, devices=ACCELERATORS)
def test_offloaded_parameters_on_the_device_are_listed(device):
    twins = Twins().sharded(mesh_of(device), offload_policy=hp.CPUOffloadPolicy())
    if dist.get_rank() == 1:
        twins.model.blocks[1].to(device)
    listing = rf"(?s)must be on the CPU.*blocks\.1\.0\.weight \({device}:\d\).*model\.to\('cpu'\)"
    with pytest.raises(RuntimeError, match=listing):
        squares(twins.model, 0, 0)
    twins.model.to("cpu")
    twins.train(steps=1)


@on_ranks(2, devices=ALL_DEVICES)
def test_ranks_that_built_different_models(device):
    model = Net(depth=2)
    model.blocks[1] = mlp(11 + dist.get_rank())
    shard(model, mesh_of(device))
    difference = r"rank 0 has blocks\.1\.0\.weight with shape \(11, 7\).*rank 1 has .*\(12, 7\)"
    with pytest.raises(RuntimeError, match=difference):
        squares(model, 0, 0)


@on_ranks(2)
def test_parameters_added_after_sharding():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    for net in twins.model, twins.plain:
        torch.manual_seed(1)
        net.head = nn.Linear(DIM, 5)
    with pytest.raises(RuntimeError, match=r"after fully_shard.*head\.weight, head\.bias"):
        squares(twins.model, 0, 0)
    hp.fully_shard(twins.model.head, mesh_of("cpu"))
    twins.optimizers = None
    twins.train(steps=2)


@on_ranks(2)
def test_steps_that_would_train_nothing():
    model = Net()
    early = sgd(model)
    shard(model, mesh_of("cpu"))
    squares(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match="Build it after fully_shard"):
        early.step()
    model.set_requires_gradient_sync(False)
    squares(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match=r"set_requires_gradient_sync\(True\)"):
        sgd(model).step()


class Wayward(Net):
    def forward(self, x, order=(0, 1, 2)):
        x = self.stem(x)
        for index in order:
            x = self.blocks[index](x)
        return self.head(x)


def go_astray(model, order):
    mine = order if dist.get_rank() == 1 else (0, 1, 2)
    model(batch(0, 0, model), mine).sum().backward()


@on_ranks(3, devices=ALL_DEVICES)
def test_ranks_that_differ_from_the_start_all_raise_and_can_go_on(device):
    for order, names in [
        ((0, 2), (r"blocks\.1", r"blocks\.2")),
        ((1, 0, 2), (r"blocks\.0", r"blocks\.1")),
        ((0, 1), (r"blocks\.2", "ends the forward")),
    ]:
        twins = Twins(Wayward).sharded(mesh_of(device))
        with pytest.raises(RuntimeError, match=r"conditional=True") as raised:
            go_astray(twins.model, order)
        assert all(raised.match(name) for name in names)
    twins.train(steps=2)


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
@on_ranks(3, devices=("cpu", "cuda"), isolated=True)
def test_a_rank_that_departs_later_takes_all_with_it(device, shape):
    twins = Twins(Wayward).sharded(mesh_of(device, shape)).train()
    with pytest.raises(RuntimeError, match=r"rank 1 runs blocks\.2, but rank \d runs blocks\.1"):
        go_astray(twins.model, (0, 2))
    with pytest.raises(RuntimeError, match="Ranks disagree"):
        squares(twins.model, 0, 0)


@on_ranks(2)
def test_ranks_that_freeze_differently():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    twins.model.blocks[1][dist.get_rank() * 2].bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"without blocks\.1\.0\.bias") as raised:
        squares(twins.model, 0, 0).backward()
    assert raised.match(r"without blocks\.1\.2\.bias")


@on_ranks(2)
def test_ranks_may_change_the_order_together():
    def loss(net, step, rank):
        order = [(0, 1, 2), (2, 0), (0, 1, 2), (1, 1), ()][step]
        return net(batch(step, rank, net), order).square().mean()

    Twins(Wayward).sharded(mesh_of("cpu")).train(loss, steps=5)
