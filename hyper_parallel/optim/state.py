"""Helpers for an optimizer's groups, state and gradients, which may be DTensors."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.comm.regions import redistributed, sharded_like
from hyper_parallel.layout.nesting import map_leaves
from hyper_parallel.sharding import derived
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import local_tensors, specs_or
from hyper_parallel.torch_internals.tensors import bump_versions

LOW_PRECISION = (torch.float16, torch.bfloat16)
SCALAR_KEYS = {"step", "eta", "mu", "mu_product"}
"""The state of torch's optimizers that is one number a parameter."""

Settings = dict[str, Any]
"""A parameter group without its parameters."""

StatesOf = Callable[[Sequence[Tensor]], list[dict[str, Any]]]
"""From parameters to the state of each."""


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that does the stepping, inside any wrappers such as swapping's."""
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def run_closure(closure: Callable[[], Any] | None) -> Any:
    """Call a step's closure with gradients enabled, and return its loss. `None` gives `None`."""
    with torch.enable_grad():
        return None if closure is None else closure()


def settings_of(group: Mapping[str, Any]) -> Settings:
    """The group without its parameters and their names."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def cloned(value: Any) -> Any:
    """A copy of settings or state that shares no container or tensor with `value`."""
    return map_leaves(lambda _, x: x.detach().clone() if isinstance(x, Tensor) else x, value)


def is_full_size(param: Tensor, value: object) -> bool:
    """Whether `value` is ordinary memory with one element for each of the parameter's."""
    if not isinstance(value, Tensor) or value.shape != param.shape or not param.dim():
        return False
    if isinstance(value, DTensor) != isinstance(param, DTensor):
        return False
    local = local_or_self(value)
    return (
        getattr(value, "placements", None) == getattr(param, "placements", None)
        and type(local) is Tensor
        and local.layout == torch.strided
    )


def moved(value: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`value.to(device, dtype)`, whatever the device of its mesh."""
    local = local_or_self(value)
    result = local.to(device, dtype or local.dtype)
    return value if result is local else derived(sharded_like(value, result), value)


def note_stepped(optimizer: Optimizer) -> None:
    """End a step that wrote to local tensors: count the writes, and mark new state as a shard's."""
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if param.grad is not None:
            state = [t for t in optimizer.state.get(param, {}).values() if isinstance(t, DTensor)]
            bump_versions([param, *(derived(each, param) for each in state)])


def local_gradients(params: Sequence[Any], grads: Sequence[Any]) -> list[Tensor]:
    """Each gradient's part for this rank's shard. Tensor parallelism may leave partial sums."""
    specs = specs_or(params, None), specs_or(grads, None)
    if all(map(is_, *specs)):
        return local_tensors(grads)
    wanted: list[Any]
    wanted, found = (list(map(getattr, each, repeat("placements"), repeat(None))) for each in specs)
    if wanted != found:
        grads = [
            grad if theirs == ours else redistributed(grad, ours).to_local().clone()
            for grad, ours, theirs in zip(grads, wanted, found, strict=True)
        ]
    return local_tensors(grads)


def state_finder(optimizer: Optimizer) -> StatesOf:
    """A function from parameters to their states, good for one step.

    It looks them up by id, because hashing a tensor is a Python call.
    """
    by_id = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))

    def states_of(params: Sequence[Tensor]) -> list[dict[str, Any]]:
        try:
            return list(map(by_id.__getitem__, map(id, params)))
        except KeyError:
            return [optimizer.state[param] for param in params]

    return states_of
