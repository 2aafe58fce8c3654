"""Parameters of any shape, dtype and class train as in one process."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS
from tests.support.oracle import DIM, Net, Twins, mesh_of, mlp, sgd, squares


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0, DIM))
        self.hollow = nn.Parameter(torch.empty(DIM, 0))
        self.transposed = nn.Parameter(torch.randn(DIM, DIM).t() / 3)
        self.precise = nn.Parameter(torch.randn(DIM, dtype=torch.float64))
        self.count = nn.Parameter(torch.arange(DIM), requires_grad=False)
        self.frozen = nn.Parameter(torch.randn(DIM), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))
        self.first, self.second = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.second(self.first(x).tanh()) @ self.transposed * self.scalar
        nothing = x @ self.hollow @ self.empty
        return (x * self.precise).float() + nothing + self.count * self.frozen / 9


@on_ranks(3, devices=ALL_DEVICES)
def test_any_parameter(device):
    for options in {}, {"offload_policy": OFFLOADS[1]}, {"comm_fusion": False}:
        twins = Twins(lambda: Net(Odd, 2)).sharded(mesh_of(device), **options).train(steps=2)
        block = twins.model.blocks[0]
        assert block.first.weight is block.second.weight
        assert all(isinstance(param, DTensor) for param in block.parameters())


@on_ranks(2)
def test_sparse_gradients_recurrence_and_weight_norm():
    class Legacy(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, DIM, sparse=True)
            self.lstm = nn.LSTM(DIM, DIM)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(DIM, DIM))

        def forward(self, x):
            return self.normed(self.lstm(x + self.table(x.argmax(1) % 5))[0])

    twins = Twins(lambda: Net(Legacy, 2)).sharded(mesh_of("cpu"))
    for step in range(2):
        twins.backward(step=step)
        twins.check_gradients()


class Codes(nn.Parameter):
    def values_as_floats(self):
        return (self.float() - 128) * self.step


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = Codes(torch.randint(256, (DIM, DIM), dtype=torch.uint8), False)
        self.adapter = mlp()

    def forward(self, x):
        assert isinstance(self.codes, Codes)
        return x @ self.codes.values_as_floats() + self.adapter(x)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_gathered_parameter_has_its_class_and_the_attributes_of_today(device):
    def set_step(step):
        for net in twins.model, twins.plain:
            for block in net.blocks:
                block.codes.step = step

    twins = Twins(lambda: Net(Quantized))
    set_step(0.004)
    twins.sharded(mesh_of(device)).train(steps=2)
    set_step(0.002)
    twins.train(steps=1)


class Box(torch.Tensor):
    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        return cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        opened, options = tree_map_only(Box, lambda box: box.inner, (args, kwargs or {}))
        result = op(*opened, **options)
        if op._schema.is_mutable:
            return args[0]
        return result if "mm" in op.name() else tree_map_only(torch.Tensor, cls, result)


class BoxWithHooks(Box):
    def fsdp_pre_all_gather(self, mesh):
        return [self.inner], None

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        return (BoxWithHooks(outputs[0]), outputs) if out is None else None


@pytest.mark.parametrize("has_hooks", [True, False])
@on_ranks(2)
def test_a_wrapper_subclass_is_gathered_with_the_values_of_today(has_hooks):
    twins, kind, seen = Twins(), BoxWithHooks if has_hooks else Box, set()
    head = twins.model.head
    head.weight = nn.Parameter(kind(head.weight.detach()))
    head.register_forward_pre_hook(lambda module, args: seen.add(type(module.weight)))
    optimizers = twins.sharded(mesh_of("cpu")).both(sgd)
    for step in range(3):
        twins.backward(step=step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    twins.close("loss", *twins.both(lambda net: squares(net, 9, 0)))
    assert seen == {kind}
