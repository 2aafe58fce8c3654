"""Makes `backward(inputs=...)` and `torch.autograd.grad` understand shards."""

from collections.abc import Sequence
from typing import Any

import torch

from hyper_parallel.sharding.interop.owners import groups_and_schedulers
from hyper_parallel.sharding.params.param import param_of


def with_unsharded_forms(inputs: Sequence[Any], accumulates: bool) -> Sequence[Any]:
    """Add to a backward's `inputs` the unsharded form of each parameter of ours among them.

    The graph holds those, so naming the shards alone would compute nothing. `accumulates` is false
    for `torch.autograd.grad`, which cannot return a shard's gradient.
    """
    found = [param_of(each) for each in inputs if isinstance(each, torch.Tensor)]
    params = [param for param in found if param is not None and param.unsharded is not None]
    if accumulates:
        for scheduler in groups_and_schedulers(params)[1]:
            scheduler.select_inputs()
        return [*inputs, *(param.unsharded for param in params)]
    given = set(map(id, inputs))
    for param in params:
        if id(param.sharded_param) in given:
            raise RuntimeError(
                f"torch.autograd.grad cannot return the gradient of {param.name}, which is "
                "sharded. Call backward(inputs=...) and read its grad."
            )
    return inputs
