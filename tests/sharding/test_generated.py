"""Generated models, options and call sequences, each compared with the plain model.

`HP_EXAMPLES=500` runs that many examples for each world and device; CI runs a few.
"""

import contextlib
import copy
import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.layout import buckets
from tests.ranks import ALL_DEVICES, given_on_ranks, on_ranks
from tests.support.oracle import Twins, mesh_of
from tests.support.record import no_races
from tests.support.sampling import IS_QUICK

EXAMPLES = int(os.environ.get("HP_EXAMPLES", "8" if IS_QUICK else "12"))
WIDTH = 3


@dataclass(frozen=True)
class Node:
    hidden: int
    dtype: torch.dtype
    children: tuple
    unit: bool
    conditional: bool
    reshard: bool | int | None
    calls: int
    checkpoint: bool | None
    extra: str


def nodes(children):
    return st.builds(
        Node,
        hidden=st.integers(1, 9),
        dtype=st.sampled_from([torch.float32, torch.float64]),
        children=children,
        unit=st.sampled_from([True, True, False]),
        conditional=st.sampled_from([False, False, False, True]),
        reshard=st.sampled_from([None, True, False, 2]),
        calls=st.sampled_from([1, 1, 2]),
        checkpoint=st.sampled_from([None, None, False, True]),
        extra=st.sampled_from(["none", "scalar", "unused", "expert", "auxiliary", "in place"]),
    )


def holding(inner):
    return st.lists(inner, max_size=2).map(tuple)


TREES = nodes(st.lists(nodes(holding(nodes(st.just(())))), min_size=1, max_size=3).map(tuple))
OPTIONS = st.fixed_dictionaries(
    {
        "comm_fusion": st.booleans(),
        "comm_fusion_zero_copy": st.booleans(),
        "offload_policy": st.sampled_from([hp.OffloadPolicy(), hp.CPUOffloadPolicy()]),
        "shard_placement_fn": st.sampled_from([None, lambda param: Shard(-1)]),
    }
)
ACTIONS = [
    *("backward", "backward", "step", "step", "step and keep zeros", "zero_grad"),
    *("no sync", "no all-reduce", "stay gathered", "two forwards", "twice", "penalty"),
    *("evaluate", "infer", "abandon", "freeze", "unshard", "reload", "copy", "fail", "offloaded"),
]
SCRIPTS = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99)), min_size=2, max_size=7)


class Failure(Exception):
    pass


class Layer(nn.Module):
    def __init__(self, node):
        super().__init__()
        self.node, self.auxiliary = node, None
        self.up = nn.Linear(WIDTH, node.hidden, dtype=node.dtype)
        self.down = nn.Linear(node.hidden, WIDTH, dtype=node.dtype)
        self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        self.gain = nn.Parameter(torch.tensor(0.8) if node.extra == "scalar" else torch.rand(WIDTH))
        self.inner = nn.ModuleList(map(Layer, node.children))

    def forward(self, x, salt, plain_graph=False):
        node = self.node
        x = self.down(self.up(x.to(node.dtype)).tanh()).float() @ self.mix
        for index, child in enumerate(self.inner):
            if child.node.unit and child.node.conditional and (salt + index) % 3 == 0:
                continue
            for _ in range(child.node.calls):
                if child.node.checkpoint is None or plain_graph or not x.requires_grad:
                    out = child(x, salt, plain_graph)
                else:
                    out = checkpoint(child, x, salt, True, use_reentrant=child.node.checkpoint)
                x = out.add_(x) if child.node.extra == "in place" and plain_graph else out + x
        if node.extra == "auxiliary" and not plain_graph:
            self.auxiliary = (x @ self.mix).square().mean()
        if node.extra != "unused" and (node.extra != "expert" or salt % 3 == 1):
            x = x * self.gain
        return (x.tanh() * 1).view(2, -1).view(-1, WIDTH)


def layers(net):
    return [module for module in net.modules() if isinstance(module, Layer)]


def inputs(net, step, rank):
    x = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))
    state = hp.get_hsdp_state(net)
    # Whether a checkpoint runs depends on this, and it must not depend on the rank's salt.
    return (x if state is None else x.to(state.mesh_info.device)).requires_grad_()


def loss(net, step, rank):
    total = net(inputs(net, step, rank), step + rank).square().mean()
    for layer in layers(net):
        if layer.auxiliary is not None:
            total, layer.auxiliary = total + layer.auxiliary, None
    return total


def penalty(net, step, rank):
    x = inputs(net, step, rank)
    (slope,) = torch.autograd.grad(net(x, step + rank, True).sum(), x, create_graph=True)
    return slope.square().mean()


def failing(net, step, rank):
    def fail(grad):
        raise Failure

    x = inputs(net, step, rank) * 1
    x.register_hook(fail)
    return net(x, step + rank, True).sum()


