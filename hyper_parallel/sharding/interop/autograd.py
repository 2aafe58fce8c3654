"""Prepares the schedulers for each backward, and lets its `inputs` name shards."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from hyper_parallel.comm.mesh import MeshInfo
from hyper_parallel.sharding.grads.outside import averaged
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.interop.owners import groups_and_schedulers
from hyper_parallel.sharding.params.origin import derived
from hyper_parallel.sharding.params.param import HSDPParamV2, param_of
from hyper_parallel.sharding.runtime.scheduler import Scheduler
from hyper_parallel.sharding.runtime.tape import Graph
from hyper_parallel.torch_internals.autograd import in_backward, in_custom_function
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.tensors import storage_key


def hook_entry_nodes(roots: Sequence[Any], builds_graph: bool) -> bool:
    """Prepare for a backward from `roots`. Returns whether it will enter a unit."""
    in_reach = {each: tapes for each in Scheduler.in_use if (tapes := each.tapes_in_reach())}
    if not in_reach:
        return False
    graph = Graph(roots)
    return any([each.expect(graph, tapes, builds_graph) for each, tapes in in_reach.items()])


def meshes_trained_with(tensor: torch.Tensor) -> list[MeshInfo]:
    """The meshes of the models that span ranks, and had it as a leaf in their first backward."""
    key = storage_key(tensor)
    models = [each for each in Scheduler.in_use if key in (each.leaf_storages or ())]
    return [unit.mesh_info for each in models for unit in each.units]


def run_with_unsharded_forms(
    engine: Callable[..., Any], inputs: Sequence[Any], accumulates: bool, may_lack: bool
) -> Any:
    """Run a backward for `inputs`, and for the unsharded form of each parameter among them.

    The graph holds those, so naming the shards alone would compute nothing. `accumulates` is false
    for `torch.autograd.grad`. `engine` takes the inputs, and whether the graph `may_lack` some.
    """
    found = {i: param_of(each) for i, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
    params = {i: p for i, p in found.items() if p is not None and p.unsharded is not None}
    if accumulates:
        for scheduler in groups_and_schedulers(list(params.values()))[1]:
            scheduler.inputs_selected = True
        return engine((*inputs, *(param.unsharded for param in params.values())), may_lack)
    others = {
        index: param.unsharded if inputs[index] is param.sharded_param else param.sharded_param
        for index, param in params.items()
        if inputs[index] is param.sharded_param or _stands_for_its_shard(inputs[index], param)
    }
    if not others:
        return engine(inputs, may_lack)
    grads = engine((*inputs, *others.values()), True)
    results = list(grads[: len(inputs)])
    for index, other in zip(others, grads[len(inputs) :], strict=True):
        param, own = params[index], results[index]
        if inputs[index] is param.sharded_param:
            results[index] = _shard_gradient(param, other, own)
        elif own is None or not own.requires_grad:  # with a graph, it stays this rank's
            shard = _shard_gradient(param, own, other)
            results[index] = None if shard is None else shard.full_tensor().to(inputs[index])
    if not may_lack and any(each is None for each in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return tuple(results)


def _stands_for_its_shard(tensor: torch.Tensor, param: HSDPParamV2) -> bool:
    """Whether it is the gathered form, as a root's attribute is from a forward to its backward.

    Code inside a pass, or one that sends no gradients, means this rank's own gradient.
    """
    group = group_of(param)
    if group is None or tensor is not param.unsharded or param.sharding_spec.is_model_parallel:
        return False
    passes = cast(Scheduler, group.listener).passes
    in_a_pass = passes.forward or passes.backward or in_backward() or in_custom_function()
    return group.settings.sync_gradients and param.sharded_param.requires_grad and not in_a_pass


def _shard_gradient(param: HSDPParamV2, whole: torch.Tensor | None, outside: Any) -> Any:
    """The ranks' mean of `whole` as a shard, plus what came from `outside` its unit. Collective."""
    group = group_of(param)
    assert group is not None
    has_graph = any(each is not None and each.requires_grad for each in (whole, outside))
    if has_graph or param.sharding_spec.is_model_parallel:
        raise RuntimeError(
            f"torch.autograd.grad cannot return the gradient of {param.name} with create_graph, or "
            "under tensor or expert parallelism. Call backward(inputs=...) and read its grad."
        )
    own = torch.zeros(param.split.numel + 1, dtype=param.dtype, device=param.mesh_info.device)
    if whole is not None:  # the last element says whether any rank has used it
        own[:-1].copy_(local_or_self(whole).to_dense().reshape(-1))
        own[-1].fill_(1)
    total = averaged(own, param, group.gradient_factor)
    if whole is None and not total[-1].item():
        return outside
    mean = total[:-1].view(param.split.shape).to(param.dtype)
    shard = derived(param.shard_of(mean), param.sharded_param)
    return shard if outside is None else shard + outside
