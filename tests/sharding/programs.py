"""Programs in which anything happens at any point of a step, run on a sharded and a plain model."""

import contextlib
import copy
import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import hyper_parallel as hp
from tests.support.oracle import Twins, whole
from tests.support.streams import beside

WIDTH, ROWS = 3, 2
BETWEEN_PASSES = ["start", "after forward", "after backward"]
IN_FORWARD = ["before 0", "inside 0", "before 1", "inside 1", "before head"]
IN_BACKWARD = [f"backward {point}" for point in IN_FORWARD]
WRITES = ["scale data", "scale", "copy in", "set row", "follow"]
ANYWHERE = [
    *("freeze", "thaw", "off for a moment", *WRITES),
    *("average", "difference", "hook", "evaluate block", "other model", "state dict", "raise"),
    *("unshard", "caught failure", "first rank looks"),
]
WHILE_BUILDING_LOSS = ["read for loss", "penalty", "extra block", "other model trains"]
UNSEEN_WRITES = ["write local", "write kept alias", "first rank writes", "load", "merge"]
"""No version shows the first two. An evaluation comes before and after each."""
OUTSIDE_PASSES = ["evaluate", "abandon", "uneven validation", "first rank hooks", "zero_grad"]


def events_at(points, kinds):
    return st.tuples(st.sampled_from(points), st.sampled_from(kinds), st.integers(0, 23))


EVENTS = st.one_of(
    events_at(BETWEEN_PASSES + IN_FORWARD + IN_BACKWARD, ANYWHERE),
    events_at(BETWEEN_PASSES + IN_FORWARD, ANYWHERE),
    events_at(["start", "after forward", *IN_FORWARD], WHILE_BUILDING_LOSS),
    events_at(BETWEEN_PASSES, OUTSIDE_PASSES),
    events_at(["start", "after backward"], UNSEEN_WRITES),
)


@dataclass(frozen=True)
class Program:
    reshard: bool | None
    offload: bool
    checkpoint: bool | None
    accumulation: str
    steps: list
    overlap: bool = False
    streams: tuple = (None, None)
    """For each block, what of it runs on a second stream."""
    budget: bool = False
    main_grad: bool = False
    all_reduce_hook: bool = False
    value_head: bool = False
    """A unit of one row, which leaves a shard empty."""


PROGRAMS = st.builds(
    Program,
    reshard=st.sampled_from([None, True, False]),
    offload=st.booleans(),
    checkpoint=st.sampled_from([None, None, None, False, True]),
    accumulation=st.sampled_from(["none", "none", "none", "no sync", "stay gathered"]),
    steps=st.lists(st.lists(EVENTS, max_size=4), min_size=2, max_size=2),
    overlap=st.booleans(),
    streams=st.tuples(*[st.sampled_from([None, None, "all", "up", "down"])] * 2),
    budget=st.booleans(),
    main_grad=st.booleans(),
    all_reduce_hook=st.booleans(),
    value_head=st.booleans(),
)


class Failure(Exception):
    pass


class Block(nn.Module):
    on_second_stream = None

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, visit=lambda x: x):
        return self.run("down", self.down, visit(self.run("up", self.up, x).tanh()))

    def run(self, part, function, x):
        return beside(function, x)() if part == self.on_second_stream else function(x)


class Model(nn.Module):
    def __init__(self, value_head):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH, bias=False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, 1) if value_head else None

    def forward(self, x, visit=lambda point, x: x, reentrant=None):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = visit(f"before {index}", x)
            if reentrant is None:
                call = functools.partial(block, visit=functools.partial(visit, f"inside {index}"))
            else:
                call = functools.partial(checkpoint, block, use_reentrant=reentrant)
            x = x + block.run("all", call, x)
        x = visit("before head", x)
        return self.head(x) if self.value is None else self.head(x) + self.value(x)


def _fail(x):
    raise Failure


