"""Mixed precision and gathering keep what the program relies on: identities, dtypes, classes."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, sgd, squares

BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@dataclasses.dataclass
class Notes:
    latest: torch.Tensor


SHARED = [
    (lambda x: {"latest": x}, lambda d: d["latest"], lambda d, x: d.update(latest=x)),
    (lambda x: [x], lambda entries: entries[-1], list.append),
    (Notes, lambda notes: notes.latest, lambda notes, x: setattr(notes, "latest", x)),
    (lambda x: (x, [x]), lambda pair: pair[1][-1], lambda pair, x: pair[1].append(x)),
]


@on_ranks(2, devices=ALL_DEVICES)
def test_blocks_share_a_container_under_bf16(device):
    for make, read, write in SHARED:

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = mlp()

            def forward(self, x, shared, read=read, write=write):
                out = self.body(x + 3 * read(shared).to(x.dtype))
                write(shared, out.float())
                return out

        def loss(net, step, rank, make=make, read=read):
            x = batch(step, rank, net)
            output = net(x, shared := make(x / 2))
            assert read(shared).dtype == torch.float32
            return output.float().square().mean() + read(shared).mean()

        twins = Twins(lambda: Net(Block), tolerance=0.02)
        twins.sharded(mesh_of(device), mp_policy=BF16).train(loss, steps=2)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(DIM))
        self.layer = nn.Linear(DIM, DIM)

    def forward(self, x):
        return self.layer(x * self.scale)


@on_ranks(2)
def test_modules_with_fp32_buffers_under_bf16():
    def normed():
        return nn.Sequential(nn.Linear(DIM, DIM, bias=False), nn.BatchNorm1d(DIM), nn.Tanh())

    for block in normed, Scaled:
        twins = Twins(lambda block=block: Net(block, depth=2), tolerance=0.04)
        twins.sharded(mesh_of("cpu"), mp_policy=BF16).train(steps=2)
        buffers = [buffer for buffer in twins.model.buffers() if buffer.is_floating_point()]
        assert {buffer.dtype for buffer in buffers} == {torch.float32}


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


@on_ranks(2)
def test_a_checkpoint_inside_a_block_sees_the_cast_inputs_again():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x, extra):
            return checkpoint(lambda x, e: self.body(x + e["bias"]), x, extra, use_reentrant=False)

    def loss(net, step, rank):
        x = batch(step, rank, net)
        return net(x, {"bias": x / 2}).float().square().mean()

    Twins(lambda: Net(Block), tolerance=0.02).sharded(mesh_of("cpu"), mp_policy=BF16).train(loss)
