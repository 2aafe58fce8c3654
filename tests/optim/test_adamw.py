import copy
import inspect
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from hyper_parallel.optim import AdamW, adamw_step
from tests.optim.flat_shards import Shards, assert_same_bits, packed

SHAPES = [(4, 8), (16,), (5, 3), (32,), (2, 16), (), (0, 3), (48,), (7,)]


def plain(shapes=SHAPES, dtype=torch.float32):
    return Shards(shapes, [(None, None)] * len(shapes), "cpu", [dtype] * len(shapes))


def both(shards, **options):
    theirs = torch.optim.AdamW(shards.reference, **options | {"fused": True})
    return AdamW(shards.params, **options), theirs


def step_and_compare(shards, ours, theirs, missing=()):
    shards.give_grads(missing)
    ours.step()
    theirs.step()
    assert_same_bits(shards.params, shards.reference)
    assert_same_bits(ours.state_dict()["state"], theirs.state_dict()["state"])


OPTIONS = st.fixed_dictionaries(
    {"amsgrad": st.booleans(), "maximize": st.booleans(), "weight_decay": st.sampled_from([0, 0.3])}
)
EVENTS = st.sampled_from(["none", "none", "repack", "reload", "copy", "clear", "edit", "group"])


@settings(max_examples=30)
@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.lists(st.integers(0, 2), min_size=len(SHAPES) - 1, max_size=len(SHAPES) - 1),
    st.tuples(OPTIONS, OPTIONS),
    st.lists(st.tuples(EVENTS, st.sets(st.integers(0, 8), max_size=3)), min_size=3, max_size=6),
)
def test_has_the_bits_of_torch_s_fused_adamw(dtype, group_of, options, script):
    shards = plain(dtype=dtype)

    def members(params, number):
        return [p for p, group in zip(params, [0, *group_of], strict=True) if group == number]

    ours, theirs = (
        make([{"params": members(params, n), **options[n]} for n in (0, 1)], lr=0.1, fused=fused)
        for make, params, fused in (
            (AdamW, shards.params, None),
            (torch.optim.AdamW, shards.reference, True),
        )
    )
    for event, missing in script:
        if event == "repack":
            moved = packed([p.detach() for p in shards.params], "cpu", gap_every=len(missing) + 1)
            for param, data in zip(shards.params, moved, strict=True):
                param.data = data
        elif event == "reload":
            file = io.BytesIO()
            torch.save(theirs.state_dict(), file)
            ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        elif event == "copy":
            shards.params, ours = copy.deepcopy((shards.params, ours))
        for optimizer, params in ((ours, shards.params), (theirs, shards.reference)):
            state = optimizer.state.get(params[0])
            if event == "clear":
                optimizer.state.pop(params[0], None)
            elif event == "edit" and state:
                state["step"].fill_(7)
                state["exp_avg"] = state["exp_avg"] * 2
            elif event == "group" and len(optimizer.param_groups) == 2:
                optimizer.add_param_group({"params": members(params, 2), "lr": 0.01})
        step_and_compare(shards, ours, theirs, missing)


def test_takes_torch_s_arguments():
    *shared, last = inspect.signature(AdamW).parameters.values()
    assert shared == list(inspect.signature(torch.optim.AdamW).parameters.values())
    assert last.name == "overlap"
    ours, theirs = AdamW(plain().params), torch.optim.AdamW(plain().params)
    assert ours.state_dict() == theirs.state_dict()
    with pytest.raises(ValueError, match="learning rate"):
        AdamW(plain().params, lr=-1)


@pytest.mark.parametrize("lr", [lambda: 0.1, lambda: torch.tensor(0.1)])
def test_schedulers(lr):
    shards = plain()
    ours, theirs = AdamW(shards.params, lr()), torch.optim.AdamW(shards.reference, lr(), fused=True)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 9) for each in (ours, theirs)]
    for _ in range(4):
        step_and_compare(shards, ours, theirs)
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_unscales_and_skips(fused):
    results = []
    for make in (AdamW, torch.optim.AdamW):
        params = plain().params
        optimizer, scaler = make(params, lr=0.1, eps=1, fused=fused), torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[params[0]]["step"] == 2
        results.append(params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("options", [{}, {"differentiable": True}])
def test_complex_and_non_contiguous_parameters(options):
    results = []
    for make in (AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        params = [torch.randn(3, 5).t(), torch.randn(4, 6)[:, ::2], torch.randn(3, 2) * 1j]
        optimizer = make(params, lr=0.1, amsgrad=True, **options)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn(param.shape, dtype=param.dtype)
            optimizer.step()
        assert optimizer.state[params[0]]["exp_avg"].stride() == params[0].stride()
        results.append((params, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results)


def test_main_grad_keeps_fp32_moments_through_a_reload():
    shards = plain(dtype=torch.bfloat16)
    wide = [p.detach().float() for p in shards.params]
    ours, theirs = AdamW(shards.params, lr=0.1), torch.optim.AdamW(wide, lr=0.1, fused=True)
    assert ours.supports_main_grad is True
    for _ in range(3):
        shards.give_grads(dtype=torch.float32)
        for param, twin in zip(shards.params, wide, strict=True):
            twin.copy_(param.detach()).grad = param.grad.clone()
        ours.step()
        theirs.step()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
        assert_same_bits(shards.params, [twin.bfloat16() for twin in wide])
        assert_same_bits(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_a_steady_step_plans_nothing_and_launches_once(monkeypatch):
    shards = plain([(16,)] * 9)
    ours, theirs = both(shards)
    step_and_compare(shards, ours, theirs)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    step_and_compare(shards, ours, theirs)
    launches, kernel = [], adamw_step.fused_adamw_
    monkeypatch.setattr(adamw_step, "AdamWPlan", None)
    monkeypatch.setattr(
        adamw_step, "fused_adamw_", lambda *a, **k: (launches.append(len(a[0])), kernel(*a, **k))
    )
    step_and_compare(shards, ours, theirs)
    assert launches == [3]


def test_shards_that_move_to_separate_storages_at_the_same_addresses():
    shards = plain([(16,)] * 4)
    ours, theirs = both(shards)
    step_and_compare(shards, ours, theirs)
    for param in shards.params:
        start = 4 * param.storage_offset()
        param.data = torch.empty(0).set_(param.untyped_storage()[start : start + 64])
    step_and_compare(shards, ours, theirs)


def test_holds_no_storage_between_steps():
    shards = plain([(16,)] * 4)
    optimizer = AdamW(shards.params)
    shards.give_grads()
    optimizer.step()
    first = shards.params[0]
    held = [first, first.grad, optimizer.state[first]["exp_avg"]]
    held = [StorageWeakRef(tensor.untyped_storage()) for tensor in held]
    shards.params[:] = [torch.nn.Parameter(torch.zeros(16))]
    optimizer.param_groups[0]["params"] = shards.params
    optimizer.state.clear()
    del first
    assert [storage.expired() for storage in held] == [True] * 3


def test_refuses_sparse_gradients_and_state_of_another_shape():
    param = torch.nn.Parameter(torch.ones(4))
    optimizer = AdamW([param])
    param.grad = torch.ones(4).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    param.grad = torch.ones(4)
    optimizer.step()
    before = param.detach().clone()
    optimizer.state[param]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match="exp_avg of a parameter of shape"):
        optimizer.step()
    assert torch.equal(param, before)