class Runner:
    """Runs a program on the rows of `ranks`: all of them for the plain model, or this rank's."""

    def __init__(self, program, net, other, ranks, device):
        self.program, self.net, self.other = program, net, other
        self.ranks, self.device = ranks, device
        self.is_sharded = isinstance(net, hp.HSDPModule)
        self.names = [name for name, _ in net.named_parameters()]
        self.matrices = [name for name in self.names if name.endswith("weight")]
        self.averages = {name: param.detach().clone() for name, param in net.named_parameters()}
        self.optimizer = torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1, foreach=False)
        if program.overlap:  # a large eps, or rounding in a tiny gradient would decide the step
            kind = functools.partial(hp.optim.AdamW, overlap=True)
            kind = kind if self.is_sharded else torch.optim.AdamW
            self.optimizer = kind(net.parameters(), 0.1, eps=0.1)
        self.other_optimizer = torch.optim.SGD(other.parameters(), 0.1, foreach=False)
        self.seen, self.terms, self.events, self.read = [], [], [], set()
        self.aliases = {}

    def rows(self, seed, ranks=None):
        ranks = self.ranks if ranks is None else ranks
        starts = torch.tensor([[seed + 7.0 * r + row] for r in ranks for row in range(ROWS)])
        return (starts * torch.tensor([1.0, 2.3, 3.7])).sin().to(self.device).requires_grad_()

    def note(self, x):
        """This rank's rows of a result."""
        start = 0 if self.is_sharded else ROWS * dist.get_rank()
        self.seen.append(x.detach()[start : start + ROWS].cpu())

    def visit(self, point, x):
        self.happen(point, x)
        if x.requires_grad and any(event[0] == f"backward {point}" for event in self.events):
            x = x * 1
            x.register_hook(lambda grad: self.happen(f"backward {point}", self.rows(5)))
        return x

    def happen(self, point, x):
        for at, kind, number in self.events:
            # The plain model would drop, with the rest, the part of a gradient that we have sent.
            if at == point and not (kind == "freeze" and point in IN_BACKWARD and self.terms):
                self.perform(kind, number, x)

    def perform(self, kind, number, x):
        net, name = self.net, self.names[number % len(self.names)]
        param, block = net.get_parameter(name), net.blocks[number % 2]
        matrix = net.get_parameter(self.matrices[number % len(self.matrices)])
        alike = [each for each in map(net.get_parameter, self.matrices) if len(each) == len(matrix)]
        second = alike[(number + 1 + number // 6) % len(alike)]
        if kind == "read for loss":
            self.read.add(self.matrices[number % len(self.matrices)])
        elif kind in WRITES and self.read & {name, self.matrices[number % len(self.matrices)]}:
            return  # that read has a copy, where the plain model's backward would see the write
        if kind in WHILE_BUILDING_LOSS:
            self.add_term(kind, matrix, block, x)
        elif kind in UNSEEN_WRITES:
            # `set_reshard_after_backward(False)` asks for the gathered weights to be used again.
            if self.program.accumulation != "stay gathered":
                self.write_between_forwards(kind, name, matrix, second)
        elif kind in OUTSIDE_PASSES:
            self.perform_outside(kind, number, param)
        elif kind in ("freeze", "thaw"):
            (param if number < 16 else block).requires_grad_(kind == "thaw")
        elif kind == "hook":
            if param.requires_grad:
                param.register_hook(lambda grad: None)
        elif kind == "raise":
            raise Failure
        elif kind == "scale data":
            param.data.mul_(0.7)
        else:
            with torch.no_grad():
                self.perform_without_gradients(kind, name, matrix, second, block, x)

    def perform_without_gradients(self, kind, name, matrix, second, block, x):
        param = self.net.get_parameter(name)
        if kind == "off for a moment":
            was = [each.requires_grad for each in block.parameters()]
            self.note(block.requires_grad_(False)(x))
            for each, trains in zip(block.parameters(), was, strict=True):
                each.requires_grad_(trains)
        elif kind == "scale":
            param.mul_(0.8)
        elif kind == "copy in":
            param.data.copy_(self.averages[name])
        elif kind == "set row":
            matrix.data[-1] = 0.25
        elif kind == "follow":
            matrix.data.lerp_(second.detach(), 0.3)
        elif kind == "average":
            self.averages[name].lerp_(param.detach(), 0.3)
        elif kind == "difference":
            self.seen.append(whole(matrix - second).clone())
        elif kind == "evaluate block":
            self.note(block(x))
        elif kind == "other model":
            self.note(self.other(x))
        elif kind == "state dict":
            self.seen.append(whole(self.net.state_dict()[name]).clone())
        elif kind == "unshard" and self.is_sharded:
            block.unshard()
            block.reshard()
        elif kind == "caught failure":
            with contextlib.suppress(Failure):
                block(x, _fail)
        elif kind == "first rank looks" and dist.get_rank() == 0:
            self.seen.append(torch.tensor([param.numel(), param.detach().ndim, len(param.data)]))

    @torch.no_grad()
    def write_between_forwards(self, kind, name, matrix, second):
        net, param = self.net, self.net.get_parameter(name)
        own_part = (lambda: param.to_local().data) if self.is_sharded else (lambda: param.data)
        if kind == "write kept alias":
            self.aliases.setdefault(name, own_part())
        for seed in range(2):
            self.note(net(self.rows(seed)))
        if kind == "write local":
            own_part().mul_(0.9)
        elif kind == "write kept alias":
            self.aliases[name].mul_(0.9)
        elif kind == "load":
            net.load_state_dict({name: self.averages[name]}, strict=False)
        elif kind == "merge":
            matrix.data += 0.1 * whole(second).to(matrix.device)
        elif not self.is_sharded:
            param.data[: (len(param) + 1) // 2] *= 0.9
        elif param.device_mesh.get_coordinate()[-1] == 0:
            own_part().mul_(0.9)
        self.note(net(self.rows(3)))

    def add_term(self, kind, matrix, block, x):
        if kind == "read for loss":
            self.terms.append(F.linear(x, matrix).square().mean())
        elif kind == "penalty":
            self.terms.append(0.1 * matrix.square().sum())
        elif kind == "extra block":
            self.terms.append(block(x).square().mean())
        else:
            self.other(x.detach()).square().mean().backward()
            self.other_optimizer.step()
            self.other_optimizer.zero_grad()

    def perform_outside(self, kind, number, param):
        net, rank = self.net, dist.get_rank()
        if kind in ("evaluate", "abandon"):
            with torch.set_grad_enabled(kind == "abandon"):
                self.note(net(self.rows(number)))
        elif kind == "uneven validation":
            with torch.no_grad(), hp.join(net) if self.is_sharded else contextlib.nullcontext():
                for seed in range((number + rank) % 3):
                    self.seen.append(net(self.rows(seed, [rank])).cpu())
        elif kind == "zero_grad":
            self.optimizer.zero_grad()
        elif rank == 0 and param.requires_grad:
            numbers = [n for step in self.program.steps for _, kind, n in step if kind == "penalty"]
            penalised = [self.matrices[n % len(self.matrices)] for n in numbers]
            if self.names[number % len(self.names)] not in penalised:  # which such a hook refuses
                param.register_hook(lambda grad: [grad.reshape(-1).abs().sum().item()].clear())

    def accumulate(self, is_last):
        if self.is_sharded and self.program.accumulation != "none":
            self.net.set_requires_gradient_sync(is_last)
            self.net.set_reshard_after_backward(is_last or self.program.accumulation == "no sync")

    def forward_and_backward(self, events, seed):
        self.events, self.terms, self.read, x = events, [], set(), self.rows(seed)
        self.happen("start", x)
        loss = self.net(x, self.visit, self.program.checkpoint).square().mean()
        self.happen("after forward", x)
        sum(self.terms, loss).backward()
        self.happen("after backward", x)

    def clip_and_step(self):
        clip = hp.clip_grad_norm_ if self.is_sharded else nn.utils.clip_grad_norm_
        norm = clip(list(self.net.parameters()), 0.2)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def compute_gradients(self, events, seed):
        """With an accumulation, the events fall into its first or its last micro-batch."""
        batches = [events] if self.program.accumulation == "none" else [events, []]
        try:
            for index, each in enumerate(batches[:: -1 if len(events) % 2 else 1]):
                self.accumulate(index == len(batches) - 1)
                self.forward_and_backward(each, seed + 2 * index)
        except Failure:
            self.accumulate(True)
            self.optimizer.zero_grad()


def run(program, mesh):
    """Returns whether it ran to its end: the plain model refuses some changes before a backward."""
    twins = Twins(lambda: Model(program.value_head), tolerance=2e-5)
    model, other = twins.model, Block()
    for block, part in zip(model.blocks, program.streams, strict=True):
        block.on_second_stream = part
    plain = Runner(program, twins.plain, copy.deepcopy(other), range(twins.ranks), "cpu")
    offload = hp.CPUOffloadPolicy() if program.offload else hp.OffloadPolicy()
    options = {
        "reshard_after_forward": program.reshard,
        "offload_policy": offload,
        "mp_policy": hp.MixedPrecisionPolicy(apply_grad_on_fp32_main_grad=program.main_grad),
    }
    for unit in filter(None, (*model.blocks, model.head, model.value, model, other)):
        hp.fully_shard(unit, mesh, **options)
    if program.all_reduce_hook:
        model.blocks[0].set_all_reduce_hook(lambda reduced: reduced.mul_(0.5))
        for param in twins.plain.blocks[0].parameters():
            param.register_hook(lambda grad: grad * 0.5)
    for root in (model, other) * program.budget:
        root.set_memory_budget("1TB")
    ours = Runner(program, model, other, [twins.rank], mesh.device_type)
    twins.optimizers = [ours.optimizer, plain.optimizer]
    for seed, events in enumerate([[]] * program.overlap + program.steps):
        try:
            plain.compute_gradients(events, seed)
        except RuntimeError as error:
            assert "inplace" in str(error) or isinstance(error, CheckpointError), error
            return False
        ours.compute_gradients(events, seed)
        for index, (got, want) in enumerate(zip(ours.seen, plain.seen, strict=True)):
            twins.close(f"result {index}", got, want)
        if program.overlap:  # nothing looks at the tensors, which would wait for the update
            twins.close("norm", ours.clip_and_step(), plain.clip_and_step())
        else:
            twins.step()
    twins.check_weights()
    for name, want in plain.averages.items():
        twins.close(f"average of {name}", ours.averages[name], want)
    return True
