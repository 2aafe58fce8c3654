import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hyper_parallel as hp
from hyper_parallel.optim import gradients
from hyper_parallel.optim.runs import find_runs, layout_of, views


def holding(*grads):
    params = [torch.nn.Parameter(torch.empty_like(grad)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


@pytest.mark.parametrize("order", [2, 1, 3, "inf", -math.inf, 0, -2])
def test_equals_torch_without_a_process_group(order):
    torch.manual_seed(0)
    flat = torch.randn(60)
    grads = [flat[:6], flat[6:18].view(3, 4).t(), flat[18:30], flat[30:33], flat[40:]]
    grads += [torch.zeros(3)] if order == 0 else [torch.randn(3, dtype=torch.complex64)]
    untouched, theirs = flat[33:40].clone(), holding(*(grad.clone() for grad in grads))
    expected = torch.nn.utils.clip_grad_norm_(theirs, 0.01, order)
    torch.testing.assert_close(hp.clip_grad_norm_(holding(*grads), 0.01, order), expected)
    torch.testing.assert_close(grads, [param.grad for param in theirs])
    assert torch.equal(flat[33:40], untouched)


@pytest.mark.parametrize("order", [1, 2])
def test_a_long_run_loses_no_accuracy(order):
    flat = torch.rand(8_000_001, generator=torch.Generator().manual_seed(0)) + 1
    exact = flat.double().norm(order).item()
    total = hp.clip_grad_norm_(holding(*flat.split(100_000)), math.inf, order)
    assert total.item() == pytest.approx(exact, rel=1e-6)


def test_half_precision_is_summed_in_fp32():
    grads = [torch.full((10_000,), 1000.0, dtype=dtype) for dtype in (torch.half, torch.bfloat16)]
    total = hp.clip_grad_norm_(holding(*grads), 1000.0)
    assert total.dtype == torch.float32
    assert total.item() == pytest.approx(1000 * math.sqrt(20_000), rel=1e-4)
    assert grads[0][0].item() == pytest.approx(1000 / math.sqrt(20_000), rel=1e-3)


def test_nothing_to_clip():
    assert hp.clip_grad_norm_(torch.nn.Parameter(torch.ones(2)), 1.0) == 0
    with pytest.warns(UserWarning, match="empty generator"):
        assert hp.clip_grad_norm_((param for param in ()), 1.0) == 0


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=8), st.randoms())
def test_runs_cover_each_element_once_and_stop_only_at_gaps(sizes, random):
    flat, tensors, start = torch.zeros(50), [], 0
    for size, gap in sizes:
        tensors.append(flat[start : start + size])
        start += size + gap
    expected = torch.zeros(50)
    for tensor in tensors:
        expected[tensor.storage_offset() :][: len(tensor)] = 1
    random.shuffle(tensors)
    runs = find_runs([layout_of(tensors)], [None] * len(tensors))
    for view in views(tensors, runs):
        view += 1
    assert torch.equal(flat, expected)
    assert len(runs) == (expected.diff(prepend=torch.zeros(1)) == 1).sum()


def _apart(flat):
    storage = flat.untyped_storage()
    return [torch.empty(0).set_(storage[start : start + 16]) for start in (0, 16, 32)]


# Each lies at the first one's addresses or distances, so that a plan for another nearly fits.
LOOKALIKES = [
    lambda flat: [flat[:4], flat[4:8], flat[8:12]],
    lambda flat: [flat[:4], flat[4:6], flat[8:12]],
    lambda flat: [flat[:4], flat[8:12], flat[4:8]],
    lambda flat: [flat[:4], flat[4:8], flat[8:16:2]],
    lambda flat: [flat[:4], flat[4:8], flat[8:16].view(torch.complex64)],
    lambda flat: [flat[:4], flat[4:8].clone(), flat[8:12]],
    lambda flat: [flat[:4], flat[4:4], flat[8:12]],
    _apart,
]


def test_a_change_of_layout_between_calls_is_seen():
    for layouts in itertools.product(LOOKALIKES, repeat=2):
        for layout in layouts:
            ours, theirs = torch.arange(1.0, 17), torch.arange(1.0, 17)
            total = hp.clip_grad_norm_(holding(*layout(ours)), 1.0)
            expected = torch.nn.utils.clip_grad_norm_(holding(*layout(theirs)), 1.0)
            torch.testing.assert_close((total, ours), (expected, theirs))


def test_a_steady_call_plans_nothing(monkeypatch):
    hp.clip_grad_norm_(holding(*torch.ones(9).split(3)), 1.0)
    monkeypatch.setattr(gradients, "Pattern", None)
    assert hp.clip_grad_norm_(holding(*torch.ones(9).split(3)), 1.0) == 3


def test_neighbouring_storages_are_not_one_run():
    block = torch.zeros(8).untyped_storage()
    halves = [torch.empty(0).set_(block[start : start + 16]) for start in (0, 16)]
    assert halves[0].data_ptr() + 16 == halves[1].data_ptr()
    assert len(find_runs([layout_of(halves)], [None, None])) == 2
