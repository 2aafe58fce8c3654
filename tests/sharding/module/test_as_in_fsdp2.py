"""Rare programs that FSDP2 runs, and that give the same here."""

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.utils._pytree import tree_map_only

import hyper_parallel as hp
from tests.ranks import on_ranks
from tests.support.oracle import DIM, Twins, mesh_of, whole

BF16 = hp.MixedPrecisionPolicy(torch.bfloat16)


@on_ranks(2)
def test_unused_parameters_get_zeros_on_request():
    layer = nn.Linear(DIM, DIM)
    layer.idle = nn.Parameter(torch.ones(3))
    hp.fully_shard(layer, mesh_of("cpu")).set_reduce_scatter_unused_params(True)
    layer(torch.ones(DIM)).sum().backward()
    assert whole(layer.idle.grad).tolist() == [0] * 3


@on_ranks(2)
def test_a_norms_statistics_may_be_cast_after_sharding():
    model = nn.Sequential(nn.Linear(DIM, DIM), norm := nn.BatchNorm1d(DIM))
    hp.fully_shard(model, mesh_of("cpu"), mp_policy=BF16)
    norm.running_mean, norm.running_var = norm.running_mean.bfloat16(), norm.running_var.bfloat16()
    model(torch.randn(4, DIM)).sum().backward()
    assert whole(norm.bias.grad).tolist() == [4] * DIM


@on_ranks(2)
def test_a_prepended_hook_sees_the_inputs_before_their_cast():
    layer, seen = hp.fully_shard(nn.Linear(DIM, 2), mesh_of("cpu"), mp_policy=BF16), []

    def look(layer, args):
        seen.append((args[0][0].item(), layer.weight.dtype))

    for prepend in False, True:
        layer.register_forward_pre_hook(look, prepend=prepend)
    x = torch.full((DIM,), 1001.0, requires_grad=True)
    layer(x).sum().backward()
    assert seen == [(1001, torch.bfloat16), (1000, torch.bfloat16)]
    assert whole(layer.weight.grad).eq(1000).all() and x.grad.dtype == torch.float32


@on_ranks(4)
def test_shards_stay_on_a_mesh_with_two_replicate_dimensions():
    dims = hp.DataParallelMeshDims(shard="rows", replicate=("pod", "host"))
    for shape in (2, 2, 1), (1, 2, 2):
        mesh = hp.init_device_mesh("cpu", shape, mesh_dim_names=("pod", "host", "rows"))
        Twins().sharded(mesh, dp_mesh_dims=dims).train(steps=2)
    layer = hp.fully_shard(distribute_module(nn.Linear(3, 3), mesh), mesh, dp_mesh_dims=dims)
    assert layer.weight.device_mesh == mesh
    with torch.no_grad():
        layer.weight.copy_(distribute_tensor(torch.eye(3), mesh, [*[Replicate()] * 2, Shard(0)]))
    assert whole(layer.weight).equal(torch.eye(3))


class Boxed(torch.Tensor):
    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(*args):
        raise NotImplementedError

    def fsdp_pre_all_gather(self, mesh):
        return (self.inner,), None

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        return None if out is not None else (outputs[0], outputs)


@on_ranks(2)
def test_a_subclass_with_gather_hooks_need_not_unflatten():
    layer, weight = nn.Linear(2, 4, bias=False), torch.arange(8.0).view(4, 2)
    layer.weight = nn.Parameter(Boxed(weight.clone()))
    output = hp.fully_shard(layer, mesh_of("cpu"))(torch.eye(2))
    output.sum().backward()
    assert output.equal(weight.t()) and whole(layer.weight.grad).eq(1).all()
