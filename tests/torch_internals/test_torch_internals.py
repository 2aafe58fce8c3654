"""What we rely on in torch's private names, so that a new torch fails here first."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyper_parallel.torch_internals import autograd, modules, tensors


def during_backward(probe, run=lambda loss, x: loss.backward()):
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.grad_fn.register_prehook(lambda _: seen.append(probe()))
    run(y.sum(), x)
    return seen[0]


def test_what_kind_of_backward_is_running():
    assert during_backward(autograd.in_backward) and not autograd.in_backward()
    assert during_backward(autograd.backward_accumulates_everywhere)
    assert not during_backward(autograd.backward_accumulates_everywhere, torch.autograd.grad)
    assert not during_backward(autograd.backward_retains_graph)
    assert during_backward(
        autograd.backward_retains_graph, lambda loss, x: loss.backward(retain_graph=True)
    )


@pytest.mark.parametrize("fails", [False, True])
def test_the_engine_calls_a_callback_or_drops_it(fails):
    events = []

    class Callback:
        def __call__(self):
            events.append("called")

        def __del__(self):
            events.append("dropped")

    def probe():
        autograd.call_after_backward(Callback())
        return 1 / (not fails)

    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        during_backward(probe)
    assert events == ["called", "dropped"][fails:]


def test_the_engine_runs_the_newest_node_first():
    x, order = torch.ones(2, requires_grad=True), []
    branches = [x.exp(), x.sin().cos(), x.tanh()]
    for branch in branches:
        node = branch.grad_fn
        node.register_prehook(lambda _, number=autograd.node_id(node): order.append(number))  # noqa: B008
    (branches[2] + branches[0] + branches[1]).sum().backward()
    assert order == sorted(order, reverse=True) and len(set(order)) == 3


def test_a_reentrant_checkpoint_is_told_from_no_grad():
    seen = []

    def probe(x):
        seen.append(autograd.in_custom_function())
        return x

    checkpoint(probe, torch.ones(1, requires_grad=True), use_reentrant=True)
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            probe(None)
    assert seen == [True, False, False, False]


def test_nodes_are_numbered_as_they_are_made():
    first = autograd.next_node_id()
    result = torch.ones(1, requires_grad=True).exp().sin()
    assert (autograd.node_id(result.grad_fn), autograd.next_node_id()) == (first + 1, first + 2)


def test_a_tensors_hooks_can_be_read():
    leaf = torch.ones(1, requires_grad=True)
    assert not autograd.gradient_hooks(leaf) and not autograd.accumulation_hooks(leaf)
    leaf.register_hook(abs)
    leaf.register_post_accumulate_grad_hook(id)
    assert list(autograd.gradient_hooks(leaf).values()) == [abs]
    assert list(autograd.accumulation_hooks(leaf).values()) == [id]


@pytest.mark.skipif(not tensors.CAN_SWAP_MEMORY, reason="this torch cannot, so there is no pool")
def test_views_follow_memory_that_is_swapped_out_and_in():
    values, spare = torch.arange(4.0), torch.UntypedStorage()
    view, identity = values[2:], tensors.storage_id(values)
    tensors.swap_memory(values.untyped_storage(), spare)
    assert (values.untyped_storage().nbytes(), spare.nbytes()) == (0, 16)
    tensors.swap_memory(values.untyped_storage(), spare)
    assert view.tolist() == [2, 3] and tensors.storage_id(view) == identity
    assert tensors.base_of(view) is values


def test_a_storage_slice_ends_with_its_last_tensor():
    part = torch.UntypedStorage(16)[:]
    tensor, ended = torch.empty(0).set_(part), tensors.watch_storage(part)
    del part
    gc.collect()
    assert not ended()
    del tensor
    assert ended()


def test_interleaving_pads_with_zeros_and_casts():
    rows = torch.empty(2, 3)
    tensors.interleave_chunks([torch.tensor([1, 2, 3]).half(), torch.tensor([4]).half()], rows)
    assert rows.tolist() == [[1, 2, 4], [3, 0, 0]]


def test_a_write_that_keeps_the_version():
    values = torch.zeros(1)
    with tensors.keeping_version(values):
        values.add_(1)
    assert tensors.version_of(values) == 0 and tensors.version_of(values.add_(1)) == 1


def test_an_instance_can_take_its_call_over():
    layer = nn.Sequential(nn.Identity())
    layer.register_forward_hook(lambda module, args, output: output + 1)
    vars(layer)[modules.CALL_ATTRIBUTE] = lambda x: 10 * modules.call_with_hooks(layer, x)
    assert layer(1) == 20


def test_a_modules_own_tables():
    outer = nn.Sequential(nn.BatchNorm1d(2))
    assert not modules.own_parameters(outer) and list(modules.own_modules(outer)) == ["0"]
    assert list(modules.own_parameters(outer[0])) == ["weight", "bias"]
    assert "running_mean" in modules.own_buffers(outer[0])
    (name, _), _ = torch.compile(nn.Linear(1, 1)).named_parameters()
    assert modules.without_wrappers(name) == "weight" != name
