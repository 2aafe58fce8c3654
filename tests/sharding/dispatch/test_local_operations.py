"""Operations that skip DTensor's dispatcher, and the one class that a shard has for life."""

import contextlib
import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _default_to_fused_or_foreach

import hyper_parallel as hp
from hyper_parallel.sharding.dispatch.operation import Operation
from hyper_parallel.torch_internals import dtensor
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, shard, squares, whole

OPTIMIZERS = [
    functools.partial(kind, lr=0.01, weight_decay=0.1, **options, **kernel)
    for kind, options in (
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    )
    for kernel in ({"foreach": False}, {"foreach": True}, {"fused": True})
    if kind is not torch.optim.SGD or "fused" not in kernel  # which DTensor lacks
]
OPERATIONS = [
    lambda a, b: a * 2 + b,
    lambda a, b: torch.addcmul(a, b, other := b.sqrt().nan_to_num(), value=3) - other**2,
    lambda a, b: a > b,
    lambda a, b: b.mul_(torch.tensor(0.3)).clamp_(max=a),
    lambda a, b: torch.maximum(a, b, out=b),
    lambda a, b: a.lerp_(b, 0.25),
    lambda a, b: torch._foreach_div([a, b], [3.0, 7.0]),
    lambda a, b: torch._foreach_addcdiv_([a], [b], [a.abs() + 1], 0.5),
    lambda a, b: torch._foreach_norm([a, b], 2.0),
]


def trained(mesh, **options):
    """With a head of one row, which leaves a shard empty."""
    torch.manual_seed(0)
    net = Net(depth=1)
    net.head = nn.Linear(net.head.in_features, 1)
    squares(model := shard(net, mesh, **options), 0, dist.get_rank()).backward()
    return model


def plain_copy(tensor):
    return dtensor.wrap(dtensor.local_tensor(tensor).clone(), dtensor.spec_of(tensor))


def assert_same(got, want):
    for ours, theirs in zip(
        *(hp.sharding.collect_tensors(x, []) for x in (got, want)), strict=True
    ):
        for describe in (lambda t: t.shape, lambda t: t.dtype, lambda t: t.placements):
            assert describe(ours) == describe(theirs)
        assert torch.equal(dtensor.local_tensor(ours).cpu(), dtensor.local_tensor(theirs).cpu())


@contextlib.contextmanager
def only_local(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Operation, "run", lambda self: pytest.fail(f"{self._name} was not local"))
        yield


@on_ranks(2, devices=ALL_DEVICES)
def test_the_bits_and_placements_are_those_of_dtensor(device, monkeypatch):
    for mesh in mesh_of(device), mesh_of(device, (2, 1)):
        model = trained(mesh)
        params = list(model.parameters())
        for param, operation in ((p, each) for p in params[-3:] for each in OPERATIONS):
            copies = plain_copy(param), plain_copy(param.grad)
            with torch.no_grad(), only_local(monkeypatch):
                assert_same(operation(param, param.grad), operation(*copies))
            assert_same([param, param.grad], copies)
        for make in OPTIMIZERS:
            copies = [plain_copy(param).requires_grad_() for param in params]
            for each, param in zip(copies, params, strict=True):
                each.grad = plain_copy(param.grad)
            ours, theirs = make(params), make(copies)
            for check in contextlib.nullcontext(), only_local(monkeypatch):  # the first makes state
                theirs.step()
                with check:
                    ours.step()
            assert_same(params, copies)
        picks = [_default_to_fused_or_foreach(each, False) for each in (params, copies)]
        assert picks[0] == picks[1] == (False, device != "cpu")


@on_ranks(2)
def test_operands_that_are_not_alike_get_the_result_of_the_whole():
    model = trained(mesh_of("cpu"))
    weight, bias = model.stem.weight.detach(), model.stem.bias.detach()
    for operation in (
        lambda w, b: w + b,
        lambda w, b: w.t() * w,
        lambda w, b: w.clone().mul_(w.sum()),
        lambda w, b: w.sum() + 1,
        lambda w, b: w[:, :0].unflatten(1, (2, 0, 0, 0)),
        lambda w, b: w - torch.arange(7.0),
        lambda w, b: torch._foreach_add([w, w], [w, w.t()])[1],
    ):
        want = operation(whole(weight), whole(bias))
        torch.testing.assert_close(whole(operation(weight, bias)), want)


@on_ranks(2, devices=ALL_DEVICES)
def test_a_write_outdates_what_was_gathered_and_breaks_a_pending_graph(device):
    writes = (
        lambda w: w.mul_(2),
        lambda w: w.detach().mul_(2),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: torch.add(w, w, out=w),
    )
    twins = Twins().sharded(mesh_of(device)).train(steps=1)
    for write in *writes, lambda w: w.data.mul_(2):
        twins.model.blocks[1].prefetch()
        with torch.no_grad():
            twins.both(lambda net, write=write: write(net.blocks[1][2].weight))
        twins.train(steps=1)
    weight = twins.model.blocks[1][2].weight
    for write in writes:
        loss, version = squares(twins.model, 0, 0), weight._version
        with torch.no_grad():
            write(weight)
        assert weight._version > version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        twins.model.zero_grad()


@on_ranks(2, devices=ALL_DEVICES)
def test_a_shard_keeps_its_class_and_is_saved_as_a_plain_dtensor(device, monkeypatch):
    def refuse_a_class(tensor, name, value):
        assert name != "__class__" or not any(tensor is param for param in params)
        object.__setattr__(tensor, name, value)

    model = trained(mesh_of(device), offload_policy=hp.CPUOffloadPolicy())
    params = list(model.parameters())
    monkeypatch.setattr(DTensor, "__setattr__", refuse_a_class, raising=False)
    for optimizer in torch.optim.SGD(params), hp.optim.AdamW(params, overlap=True):
        optimizer.step()
        torch.save(params, file := io.BytesIO())
        loaded, twins = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(params)
        assert b"hyper_parallel" not in file.getvalue()
        assert all(isinstance(each, DTensor) and each.requires_grad for each in loaded)
        assert_same([loaded, twins, twins[0].grad], [params, params, params[0].grad])


@on_ranks(2)
def test_a_number_that_torchs_optimizer_takes_from_a_shard_covers_the_whole():
    twins = Twins(lambda: nn.Linear(8, 6))
    hp.fully_shard(twins.model, mesh_of("cpu"))
    twins.backward(lambda net, step, rank: net(torch.arange(8.0) + rank).square().mean())
    for foreach in False, True:
        for net in twins.model, twins.plain:
            torch.optim.Adafactor(net.parameters(), lr=0.1, foreach=foreach).step()
    twins.check_weights()


@on_ranks(2, timeout=300)
def test_a_compiled_step_is_one_graph():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    twins, graphs = Twins(lambda: nn.Linear(8, 6)), []
    hp.fully_shard(twins.model, mesh_of("cpu"))
    ours, theirs = twins.both(lambda net: torch.optim.AdamW(net.parameters(), 0.1, foreach=True))
    ours.step = torch.compile(ours.step, backend=backend)
    twins.optimizers = ours, theirs
    twins.tolerance = 1e-4  # compiled, it takes the bias correction in fp32
    twins.train(lambda net, step, rank: net(torch.arange(8.0) + rank).square().mean())
    assert len(graphs) == 1


@on_ranks(2)
def test_fused_sgd_trains_as_the_plain_model_does():
    twins = Twins().sharded(mesh_of("cpu"))
    twins.optimizers = twins.both(lambda n: torch.optim.SGD(n.parameters(), 0.05, 0.9, fused=True))
    twins.train()