def build(tree, mesh, options, ties, replicated):
    twins = Twins(lambda: Layer(tree), tolerance=2e-5)
    for net in twins.model, twins.plain:
        found = layers(net)
        for first, second in ties:
            found[first % len(found)].mix = found[second % len(found)].mix
    params = list(twins.model.parameters())
    whole = {params[index % len(params)] for index in replicated}
    for layer in reversed(layers(twins.model)):
        node, is_root = layer.node, layer is twins.model
        if node.unit or is_root:
            reshard = True if node.reshard == 2 and mesh.size(-1) % 2 else node.reshard
            hp.fully_shard(
                layer,
                mesh,
                reshard_after_forward=reshard,
                conditional=node.conditional and not is_root,
                replicate_params=whole,
                **options,
            )
    twins.optimizers = twins.both(optimizer_for)
    return twins


def optimizer_for(net):
    return torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.5, weight_decay=0.1, foreach=False)


def forget_auxiliaries(twins):
    for layer in layers(twins.model) + layers(twins.plain):
        layer.auxiliary = None


def perform(twins, action, number):
    model = twins.model
    if action in ("step", "step and keep zeros"):
        twins.step(set_to_none=action == "step")
    elif action == "zero_grad":
        twins.both(lambda net: net.zero_grad())
    elif action in ("no sync", "no all-reduce", "stay gathered"):
        switch = {
            "no sync": model.set_requires_gradient_sync,
            "no all-reduce": model.set_requires_all_reduce,
            "stay gathered": model.set_reshard_after_backward,
        }[action]
        switch(False)
        twins.backward(loss, number)
        switch(True)
        with hp.offloaded(model) if number % 4 == 0 else contextlib.nullcontext():
            pass
        twins.backward(loss, number + 1)
    elif action == "two forwards":
        twins.backward(lambda n, s, r: loss(n, s, r) + loss(n, s + 1, r), number)
    elif action == "twice":
        mine = loss(model, number, twins.rank)
        mine.backward(retain_graph=True)
        mine.backward()
        (2 * sum(loss(twins.plain, number, r) for r in range(twins.ranks)) / twins.ranks).backward()
    elif action in ("evaluate", "infer", "abandon"):
        modes = {"evaluate": torch.no_grad, "infer": torch.inference_mode}
        with modes.get(action, torch.enable_grad)():
            outputs = twins.both(lambda n: n(inputs(n, number, twins.rank), number, True).detach())
        twins.close("output", *outputs)
    elif action == "freeze":
        for net in model, twins.plain:
            for index, param in enumerate(net.parameters()):
                param.requires_grad_((index + number) % 4 > 0 and number % 7 > 0)
    elif action == "unshard":
        units = [layer for layer in layers(model) if isinstance(layer, hp.HSDPModule)]
        unit = units[number % len(units)]
        unit.unshard()
        twins.close(
            "weight", unit.up.weight, layers(twins.plain)[layers(model).index(unit)].up.weight
        )
        if number % 2:
            twins.backward(loss, number)
        unit.reshard()
    elif action == "reload":
        twins.both(lambda net: net.load_state_dict({k: v / 2 for k, v in net.state_dict().items()}))
    elif action == "copy":
        twins.both(lambda net: net.zero_grad())
        twins.model, twins.plain = twins.both(copy.deepcopy)
        twins.optimizers = twins.both(optimizer_for)
    elif action == "fail":
        with pytest.raises(Failure):
            failing(model, number, twins.rank).backward()
        twins.both(lambda net: net.zero_grad())
    elif action == "offloaded":
        with hp.offloaded(model, twins.optimizers[0]):
            twins.check_weights()
    else:
        twins.backward({"backward": loss, "penalty": penalty}[action], number)
    forget_auxiliaries(twins)


def run_examples(device, shapes, monkeypatch):
    meshes = {shape: mesh_of(device, shape) for shape in shapes}
    indices = st.integers(0, 30)

    @given_on_ranks(
        tree=TREES,
        shape=st.sampled_from(shapes),
        options=OPTIONS,
        own_bucket_bytes=st.sampled_from([1 << 20, 24]),
        ties=st.lists(st.tuples(indices, indices), max_size=2),
        replicated=st.lists(indices, max_size=2),
        script=SCRIPTS,
        max_examples=EXAMPLES,
    )
    def check(tree, shape, options, own_bucket_bytes, ties, replicated, script):
        monkeypatch.setattr(buckets, "OWN_BUCKET_BYTES", own_bucket_bytes)
        twins = build(tree, meshes[shape], options, ties, replicated)
        with no_races(device):
            for action, number in [*script, ("backward", 0), ("step", 0)]:
                perform(twins, action, number)
        ran.append(script)

    ran = []
    check()
    assert len(ran) == EXAMPLES
    if dist.get_rank() == 0:
        print(f"{len(ran)} examples on {device} {shapes}")


TIMEOUT = 120 + 5 * EXAMPLES


@on_ranks(2, devices=ALL_DEVICES, timeout=TIMEOUT)
def test_on_two_ranks(device, monkeypatch):
    run_examples(device, [(2,), (2, 1)], monkeypatch)


@on_ranks(3, timeout=TIMEOUT)
def test_on_three_ranks(device, monkeypatch):
    run_examples(device, [(3,)], monkeypatch)


@on_ranks(4, timeout=TIMEOUT)
def test_on_four_ranks(device, monkeypatch):
    run_examples(device, [(2, 2), (4,)], monkeypatch)
