"""Sends torch's own AdamW and `clip_grad_norm_` down our flat paths when they get our shards."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.optim.adamw_step import FlatAdamW
from hyper_parallel.optim.clip import clip_grad_norm_
from hyper_parallel.optim.state import run_closure
from hyper_parallel.sharding import derived, param_of
from hyper_parallel.torch_internals import dtensor, patches
from hyper_parallel.torch_internals.tensors import no_torch_function

_DECOUPLED = "decoupled_weight_decay"
_steppers: weakref.WeakKeyDictionary[Optimizer, tuple[list[Any], FlatAdamW | None]]
_steppers = weakref.WeakKeyDictionary()
"""For each of torch's AdamWs, what the choice rested on, and its flat stepper if it has one."""


def _suits_flat_path(optimizer: Optimizer) -> bool:
    """Whether it has shards of ours, and nothing that only torch's own step can do."""
    groups = optimizer.param_groups
    tensors = [tensor for group in groups for tensor in group["params"]]
    locals_ = list(map(dtensor.local_or_self, tensors))
    if any(g["capturable"] or g["differentiable"] or not g[_DECOUPLED] for g in groups):
        return False
    # On a device, torch's fused step is one kernel already, and skips a step without the host.
    if any(group["fused"] for group in groups) and not all(local.is_cpu for local in locals_):
        return False
    is_plain = all(type(local) in (Tensor, torch.nn.Parameter) for local in locals_)
    return is_plain and any(map(param_of, tensors))


@torch.compiler.disable
def _step(original: Callable[..., Any], optimizer: Optimizer, closure: Any = None) -> Any:
    flags = "capturable", "differentiable", "fused", _DECOUPLED
    basis = [(*map(g.get, flags), *map(id, g["params"])) for g in optimizer.param_groups]
    known, flat = _steppers.get(optimizer, (None, None))
    if flat is not None:
        flat.wait()
    if basis != known:
        with no_torch_function():
            flat = FlatAdamW(overlap=True) if _suits_flat_path(optimizer) else None
        _steppers[optimizer] = basis, flat
    if flat is None:
        return original(optimizer, closure)
    loss = run_closure(closure)
    flat.step(optimizer)
    return loss


@torch.compiler.disable
def _clip(original: Callable[..., Tensor], parameters: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The norm is a DTensor in the gradients' dtype, as FSDP2's is, but always the whole one."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    shard = next((p for p in params if (own := param_of(p)) and own.sharded_param is p), None)
    if shard is None:
        return original(params or parameters, *args, **kwargs)
    total = clip_grad_norm_(params, *args, **kwargs)
    with no_torch_function():
        if dtypes := {param.grad.dtype.to_real() for param in params if param.grad is not None}:
            total = total.to(functools.reduce(torch.promote_types, dtypes))
        return derived(dtensor.as_replica(total, dtensor.spec_of(shard).mesh), shard)


def install() -> None:
    """Patch both, once a process."""
    patches.on_adamw_step(_step)
    patches.on_clip_grad_norm(_clip)
