"""The wrapper as an `Optimizer`. What needs a device is in test_swap_on_ranks.py."""

import copy
import warnings

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import hyper_parallel as hp
from hyper_parallel.optim.mover import mover_of
from tests.optim.flat_shards import Shards, assert_same_bits, step_all

SHAPES = [(300, 9), (5, 3), (40, 30), (), (1100,)]


def plain(dtype=torch.float32):
    return Shards(SHAPES, [(None, None)] * len(SHAPES), "cpu", [dtype] * len(SHAPES))


def swapped(optimizer, **options):
    return hp.swap_optimizer(optimizer, hp.SwapOptimizerConfig(**options))


class Derived(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


class Custom(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"]:
                total = self.state[param].setdefault("total", torch.zeros_like(param))
                param.sub_(total.add_(param.grad), alpha=group["lr"] / self.divisor(group))

    def divisor(self, group):
        return group["count"]


class CountsCalls(Custom):
    def divisor(self, group):
        return self.calls


class UsesGlobalNorm(Custom):
    def divisor(self, group):
        return sum(param.grad.norm() for param in group["params"])


class CannotBeTried(Custom):
    def divisor(self, group):
        assert all(param.shape in SHAPES for param in group["params"])
        return 1


@pytest.mark.parametrize("make", [torch.optim.AdamW, hp.optim.AdamW, Derived])
def test_closure_and_hooks_run_once_and_see_all_parameters(make):
    shards, calls = plain(), []
    torch.optim.Adam(shards.reference)  # gives the base class's step its hooks too
    inner = make(shards.params)

    def hook(name):
        return lambda each, *_: calls.append((name, each, len(each.param_groups[0]["params"])))

    inner.register_step_pre_hook(hook("inner"))
    with (
        register_optimizer_step_pre_hook(hook("pre")),
        register_optimizer_step_post_hook(hook("post")),
    ):
        optimizer = swapped(inner)
        optimizer.register_step_post_hook(hook("outer"))
        for _ in range(2):
            assert optimizer.step(lambda: (shards.give_grads(), calls.append("closure"), 3)[2]) == 3
    pre, inner_hook, outer, post = ((n, optimizer, 5) for n in ("pre", "inner", "outer", "post"))
    assert calls == [pre, inner_hook, "closure", outer, post] * 2
    assert isinstance(optimizer, torch.optim.Optimizer) and hp.is_swap_optimizer(optimizer)
    assert optimizer.optimizer is inner


@pytest.mark.parametrize("make", [torch.optim.Adam, Custom, CannotBeTried])
@pytest.mark.parametrize("schedule_inner", [False, True])
def test_schedulers_new_groups_reloading_and_copying(make, schedule_inner):
    mine, theirs = plain(), plain()
    named = [[(str(i), p) for i, p in enumerate(each.params)] for each in (mine, theirs)]
    optimizer, peer = swapped(make(named[0][:3])), make(named[1][:3])
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(each, 0.5)
        for each in (optimizer.optimizer if schedule_inner else optimizer, peer)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            step_all((mine, optimizer), (theirs, peer))
            for scheduler in schedulers:
                scheduler.step()
            for each in (optimizer, peer):
                each.load_state_dict(copy.deepcopy(peer.state_dict()))
    for each, params in zip((optimizer, peer), named, strict=True):
        each.add_param_group({"params": params[3:], "lr": 0.3})
    if make is torch.optim.Adam:
        mine.params, optimizer = copy.deepcopy((mine.params, optimizer))
    step_all((mine, optimizer), (theirs, peer))
    assert_same_bits((mine.params, optimizer.state_dict()), (theirs.params, peer.state_dict()))


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler(fused):
    results = []
    for wrap in (swapped, lambda optimizer: optimizer):
        params = plain().params
        optimizer, scaler = wrap(torch.optim.Adam(params, fused=fused)), torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append((params, optimizer.state_dict()))
    assert_same_bits(*results)


def test_a_master_keeps_small_updates_but_yields_to_an_edited_weight():
    param = torch.nn.Parameter(torch.ones(2000, dtype=torch.bfloat16))
    optimizer = swapped(torch.optim.SGD([param], lr=2**-12), include_master_params=True)
    param.grad = torch.ones_like(param)
    for step in range(64):
        if step == 32:
            param.data[::2] = 0.75
        optimizer.step()
    assert set(param[1::2].tolist()) == {1 - 2**-6} and set(param[::2].tolist()) == {0.75 - 2**-7}

    without = swapped(torch.optim.SGD([param], lr=1))
    without.load_state_dict(optimizer.state_dict())
    assert "master_param" in optimizer.state[param] and "master_param" not in without.state[param]


@pytest.mark.parametrize("make", [torch.optim.LBFGS, UsesGlobalNorm, CountsCalls])
def test_refuses_what_cannot_be_batched(make):
    with pytest.raises(ValueError, match="cannot be done in batches"):
        swapped(make(plain().params))


def test_other_refusals():
    shards = plain()
    adam = torch.optim.Adam(shards.params)
    with pytest.raises(ValueError, match=r"\['max_exp_avg_sq'\].*\['exp_avg', 'exp_avg_sq'\]"):
        swapped(adam, state_keys=["exp_avg", "max_exp_avg_sq"])
    with pytest.raises(ValueError, match="takes a torch"):
        swapped(shards.params)
    with pytest.raises(ValueError, match="differentiable"):
        swapped(torch.optim.Adam(shards.params, differentiable=True))
    outer = Custom(shards.params)
    outer.inner = adam
    with pytest.raises(ValueError, match="wraps another"):
        swapped(outer)
    step_all((shards, adam))  # a refusal leaves it usable
    with pytest.raises(ValueError, match="already"):
        swapped(swapped(adam))
    with pytest.raises(RuntimeError, match="that swap_optimizer returned"):
        adam.step()
    late = swapped(CannotBeTried(shards.params), state_keys=["totl"])
    with pytest.raises(ValueError, match=r"totl.*total"):
        step_all((shards, late))


class CopiesAllAttributes(Custom):
    def __getstate__(self):
        return vars(self)


def test_neither_a_refusal_nor_a_copy_leaves_an_optimizer_half_swapped():
    optimizer = CopiesAllAttributes(plain().params)
    with pytest.raises(ValueError, match="state_keys"):
        swapped(optimizer, state_keys=["totl"])
    assert not mover_of(optimizer).uses_host
    swapped(optimizer)
    assert mover_of(optimizer).uses_host and not mover_of(copy.deepcopy(optimizer)).uses_host


def test_wrapping_draws_no_random_numbers():
    optimizer, before = Custom(plain().params), torch.get_rng_state()
    swapped(optimizer, state_keys=["total"])
    assert torch.equal(torch.get_rng_state(), before) and optimizer.calls == 0


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("make", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_gradients(make):
    results = []
    for wrap in (swapped, lambda optimizer: optimizer):
        torch.manual_seed(0)
        table = torch.nn.Embedding(500, 8, sparse=True)
        optimizer = wrap(make(table.parameters()))
        for _ in range(2):
            table(torch.tensor([1, 5, 499])).square().sum().backward()
            optimizer.step()
        results.append((table.weight, optimizer.state_dict()))
    assert_same_bits(*results)
