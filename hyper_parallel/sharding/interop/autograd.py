"""Prepares the schedulers for each backward, and lets its `inputs` name shards."""

from collections.abc import Sequence
from typing import Any

import torch

from hyper_parallel.sharding.interop.owners import groups_and_schedulers
from hyper_parallel.sharding.params.param import param_of
from hyper_parallel.sharding.runtime.scheduler import Scheduler
from hyper_parallel.sharding.runtime.tape import Graph
from hyper_parallel.torch_internals.tensors import storage_key


def hook_entry_nodes(roots: Sequence[Any], builds_graph: bool) -> bool:
    """Prepare for a backward from `roots`. Returns whether it will enter a unit."""
    in_reach = {each: tapes for each in Scheduler.in_use if (tapes := each.tapes_in_reach())}
    if not in_reach:
        return False
    graph = Graph(roots)
    return any([each.expect(graph, tapes, builds_graph) for each, tapes in in_reach.items()])


def trains_beside_a_unit(tensor: torch.Tensor) -> bool:
    """Whether it was a leaf in the first backward through some model that spans ranks."""
    return any(storage_key(tensor) in (each.leaf_storages or ()) for each in Scheduler.in_use)


def with_unsharded_forms(inputs: Sequence[Any], accumulates: bool) -> Sequence[Any]:
    """Add to a backward's `inputs` the unsharded form of each parameter of ours among them.

    The graph holds those, so naming the shards alone would compute nothing. `accumulates` is false
    for `torch.autograd.grad`, which cannot return a shard's gradient.
    """
    found = [param_of(each) for each in inputs if isinstance(each, torch.Tensor)]
    params = [param for param in found if param is not None and param.unsharded is not None]
    if accumulates:
        for scheduler in groups_and_schedulers(params)[1]:
            scheduler.inputs_selected = True
        return [*inputs, *(param.unsharded for param in params)]
    given = set(map(id, inputs))
    for param in params:
        if id(param.sharded_param) in given:
            raise RuntimeError(
                f"torch.autograd.grad cannot return the gradient of {param.name}, which is "
                "sharded. Call backward(inputs=...) and read its grad."
            )
    return inputs
