"""Calling `fully_shard`: with bad arguments, with no process group, and on torch's fake one."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import hyper_parallel as hp
from hyper_parallel.torch_internals.fake_group import start_fake_group
from tests.ranks import on_ranks
from tests.support.oracle import Net, Twins, mesh_of, shard, squares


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


@on_ranks(1, isolated=True)
def test_plain_python_is_a_world_of_one():
    twins = Twins()
    dist.destroy_process_group()
    for name in "RANK", "WORLD_SIZE", "LOCAL_RANK":
        del os.environ[name]
    twins.sharded(None).train()
    assert dist.get_world_size() == 1


@on_ranks(1, isolated=True)
def test_the_fake_group_needs_no_peers():
    dist.destroy_process_group()
    start_fake_group(1024)
    for shape in (1024,), (4, 256):
        model = shard(Net(), mesh_of("cpu", shape))
        for _ in range(2):
            squares(model, 0, 0).backward()
            hp.clip_grad_norm_(model.parameters(), 1.0)
        assert all(len(param.grad.to_local()) == 1 for param in model.parameters())
